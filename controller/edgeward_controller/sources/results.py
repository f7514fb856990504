"""Stores each frame's results once and in order, says so, and passes them on to consumers."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace
from sqlalchemy import delete, insert

from edgeward_controller.inventory.change import Change
from edgeward_controller.inventory.tables import DeviceRow, ResultRow, SourceRun
from edgeward_controller.telemetry.records import stream_of
from edgeward_protocol.mqtt import topics
from edgeward_protocol.mqtt.desired import Stored
from edgeward_protocol.mqtt.results import FrameResults, Published, ResultBatch
from edgeward_protocol.wire import encode

KEPT_BYTES = 512 * 1024 * 1024
ROW_BYTES = 150
"""What a row and its index entries take beside the results."""
CLEARINGS = 512
"""Room is made in this many steps, not for each batch."""

_INSERT = insert(ResultRow)


def take_results(change: Change, device: DeviceRow, batch: ResultBatch) -> None:
    # A run's records and results may share the stream's name, but not its numbers.
    stream = stream_of(change, device, f"results/{batch.stream}")
    if fresh := batch.frames[max(0, stream.sequence + 1 - batch.first) :]:
        if (lost := batch.first - stream.sequence - 1) > 0:
            change.record("gap", f"the results of {lost} frames were lost before they could be sent", device=device)
        stream.sequence = batch.last
        sizes = [len(encode(frame)) for frame in fresh]
        _store(change, device, fresh, sizes)
        change.messages += _for_consumers(device, fresh, sizes)
    stored = Stored(stream=batch.stream, sequence=stream.sequence)
    change.messages.append((topics.down(device.id, topics.Down.RESULTS_STORED), stored))


def _store(change: Change, device: DeviceRow, frames: Sequence[FrameResults], sizes: Sequence[int]) -> None:
    runs = {(run.workload, run.source): run for run in device.source_runs or ()}
    known = {(source.workload, source.name) for source in device.sources or ()}
    rows, place = [], change.fleet.results_bytes
    for frame, size in zip(frames, sizes, strict=True):
        place += size + ROW_BYTES
        rows.append(
            {
                "id": place,
                "time": change.now,
                "device_id": device.id,
                "workload": frame.workload,
                "source": frame.source,
                "frame": frame,
            }
        )
        if (key := (frame.workload, frame.source)) in known:
            runs[key] = _run_after(runs.get(key), frame, place)
    # Through the connection, which neither flushes the session nor makes an object of each row.
    connection, step = change.db.connection(), KEPT_BYTES // CLEARINGS
    connection.execute(_INSERT, rows)
    if place // step > change.fleet.results_bytes // step:
        connection.execute(delete(ResultRow).where(ResultRow.id <= place + step - KEPT_BYTES))
    change.fleet.results_bytes, device.source_runs = place, tuple(runs.values())


def _run_after(run: SourceRun | None, frame: FrameResults, place: int) -> SourceRun:
    if run and run.version == frame.version and run.frame < frame.frame:
        return replace(run, frame=frame.frame)
    return SourceRun(frame.workload, frame.source, frame.version, first_id=place, frame=frame.frame)


def _for_consumers(
    device: DeviceRow, frames: Sequence[FrameResults], sizes: Sequence[int]
) -> Iterator[tuple[str, Published]]:
    """Written out again, a batch can be longer than it came, and the broker hangs up on a message past the limit."""
    for workload in dict.fromkeys(frame.workload for frame in frames):
        parts: list[list[FrameResults]] = []
        room = 0
        for frame, size in zip(frames, sizes, strict=True):
            if frame.workload == workload and size <= topics.MAX_MESSAGE_BYTES:
                if size > room:
                    parts.append([])
                    room = topics.MAX_MESSAGE_BYTES
                parts[-1].append(frame)
                room -= size + 1
        for part in parts:
            published = Published(device=device.name, device_id=device.id, frames=tuple(part))
            yield topics.results(workload, device.id), published
