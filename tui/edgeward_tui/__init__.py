"""`edgeward top`, the terminal UI."""
