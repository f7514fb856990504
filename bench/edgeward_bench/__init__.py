"""The hardware-in-the-loop bench: the pytest plugin, drives, scoring and reports."""
