"""Tunes a loader from windows of the real training loop. It starts no process and reads no data."""
