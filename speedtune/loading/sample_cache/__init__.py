"""`sample_cache`: keeps the part of each sample that is the same on every read."""
