"""Devices that are set aside from rollouts: leases, and quarantine."""
