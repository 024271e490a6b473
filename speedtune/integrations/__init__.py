"""Adapters for Lightning and transformers."""
