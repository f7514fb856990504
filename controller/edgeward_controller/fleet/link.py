"""The controller as a client of the broker."""

import logging
import threading
from collections.abc import Sequence

from edgeward_controller.brokers.seam import controller_name
from edgeward_controller.controller import Controller
from edgeward_controller.fleet.ingest import Ingest
from edgeward_controller.identities import Identities
from edgeward_controller.inventory.devices import all_devices
from edgeward_protocol.errors import Unreachable
from edgeward_protocol.mqtt.topics import ALL_UP
from edgeward_system.mqtt import Dial, Link

log = logging.getLogger(__name__)


class ControllerPeer:
    def __init__(
        self, controller: Controller, ingest: Ingest, identities: Identities, addresses: Sequence[str]
    ) -> None:
        self._controller, self._ingest, self._identities, self._addresses = controller, ingest, identities, addresses
        self._losses = 0
        self._cause = "not connected yet"
        self.subscribed = threading.Event()
        self.link = Link(self, longest_wait_s=1)

    def check(self) -> None:
        if not self.subscribed.is_set():
            raise Unreachable(self._cause)

    def dial(self) -> Dial:
        name = controller_name(0)
        return Dial(
            address=self._addresses[self._losses % len(self._addresses)],
            context=self._identities.context_for(name),
            client_id=name,
            subscription=ALL_UP,
            keep_alive_s=15,
        )

    def connected(self) -> None:
        """Devices may have spoken while nobody listened, so each is told its state and asked for its own."""
        with self._controller.change() as change:
            for device in all_devices(change.db):
                change.tell(device, report=True)
        self.subscribed.set()

    def received(self, topic: str, payload: bytes) -> None:
        self._ingest.offer(topic, payload)

    def lost(self, cause: str, *, refused: bool) -> None:
        if self.subscribed.is_set():
            log.warning("lost the broker: %s", cause)
        self._losses, self._cause = self._losses + 1, cause
        self.subscribed.clear()
