"""Worker processes: what they run, how batches are asked of them, and how those come back."""
