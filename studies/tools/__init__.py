"""What the studies share, and the script that takes the README's pictures."""
