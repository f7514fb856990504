"""Takes devices' messages off the MQTT link and into the inventory, many to a transaction."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sqlalchemy import select

from edgeward_controller.access.enrolment import adopt
from edgeward_controller.controller import Controller
from edgeward_controller.fleet.presence import take_heartbeat, take_will
from edgeward_controller.fleet.reports import take_report
from edgeward_controller.fleet.topic_limits import TopicLimits
from edgeward_controller.inventory.change import Change
from edgeward_controller.inventory.tables import DeviceRow
from edgeward_controller.sources.results import take_result_batches
from edgeward_controller.telemetry.admission import Cause
from edgeward_controller.telemetry.records import take_batches
from edgeward_protocol.errors import BadInput, Unreachable
from edgeward_protocol.mqtt.records import Batch
from edgeward_protocol.mqtt.reported import Heartbeat, Report, Will
from edgeward_protocol.mqtt.results import ResultBatch
from edgeward_protocol.mqtt.topics import Up, parse_up
from edgeward_protocol.wire import decode

log = logging.getLogger(__name__)

MAX_WAITING = 20_000
MAX_WAITING_OF_ONE = 200
"""So that a device which floods the queue costs nobody else a place."""
MESSAGES_PER_TRANSACTION = 200
RETRY_S = 0.5

_SUBJECTS: dict[str, type] = {
    Up.HEARTBEAT: Heartbeat,
    Up.REPORT: Report,
    Up.RECORDS: Batch,
    Up.RESULTS: ResultBatch,
    Up.WILL: Will,
}
_ONE_BY_ONE: dict[type, Callable[[Change, DeviceRow, Any], None]] = {
    Heartbeat: take_heartbeat,
    Report: take_report,
    Will: take_will,
}

Messages = Sequence[tuple[str, object]]
"""Each with its sender."""
Refused = Mapping[tuple[str, Cause], int]


class Ingest:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._waiting: deque[tuple[str, object]] = deque()
        self._shares = Counter[str]()
        self._refused = Counter[tuple[str, Cause]]()
        self._limits = TopicLimits()
        self._changed = threading.Condition()

    def offer(self, topic: str, payload: bytes) -> None:
        """Dropping is safe: heartbeats and batches come again, and a heartbeat shows that a report was lost."""
        sender, subject = parse_up(topic) or ("", "")
        if subject not in _SUBJECTS or sender in self._controller.admission.revoked:
            return
        with self._changed:
            if cause := self._limits.refusal(sender, subject, len(payload), time.monotonic()):
                self._refused[sender, cause] += 1
            elif self._shares[sender] >= MAX_WAITING_OF_ONE:
                self._refused[sender, "too_fast"] += 1
            elif len(self._waiting) < MAX_WAITING:
                try:
                    self._waiting.append((sender, decode(payload, _SUBJECTS[subject], subject)))
                except BadInput as error:
                    if not self._refused[sender, "malformed"]:
                        log.warning("device %s: %s", sender, error)
                    self._refused[sender, "malformed"] += 1
                else:
                    self._shares[sender] += 1
                    self._changed.notify()

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            with self._changed:
                self._changed.wait_for(lambda: self._waiting, 0.25)
                messages = [self._waiting.popleft() for _ in range(min(len(self._waiting), MESSAGES_PER_TRANSACTION))]
                self._shares.subtract(sender for sender, _ in messages)
                refused, self._refused = self._refused, Counter()
            if messages or refused:
                self._store(messages, refused, stop)

    def _store(self, messages: Messages, refused: Refused, stop: threading.Event) -> None:
        """While the database is away, messages wait. One that cannot be stored takes no other with it."""
        while not stop.is_set():
            try:
                with self._controller.change() as change:
                    _take(change, messages, refused)
                return
            except Unreachable:
                stop.wait(RETRY_S)
            except Exception:
                if len(messages) <= 1:
                    log.exception("could not store a message from device %s", (*messages, *refused)[0][0])
                break
        for one in messages if len(messages) > 1 else ():
            self._store([one], {}, stop)


def _take(change: Change, messages: Messages, refused: Refused) -> None:
    senders = DeviceRow.id.in_({sender for sender, _ in messages})
    revoked = set(change.db.scalars(select(DeviceRow.id).where(senders, DeviceRow.revoked_at.is_not(None))))
    messages = [(sender, message) for sender, message in messages if sender not in revoked]
    singles = [(sender, message) for sender, message in messages if type(message) in _ONE_BY_ONE]
    query = select(DeviceRow).where(DeviceRow.id.in_({sender for sender, _ in singles}))
    devices = {device.id: device for device in change.db.scalars(query)} if singles else {}
    for sender, message in singles:
        if sender not in devices:
            devices[sender] = adopt(change, sender)
        _ONE_BY_ONE[type(message)](change, devices[sender], message)
    take_batches(change, [(sender, one) for sender, one in messages if isinstance(one, Batch)], refused)
    take_result_batches(change, [(sender, one) for sender, one in messages if isinstance(one, ResultBatch)])
