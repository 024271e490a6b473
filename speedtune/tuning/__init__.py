"""One tuning run, from its request to its result."""
