"""Guesses the batches that a sampler will name, without advancing that sampler."""
