"""Child processes, which keep reading away from the caller."""
