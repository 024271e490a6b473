"""A kept worker between two epochs. The script's side is in `engine/keeping/`."""
