"""Sums up each device's samples over a period."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from edgeward_controller.store.data_database import data_of
from edgeward_controller.timeseries.aggregates import (
    SOURCE_COUNTS,
    Aggregate,
    SeriesKey,
    SourceAggregate,
    merge,
    merge_sources,
    unpack,
)
from edgeward_controller.timeseries.latest_metrics import latest_figures, latest_readings
from edgeward_controller.timeseries.rollups import choose_step, lines_of, period
from edgeward_controller.timeseries.tables import RollUpRow, SampleRow
from edgeward_controller.timeseries.validation import is_plausible
from edgeward_protocol.api.devices import Metrics, SourceMetrics, WorkloadMetrics
from edgeward_protocol.api.live_feed import LiveDevice
from edgeward_protocol.api.sources import FrameCounts

DEVICES_AT_ONCE = 200
PERIODS = 200


def metrics_of(db: Session, devices: Sequence[LiveDevice], since: float, now: float) -> Iterator[Metrics]:
    """Yield each device's metrics. `db` is a session of the inventory."""
    for first in range(0, len(devices), DEVICES_AT_ONCE):
        some = {device.id: device for device in devices[first : first + DEVICES_AT_ONCE]}
        with data_of(db).read() as data:
            tallies = aggregates_since(data, list(some), since, now)
        figures, readings = latest_figures(db, some), latest_readings(db, some)
        for device in (one for one in some.values() if one.id in figures):
            lines = {line: merge(group) for line, group in tallies[device.id].items()}
            sources = merge_sources(source for one in lines.values() for source in one.details.sources)
            yield Metrics(
                device=device.name,
                simulated=device.simulated,
                seconds=round(sum(one.numbers.device_s for one in lines.values()), 3),
                readings=readings[device.id],
                workloads=tuple(_workload(line, tally) for line, tally in lines.items() if line[0]),
                sources=tuple(map(_source, sources)),
                drift=figures[device.id].drift,
                refused=figures[device.id].refused,
            )


def frame_counts(db: Session, ids: list[str], since: float, now: float) -> dict[tuple[str, str, str], FrameCounts]:
    """Return what became of each source's frames, by device id, workload and name. `db` is of the inventory."""
    found = {}
    for first in range(0, len(ids), DEVICES_AT_ONCE):
        with data_of(db).read() as data:
            tallies = aggregates_since(data, ids[first : first + DEVICES_AT_ONCE], since, now)
        for device_id, lines in tallies.items():
            sums = defaultdict[tuple[str, str], Counter[str]](Counter)
            for source in (source for own in lines.values() for one in own for source in one.details.sources):
                sums[source.workload, source.name].update(dict(zip(SOURCE_COUNTS, source.counts, strict=False)))
            for (workload, name), counts in sums.items():
                own = {key: counts[key] for key in FrameCounts.__struct_fields__}
                found[device_id, workload, name] = FrameCounts(**own)
    return found


def aggregates_since(
    db: Session, ids: list[str], since: float, now: float
) -> dict[str, dict[SeriesKey, list[Aggregate]]]:
    """Return each device's tallies by line. A period counts if most of it lies after `since`."""
    step = choose_step(since, now, now, PERIODS, 1)
    starts = range(period(since + step / 2, step), period(now, step) + 1, step)
    found: dict[str, dict[SeriesKey, list[Aggregate]]] = {device_id: defaultdict(list) for device_id in ids}
    query = select(*RollUpRow.__table__.columns).filter_by(step=step).order_by(RollUpRow.start)
    for _, _, device_id, workload, version, variant, *tally in db.execute(
        query.where(RollUpRow.start.in_(starts), RollUpRow.device_id.in_(ids))
    ):
        found[device_id][workload, version, variant].append(Aggregate.stored(*tally))
    waiting = select(SampleRow.device_id, SampleRow.time, SampleRow.sample).order_by(SampleRow.id)
    rows = db.execute(waiting.where(SampleRow.device_id.in_(ids), SampleRow.time >= since))
    for _, device_id, line, one in lines_of((row for row in rows if is_plausible(row[2])), {}):
        found[device_id][line].append(one)
    return found


def _workload(line: SeriesKey, tally: Aggregate) -> WorkloadMetrics:
    numbers = tally.numbers
    p50_ms, p95_ms, p99_ms = unpack(tally.latency).percentiles_ms(50, 95, 99)
    return WorkloadMetrics(
        name=line[0],
        version=line[1],
        variant=line[2],
        inferences=round(numbers.inferences),
        errors=round(numbers.errors),
        per_second=round(numbers.inferences / numbers.seconds, 3),
        p50_ms=p50_ms,
        p95_ms=p95_ms,
        p99_ms=p99_ms,
        cpu_percent=tally.details.cpu_percent,
        memory_bytes=tally.details.memory_bytes,
        dropped=round(numbers.dropped),
        skipped=round(numbers.skipped),
        still=round(numbers.still),
        reused=round(numbers.reused),
        joules_per_inference=numbers.joules_per_inference,
    )


def _source(tally: SourceAggregate) -> SourceMetrics:
    counts = dict(zip(SOURCE_COUNTS, tally.counts, strict=False))
    p50_ms, p99_ms = unpack(tally.latency).percentiles_ms(50, 99)
    return SourceMetrics(
        workload=tally.workload,
        name=tally.name,
        frames_per_second=round(counts["frames"] / tally.seconds, 3),
        p50_ms=p50_ms,
        p99_ms=p99_ms,
        **counts,
    )
