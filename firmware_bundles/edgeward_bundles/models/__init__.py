"""Readers of model files, with no runtime and no NumPy."""
