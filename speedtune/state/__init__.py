"""What an object can reach, whether that has changed, its digest, and random state."""
