"""Whether a dataset can have workers without a change to the training."""
