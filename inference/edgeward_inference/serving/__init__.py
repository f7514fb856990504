"""What a worker does between its two pipes."""
