"""The data types that packages pass to each other."""
