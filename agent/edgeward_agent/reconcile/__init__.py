"""Brings what the device runs in line with what it is told."""
