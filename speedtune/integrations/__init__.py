"""Unchanged scripts, Lightning and transformers."""
