"""A device's load, temperature, power and clocks."""

from edgeward_agent.probes.sensors.reader import Sensors

__all__ = ["Sensors"]
