"""Recorded drives: read, checked and named by digest before any device is touched."""
