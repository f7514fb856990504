"""Stands in for the kernel inside a simulated device's processes. Each of them imports it, so it stays light."""
