"""Everything that reads samples or runs the step."""
