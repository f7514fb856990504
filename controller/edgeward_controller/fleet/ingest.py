"""Takes devices' messages off the MQTT link and into the inventory, many to a transaction."""

import logging
import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from edgeward_controller.access.enrolment import adopt
from edgeward_controller.controller import Controller
from edgeward_controller.fleet.presence import take_heartbeat, take_will
from edgeward_controller.fleet.reports import take_report
from edgeward_controller.inventory.change import Change
from edgeward_controller.inventory.tables import DeviceRow
from edgeward_controller.sources.results import take_results
from edgeward_controller.telemetry.records import take_batch
from edgeward_protocol.errors import BadInput
from edgeward_protocol.mqtt.records import Batch
from edgeward_protocol.mqtt.reported import Heartbeat, Report, Will
from edgeward_protocol.mqtt.results import ResultBatch
from edgeward_protocol.mqtt.topics import Up, parse_up
from edgeward_protocol.wire import decode

log = logging.getLogger(__name__)

MAX_WAITING = 20_000
MESSAGES_PER_TRANSACTION = 200

Taker = Callable[[Change, DeviceRow, Any], None]
_SUBJECTS: dict[str, tuple[type, Taker]] = {
    Up.HEARTBEAT: (Heartbeat, take_heartbeat),
    Up.REPORT: (Report, take_report),
    Up.RECORDS: (Batch, take_batch),
    Up.RESULTS: (ResultBatch, take_results),
    Up.WILL: (Will, take_will),
}


class Ingest:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._waiting: queue.Queue[tuple[str, Taker, object]] = queue.Queue(MAX_WAITING)

    def offer(self, topic: str, payload: bytes) -> None:
        """Dropping is safe: heartbeats and batches come again, and a heartbeat shows that a report was lost."""
        sender, subject = parse_up(topic) or ("", "")
        if subject in _SUBJECTS:
            kind, take = _SUBJECTS[subject]
            try:
                with suppress(queue.Full):
                    self._waiting.put_nowait((sender, take, decode(payload, kind, f"the {subject} of device {sender}")))
            except BadInput as error:
                log.warning("%s", error)

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            messages = []
            with suppress(queue.Empty):
                messages.append(self._waiting.get(timeout=0.25))
                while len(messages) < MESSAGES_PER_TRANSACTION:
                    messages.append(self._waiting.get_nowait())
            if messages:
                self._store(messages)

    def _store(self, messages: Sequence[tuple[str, Taker, object]]) -> None:
        try:
            with self._controller.change() as change:
                for sender, take, message in messages:
                    device = change.db.get(DeviceRow, sender) or adopt(change, sender)
                    if device.revoked_at is None:
                        take(change, device, message)
        except Exception:
            if len(messages) == 1:
                log.exception("could not store a message from device %s", messages[0][0])
            else:
                for one in messages:
                    self._store([one])
