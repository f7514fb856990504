"""One device, a tab a module."""
