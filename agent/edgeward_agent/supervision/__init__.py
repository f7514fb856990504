"""Starts workers, and keeps the serving ones alive."""
