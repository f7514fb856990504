"""Runs of bench suites, and the gate that deployments may put on them."""
