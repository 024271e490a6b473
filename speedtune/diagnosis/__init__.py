"""What limits the winner, and what to try next."""
