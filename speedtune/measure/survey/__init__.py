"""Inspects the dataset before the first trial."""
