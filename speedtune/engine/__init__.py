"""Runs a loader's epochs under faster settings, with the batches that its own settings would give.

The loader as the user wrote it is the *baseline*. Start reading at `engine.py`, and then follow one
batch through `epochs/in_place.py`. docs/design.md has a diagram.
"""
