"""Where to dial for MQTT: the broker's own port, or the door in the API's port."""

import math

from edgeward_protocol.mqtt.desired import Endpoints

DOOR_AFTER_S = 300.0
"""For a device that has reached the broker's own port, so that a restart does not herd the fleet through the door."""


class Ways:
    def __init__(self) -> None:
        self._number = self._failures = 0
        self._own_port_worked = self._door_worked = False
        self._down_since = math.inf

    def choose(self, endpoints: Endpoints, now: float, *, is_proxied: bool) -> tuple[str | None, tuple[str, ...]]:
        """The broker's address, and the doors to try if that fails. A proxy seldom allows the broker's port."""
        if is_proxied or not endpoints.mqtt:
            first = self._number % max(1, len(endpoints.api))
            return None, endpoints.api[first:] + endpoints.api[:first]
        if self._own_port_worked:
            may_use_door = now >= self._down_since + DOOR_AFTER_S
        else:
            may_use_door = self._door_worked or self._number >= len(endpoints.mqtt) - 1
        return endpoints.mqtt[self._number % len(endpoints.mqtt)], endpoints.api if may_use_door else ()

    def connected(self, *, through_door: bool) -> None:
        self._own_port_worked, self._door_worked = not through_door, through_door
        self._failures, self._down_since = 0, math.inf

    def lost(self, now: float) -> None:
        """Only a second failure in a row says anything about the address."""
        self._number += bool(self._failures)
        self._failures, self._down_since = self._failures + 1, min(self._down_since, now)
