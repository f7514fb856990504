"""Checks the times, values and rate of a device's telemetry records."""

from typing import Literal

from edgeward_protocol.mqtt.records import Batch, Record, Sample
from edgeward_protocol.mqtt.reported import MAX_WORKLOADS
from edgeward_protocol.mqtt.sources import MAX_SOURCES

RefusalCause = Literal["malformed", "future", "too_fast"]

OLDEST_S = 365 * 86400
AHEAD_S = 60.0
"""How far a clock may run ahead before its samples are from the future."""
BURST_RECORDS = 300
SPOOL_RECORDS = 20_000
MAX_PER_SECOND = 1_000_000
MAX_COUNT = 2**32


def is_of_this_run(batch: Batch) -> bool:
    return batch.stream == batch.session.run


def age_s(record: Record, batch: Batch, now: float) -> float:
    """Return a record's age. Only one of an earlier run needs the device's clock, and an absurd age gives 0."""
    if is_of_this_run(batch):
        return min(batch.uptime_s - record.uptime_s, OLDEST_S)
    return now - record.time if now - record.time < OLDEST_S else 0.0


def pace(paced_until: float, written: float | None, interval_s: float, now: float) -> float | None:
    """Return the new `paced_until`, or None if the record comes too fast.

    Each record uses up a slice of the device's past, and the past ends now. One that was silent has that time to
    spend on its spool. `written` is None where it rests on the device's own clock.
    """
    slice_s = min(interval_s, 1.0) / 2
    earliest = now - 2 * SPOOL_RECORDS * slice_s if written is None else written - BURST_RECORDS * slice_s
    until = max(paced_until, earliest) + slice_s
    return until if until <= now else None


def is_plausible(sample: Sample) -> bool:
    """Return whether all values are in range. An absurd one would spoil the fleet's sums while they are kept."""
    readings = sample.readings
    bounds = (
        (sample.seconds, 0.001, OLDEST_S),
        # A replaced worker is in one more sample, beside its successor.
        (len(sample.workloads), 0, 2 * MAX_WORKLOADS),
        (len(sample.sources), 0, 2 * MAX_SOURCES),
        (readings.temperature_c, -100, 300),
        (readings.power_w, 0, 100_000),
        (readings.cpu_percent, 0, 100),
        (readings.memory_used_bytes, 0, 2**60),
        (readings.disk_free_bytes, 0, 2**63),
    )
    for value, low, high in bounds:
        if value is not None and not low <= value <= high:
            return False
    counted = 0
    for workload in sample.workloads:
        # PostgreSQL's text cannot hold a NUL.
        if "\0" in workload.version:
            return False
        counted += workload.latency.count + workload.errors
    for one in sample.sources:
        counted += one.latency.count + one.frames + one.dropped + one.skipped + one.still + one.errors + one.reconnects
        counted += one.reused + sum(one.confidence)
    return counted <= min(MAX_PER_SECOND * max(sample.seconds, 1), MAX_COUNT)
