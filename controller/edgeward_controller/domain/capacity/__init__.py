"""Estimates whether devices can carry their live cameras."""
