"""Reads overlay files, and programs them into a device."""
