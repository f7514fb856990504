"""Series for charts, from the roll-ups."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from sqlalchemy import Executable, func, select
from sqlalchemy.orm import Session

from edgeward_controller.store.bulk import in_lists, plain_rows
from edgeward_controller.store.database import utc_datetime
from edgeward_controller.timeseries.aggregates import OVER_DEVICES, OVER_TIME, UNKNOWN, Numbers, in_full, unpack
from edgeward_controller.timeseries.rollups import (
    KEPT_S,
    LONGEST_DELAY_S,
    WAIT_S,
    add,
    choose_step,
    gather,
    lines_of,
    period,
)
from edgeward_controller.timeseries.tables import FLEET, RollUpRow, SampleRow
from edgeward_controller.timeseries.validation import is_plausible
from edgeward_protocol.api.telemetry import Point, Series
from edgeward_protocol.histogram import Histogram
from edgeward_protocol.mqtt.records import Sample

MAX_WAITING = 200
"""With more samples than this still to be rolled up, a chart ends where the roll-ups are whole."""
SLACK_S = 15


class SeriesQuery(NamedTuple):
    """The devices, span and grouping of a chart."""

    ids: Sequence[str] | None
    """None for the whole fleet."""
    start: float
    end: float
    workload: str | None = None
    by_version: bool = False
    points: int = 200
    simulated: frozenset[str] = frozenset()
    """The ids of the simulated devices among those asked for."""


class _Sum(NamedTuple):
    numbers: Numbers
    latency: Histogram


def series_of(db: Session, question: SeriesQuery, now: float) -> tuple[int, tuple[Series, ...]]:
    """Return a chart's step in seconds, and its series."""
    step = choose_step(question.start, question.end, now, question.points, len(question.ids or [FLEET]))
    waiting = _waiting(db, question)
    end = min(question.end, now if waiting is not None else _whole_until(db, now))
    starts = range(period(question.start, step), period(end, step) + 1, step)
    groups: defaultdict[tuple[object, ...], list[Sequence[bytes]]] = defaultdict(list)
    for query in _queries(question, step, starts):
        for row in plain_rows(db, query):
            groups[row[2:]].append(row)
    for (start, _), lines in add(db, step, gather(lines_of(waiting or (), {}), step)).growth.items():
        for (workload, version, _), tally in lines.items():
            if start in starts and question.workload in (None, workload):
                groups[(start, workload, version) if question.by_version else (start,)].append(tally.to_store())
    split: dict[tuple[str | None, str | None], dict[int, _Sum]] = {}
    for (start, *name), rows in sorted(groups.items()):  # type: ignore[assignment]
        split.setdefault(tuple(name) or (question.workload, None), {})[start] = _add_up(rows)  # type: ignore[arg-type]
    share = "lines" if question.by_version else "share_of_workload" if question.workload else "share_of_device"
    simulated = _simulated_lines(db, question, starts, waiting or ())
    return step, tuple(
        _series(*name, sums, share, any(name[0] in (None, one[0]) and name[1] in (None, one[1]) for one in simulated))
        for name, sums in split.items()
        if name[0] != ""
    )


def _simulated_lines(
    db: Session, question: SeriesQuery, starts: range, waiting: Sequence[tuple[str, float, Sample]]
) -> set[tuple[str, str]]:
    """Return the workloads and versions that simulated devices ran on the days that the chart touches."""
    own = lines_of((one for one in waiting if one[0] in question.simulated), {})
    lines, day = {line[:2] for _, _, line, _ in own}, max(KEPT_S)
    query = select(RollUpRow.workload, RollUpRow.version).distinct().filter_by(step=day)
    query = query.where(RollUpRow.start.in_({period(start, day) for start in starts}))
    for ids in in_lists(list(question.simulated)):
        lines.update(plain_rows(db, query.where(RollUpRow.device_id.in_(ids))))
    return lines


def _whole_until(db: Session, now: float) -> float:
    """Return until when roll-ups are complete. A later period lacks devices, and would look like an outage."""
    oldest = db.scalar(select(func.min(SampleRow.time))) or now
    return min(now - WAIT_S, max(oldest, now - WAIT_S - LONGEST_DELAY_S)) - SLACK_S


def _waiting(db: Session, question: SeriesQuery) -> list[tuple[str, float, Sample]] | None:
    """Return the samples that are not rolled up yet, or None if they are too many to add on the spot."""
    query = select(SampleRow.id)
    if question.ids is not None:
        if len(question.ids) > MAX_WAITING:
            return _waiting_among_few(db, question)
        query = query.where(SampleRow.device_id.in_(question.ids))
    some = query.limit(MAX_WAITING + 1).subquery()
    if (db.scalar(select(func.count()).select_from(some)) or 0) > MAX_WAITING:
        return None
    rows = db.execute(query.with_only_columns(SampleRow.device_id, SampleRow.time, SampleRow.sample))
    return [(device_id, time, sample) for device_id, time, sample in rows if is_plausible(sample)]


def _waiting_among_few(db: Session, question: SeriesQuery) -> list[tuple[str, float, Sample]] | None:
    ids, waiting = set(question.ids or ()), _waiting(db, question._replace(ids=None))
    return waiting and [one for one in waiting if one[0] in ids]


def _queries(question: SeriesQuery, step: int, starts: range) -> Iterator[Executable]:
    query = select(RollUpRow.numbers, RollUpRow.latency, RollUpRow.start).filter_by(step=step)
    if question.by_version:
        query = query.add_columns(RollUpRow.workload, RollUpRow.version)
    if question.workload is not None:
        query = query.filter_by(workload=question.workload)
    # Listed, and not a range, so that the primary key leads straight to each device's rows.
    query = query.where(RollUpRow.start.in_(starts))
    for ids in in_lists([FLEET] if question.ids is None else question.ids):
        yield query.where(RollUpRow.device_id.in_(ids))


def _add_up(rows: Sequence[Sequence[bytes]]) -> _Sum:
    table = np.frombuffer(b"".join([in_full(row[0]) for row in rows]), "<f8").reshape(len(rows), -1)
    return _Sum(_summed(table), unpack(b"".join([row[1] for row in rows])))


def _summed(table: np.ndarray) -> Numbers:
    return Numbers._make((*table[:, :OVER_DEVICES].sum(axis=0).tolist(), *table[:, OVER_DEVICES:].max(axis=0).tolist()))


def _series(workload: str | None, version: str | None, sums: dict[int, _Sum], share: str, simulated: bool) -> Series:
    points = tuple(_point(start, one, getattr(one.numbers, share)) for start, one in sums.items())
    whole = _summed(np.array([one.numbers for one in sums.values()]))
    # Weighted by how much of each period was reported, so that one that has just begun counts for little.
    weights = [one.numbers.seconds / one.numbers.lines for one in sums.values()]
    means = np.average([one.numbers[OVER_TIME:OVER_DEVICES] for one in sums.values()], axis=0, weights=weights)
    numbers = Numbers._make((*whole[:OVER_TIME], *means.tolist(), *whole[OVER_DEVICES:]))
    latency = Histogram.merged(one.latency for one in sums.values())
    total = _point(min(sums), _Sum(numbers, latency), max(point.devices for point in points))
    return Series(workload=workload, version=version, points=points, total=total, simulated=simulated)


def _point(start: int, one: _Sum, devices: float) -> Point:
    numbers = one.numbers
    p50_ms, p95_ms, p99_ms = one.latency.percentiles_ms(50, 95, 99)
    return Point(
        time=utc_datetime(start),
        devices=round(devices),
        inferences=round(numbers.inferences),
        per_second=round(numbers.per_second, 3),
        p50_ms=p50_ms,
        p95_ms=p95_ms,
        p99_ms=p99_ms,
        errors=round(numbers.errors),
        dropped=round(numbers.dropped),
        frames=round(numbers.frames),
        skipped=round(numbers.skipped),
        still=round(numbers.still),
        reused=round(numbers.reused),
        temperature_c=None if numbers.temperature_c == UNKNOWN else numbers.temperature_c,
        power_w=round(numbers.power_w, 2) if numbers.metered_s else None,
        cpu_percent=round(numbers.cpu_percent_s / numbers.cpu_known_s, 1) if numbers.cpu_known_s else None,
        joules_per_inference=numbers.joules_per_inference,
        drift=None if numbers.drift == UNKNOWN else numbers.drift,
        objects_per_frame=round(numbers.objects / numbers.frames, 3) if numbers.frames else None,
        mean_score=round(numbers.score_sum / numbers.objects, 3) if numbers.objects else None,
    )
