"""Small helpers that know nothing of tuning."""
