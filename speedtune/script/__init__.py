"""`speedtune run`: tunes the loaders of an unedited script while it runs."""
