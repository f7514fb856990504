"""Kits of the agent, and the rollouts that take them to devices."""
