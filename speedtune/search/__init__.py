"""Chooses trials and confirms a winner. It sees a machine only through `Bench`."""
