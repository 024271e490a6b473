"""Predicts the rate and the memory of any setting from a few measurements."""
