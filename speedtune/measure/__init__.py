"""One timed trial, and the checks that make it safe."""
