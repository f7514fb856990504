"""Which device should run what, and when it may start."""
