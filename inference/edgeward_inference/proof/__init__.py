"""The check that a variant passes on a device before it serves."""
