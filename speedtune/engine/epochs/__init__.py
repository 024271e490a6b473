"""One class for each way in which a baseline runs an epoch. `start.py` chooses among them."""
