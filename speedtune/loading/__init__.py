"""Config and the DataLoader that it builds. This is all that a training job needs."""
