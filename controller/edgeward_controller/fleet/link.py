"""The controller as a client of the broker."""

import logging
import ssl
import threading

from edgeward_controller.controller import Controller
from edgeward_controller.fleet.ingest import Ingest
from edgeward_controller.inventory.devices import all_devices
from edgeward_protocol.mqtt.topics import ALL_UP, CONTROLLER
from edgeward_system.mqtt import Dial

log = logging.getLogger(__name__)


class ControllerPeer:
    def __init__(self, controller: Controller, ingest: Ingest, address: str, context: ssl.SSLContext) -> None:
        self._controller, self._ingest = controller, ingest
        self._dial = Dial(address=address, context=context, client_id=CONTROLLER, subscription=ALL_UP)
        self.subscribed = threading.Event()

    def dial(self) -> Dial:
        return self._dial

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
        self.subscribed.clear()
