"""Runtimes: the one seam between a worker and what runs its model."""
