"""Simulated machines: a data file for each kind of board, and the files that its kernel would show."""
