"""Drives, closed loops and LoadGen on a device."""
