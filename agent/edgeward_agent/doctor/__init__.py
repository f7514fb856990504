"""Tells a person on a device what was found, what is missing and how to fix it."""
