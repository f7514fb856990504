"""Stores each spooled record once and in order, and then says so."""

from sqlalchemy import delete, func, select

from edgeward_controller.inventory.change import Change
from edgeward_controller.inventory.tables import DeviceRow, EventRow, ResultRow, SampleRow, StreamRow
from edgeward_controller.telemetry import tables as tables
from edgeward_protocol.api.deployments import UNDER_WAY_STATES
from edgeward_protocol.errors import BadInput
from edgeward_protocol.mqtt import topics
from edgeward_protocol.mqtt.desired import Stored
from edgeward_protocol.mqtt.records import Batch, Body, Event, Gap, Record, Sample
from edgeward_protocol.mqtt.reported import State
from edgeward_protocol.wire import decode
from edgeward_system.redaction import redact

SAMPLES_KEPT_S = 7 * 86400
RESULTS_KEPT_S = 7 * 86400
EVENTS_KEPT_S = 365 * 86400
FORGOTTEN_AT_ONCE = 20_000


def stream_of(change: Change, device: DeviceRow, name: str) -> StreamRow:
    stream = change.db.get(StreamRow, (device.id, name))
    if stream is None:
        stream = StreamRow(device_id=device.id, stream=name, sequence=0)
        change.db.add(stream)
    stream.time = change.now
    return stream


def take_batch(change: Change, device: DeviceRow, batch: Batch) -> None:
    stream = stream_of(change, device, batch.stream)
    for record in batch.records:
        if record.sequence > stream.sequence:
            stream.sequence = record.sequence
            _store(change, device, record, written_at(record, batch, change.now), batch.stream == batch.session.run)
    stored = Stored(stream=batch.stream, sequence=stream.sequence)
    change.messages.append((topics.down(device.id, topics.Down.STORED), stored))


def written_at(record: Record, batch: Batch, now: float) -> float:
    """By the controller's clock. Only for a record of an earlier run must the device's serve, if it is believable."""
    if batch.stream == batch.session.run:
        return now - min(max(0, batch.uptime_s - record.uptime_s), EVENTS_KEPT_S)
    return record.time if now - EVENTS_KEPT_S < record.time <= now else now


def forget_old(change: Change) -> None:
    """A little at a time, so that the write lock is soon free again."""
    for table, kept_s in (
        (SampleRow, SAMPLES_KEPT_S),
        (ResultRow, RESULTS_KEPT_S),
        (EventRow, EVENTS_KEPT_S),
        (StreamRow, EVENTS_KEPT_S),
    ):
        oldest = (
            select(table.time).where(table.time < change.now - kept_s).order_by(table.time).limit(FORGOTTEN_AT_ONCE)
        )
        change.db.execute(
            delete(table).where(table.time <= select(func.max(oldest.subquery().c.time)).scalar_subquery())
        )


def _store(change: Change, device: DeviceRow, record: Record, time: float, live: bool) -> None:
    try:
        body = decode(record.body, Body, "a record")
    except BadInput as error:
        body = Event(kind="unknown", message=f"{error}: {bytes(record.body)[:500].decode(errors='replace')}")
    if isinstance(body, Sample):
        change.db.add(SampleRow(device_id=device.id, time=time, sample=body))
        if live:
            device.readings = body.readings
        _add_health(change, device, body, time)
    elif isinstance(body, Gap):
        change.record("gap", f"its spool overflowed, and {body.lost} records were lost", device=device, time=time)
    else:
        change.record(body.kind, redact(body.message), device=device, workload=body.workload, time=time)


def _add_health(change: Change, device: DeviceRow, sample: Sample, time: float) -> None:
    for one in sample.workloads:
        workload = device.workload(one.name)
        answer = workload.answer if workload and workload.released else None
        if (
            workload
            and answer
            and answer.state == State.RUNNING
            and answer.serving
            and answer.serving.version == one.version
        ):
            deployment = workload.deployment
            if deployment and deployment.state in UNDER_WAY_STATES and time > deployment.time:
                workload.health = workload.health.after(one, sample.readings)
                change.moves_rollouts = True
