"""Runs the training step, and undoes it."""
