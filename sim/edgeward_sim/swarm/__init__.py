"""Thousands of light devices in one process: the agent's reconciler and protocol, with no disk and no model."""

from edgeward_sim.swarm.swarm import Counts, Swarm

__all__ = ["Counts", "Swarm"]
