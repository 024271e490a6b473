"""Tuning across the ranks of a process group."""
