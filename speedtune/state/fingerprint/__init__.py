"""Tells whether two processes, or one at two times, would load from the very same state."""
