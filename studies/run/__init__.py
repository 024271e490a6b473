"""What tuning gains and costs in whole training programs, and whether they train the same."""
