"""Adds samples to Prometheus's counters in the transaction that stores them, so that each counts once."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from edgeward_controller.timeseries.tables import Totals, TotalsRow
from edgeward_protocol.histogram import Histogram
from edgeward_protocol.mqtt.records import Sample
from edgeward_system.redaction import printable

MAX_ROWS = 100
KEPT_IDLE_S = 86400.0
WRAP = 2**53
"""Only a device that lies gets there, and the row must stay readable. Prometheus takes it for a reset."""
OTHER = "(other)"
"""In place of a label's value, once it has too many."""

_COUNTS = ("errors", "frames", "dropped", "skipped", "still", "reused")
_Key = tuple[str, str, bool]
_printable = lru_cache(printable)


@dataclass
class _Pending:
    latency: defaultdict[int, int] = field(default_factory=lambda: defaultdict(int))
    errors: int = 0
    frames: int = 0
    dropped: int = 0
    skipped: int = 0
    still: int = 0
    reused: int = 0


def add_to_totals(db: Session, samples: Sequence[tuple[bool, Sample]], now: float, writer: int) -> None:
    """Add samples to the rows of one replica. Each comes with whether its device is simulated."""
    pending: dict[_Key, _Pending] = defaultdict(_Pending)
    for simulated, sample in samples:
        newest = {}
        for one in sample.workloads:
            totals = newest[one.name] = pending[one.name, _printable(one.version), simulated]
            totals.errors += one.errors
            latency = totals.latency
            for bucket, count in one.latency.buckets:
                latency[bucket] += count
        for source in sample.sources:
            if found := newest.get(source.workload):
                found.frames += source.frames
                found.dropped += source.dropped
                found.skipped += source.skipped
                found.still += source.still
                found.reused += source.reused
    if pending:
        _add_to_rows(db, pending, now, writer)


def read_totals(db: Session) -> dict[_Key, Totals]:
    """Return the totals of all replicas, by workload, version and whether the devices are simulated."""
    totals: dict[_Key, Totals] = {}
    for row in db.scalars(select(TotalsRow)):
        key, own = (row.workload, row.version, row.simulated), row.totals
        more = _Pending(defaultdict(int, own.latency.buckets), **{name: getattr(own, name) for name in _COUNTS})
        totals[key] = _sum(totals.get(key, Totals()), more)
    return totals


def _add_to_rows(db: Session, pending: dict[_Key, _Pending], now: float, writer: int) -> None:
    names = TotalsRow.workload, TotalsRow.version, TotalsRow.simulated
    known = {tuple(row[:3]): row[3] for row in db.execute(select(*names, func.max(TotalsRow.time)).group_by(*names))}
    # All replicas' rows go together, or the sum would fall, which Prometheus takes for a reset.
    for idle in [key for key, time in known.items() if time < now - KEPT_IDLE_S and key not in pending]:
        db.execute(delete(TotalsRow).filter_by(workload=idle[0], version=idle[1], simulated=idle[2]))
        del known[idle]
    own = db.scalars(select(TotalsRow).filter_by(writer=writer).with_for_update())
    rows = {(row.workload, row.version, row.simulated): row for row in own}
    for wanted, more in pending.items():
        key = wanted if wanted in known or len(known) < MAX_ROWS else (OTHER, OTHER, wanted[2])
        if (row := rows.get(key)) is None:
            row = TotalsRow(workload=key[0], version=key[1], simulated=key[2], writer=writer, totals=Totals())
            rows[key], known[key] = row, now
            db.add(row)
        row.time, row.totals = now, _sum(row.totals, more)
    db.flush()


def _sum(one: Totals, other: _Pending) -> Totals:
    latency = Counter(dict(one.latency.buckets)) + Counter(other.latency)
    return Totals(
        latency=Histogram.of({bucket: count % WRAP for bucket, count in latency.items()}),
        **{name: (getattr(one, name) + getattr(other, name)) % WRAP for name in _COUNTS},
    )
