"""Aggregates of what one version did on one device, and packed latency histograms. Both add up over periods and
devices.

Each little-endian 32-bit word is a bucket in its low 10 bits and a count above them. A bucket may come many times.
"""

import math
import struct
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from edgeward_controller.store.workload_health import NO_DETECTIONS, Detections, detections_of, total
from edgeward_protocol.histogram import BUCKETS_PER_DOUBLING, Histogram
from edgeward_protocol.mqtt.records import Sample, WorkloadSample

_BUCKET_BITS = 10
_MOST = 2 ** (32 - _BUCKET_BITS) - 1


def pack(histogram: Histogram) -> bytes:
    """Encode a histogram as bytes that add up by being joined, so that thousands merge in one NumPy call."""
    try:
        return _words([count << _BUCKET_BITS | bucket for bucket, count in histogram.buckets])
    except struct.error:
        parts = ((bucket, min(left, _MOST)) for bucket, count in histogram.buckets for left in range(count, 0, -_MOST))
        return _words([count << _BUCKET_BITS | bucket for bucket, count in parts])


def unpack(packed: bytes) -> Histogram:
    buckets, counts = _merge(packed)
    return Histogram(tuple(zip(buckets.tolist(), counts.tolist(), strict=True)))


def compact(packed: bytes) -> bytes:
    buckets, counts = _merge(packed)
    if sum(counts.tolist()) > _MOST:
        return pack(unpack(packed))
    return np.asarray(counts << _BUCKET_BITS | buckets, "<u4").tobytes()


def _words(words: list[int]) -> bytes:
    return struct.pack(f"<{len(words)}I", *words)


def _merge(packed: bytes) -> tuple[np.ndarray, np.ndarray]:
    words = np.frombuffer(packed, "<u4")
    counts = np.bincount(words & (2**_BUCKET_BITS - 1), words >> _BUCKET_BITS)
    (buckets,) = counts.nonzero()
    return buckets, counts[buckets].astype(np.int64)


SeriesKey = tuple[str, str, str]
"""Workload, version and variant."""

UNKNOWN = -math.inf
SOURCE_COUNTS = ("frames", "dropped", "still", "errors", "reconnects", "skipped", "reused")
_IDLE = WorkloadSample(name="", version="", variant="")


class Numbers(NamedTuple):
    """An aggregate's numbers, in stored order. A device's time and energy are split among its versions."""

    seconds: float
    device_s: float
    inferences: float
    errors: float
    dropped: float
    joules: float
    metered_s: float
    metered_inferences: float
    cpu_percent_s: float
    cpu_known_s: float
    frames: float
    objects: float
    score_sum: float
    skipped: float
    still: float
    reused: float
    # These add up over devices but not over time: `with_rates` works them out for each period.
    per_second: float
    power_w: float
    share_of_device: float
    share_of_workload: float
    lines: float
    # Of these the highest counts.
    temperature_c: float
    drift: float

    @property
    def joules_per_inference(self) -> float | None:
        return joules_each(self.joules, self.metered_inferences)


OVER_TIME, OVER_DEVICES = Numbers._fields.index("per_second"), Numbers._fields.index("temperature_c")
NUMBERS = struct.Struct(f"<{len(Numbers._fields)}d")
_UNSETTLED = (0.0,) * (OVER_DEVICES - OVER_TIME)
_TAIL_BYTES = NUMBERS.size - 8 * OVER_TIME


def in_full(stored: bytes) -> bytes:
    """Return stored numbers at their full length. Older rows lack the last of those that add up over time."""
    if len(stored) == NUMBERS.size:
        return stored
    return stored[:-_TAIL_BYTES] + bytes(NUMBERS.size - len(stored)) + stored[-_TAIL_BYTES:]


class SourceAggregate(Struct, array_like=True, gc=False):
    workload: str
    name: str
    seconds: float
    counts: tuple[int, ...]
    """As `SOURCE_COUNTS`. Older rows lack the last one or two."""
    latency: bytes
    detections: Detections = NO_DETECTIONS


class Details(Struct, array_like=True, gc=False):
    """What charts do not read. The worker's load and memory are as at `time`."""

    time: float = 0.0
    cpu_percent: float | None = None
    memory_bytes: int | None = None
    sources: tuple[SourceAggregate, ...] = ()


class Aggregate(Struct, gc=False):
    """What one version did on one device over a period."""

    numbers: Numbers
    latency: bytes
    details: Details

    @classmethod
    def stored(cls, numbers: bytes, latency: bytes, details: bytes) -> "Aggregate":
        return cls(Numbers._make(NUMBERS.unpack(in_full(numbers))), latency, _decode_details(details))

    def to_store(self) -> tuple[bytes, bytes, bytes]:
        return NUMBERS.pack(*self.numbers), self.latency, msgspec.msgpack.encode(self.details)


_decode_details = msgspec.msgpack.Decoder(Details).decode


def joules_each(joules: float, inferences: float) -> float | None:
    return round(joules / inferences, 6) if joules and inferences else None


def energy_shares(workloads: Sequence[WorkloadSample]) -> list[float]:
    """Split a device's energy by the time that each workload spent inferring, since they share one meter."""
    if len(workloads) == 1:
        return [1.0]
    busy = [sum(n * 2 ** (bucket / BUCKETS_PER_DOUBLING) for bucket, n in one.latency.buckets) for one in workloads]
    return [each / sum(busy) if any(busy) else 1 / len(busy) for each in busy]


def aggregates_of(sample: Sample, time: float, drifts: Mapping[str, float]) -> list[tuple[SeriesKey, Aggregate]]:
    """Return a sample's aggregate for each version. `drifts` are by workload."""
    workloads, readings = sample.workloads or (_IDLE,), sample.readings
    serving = {one.name: index for index, one in enumerate(workloads)}
    device_s = sample.seconds / len(workloads)
    metered, cpu_known = readings.power_w is not None, readings.cpu_percent is not None
    tallies = []
    for index, (one, share) in enumerate(zip(workloads, energy_shares(workloads), strict=True)):
        sources = [source for source in sample.sources if serving.get(source.workload, 0) == index]
        inferences, seen = one.latency.count, [detections_of(source, sample) for source in sources]
        in_all = total(seen)
        numbers = Numbers._make(
            (
                *(sample.seconds, device_s, inferences, one.errors, sum(source.dropped for source in sources)),
                *((readings.power_w or 0) * sample.seconds * share, device_s * metered, inferences * metered),
                *((readings.cpu_percent or 0) * device_s, device_s * cpu_known),
                *(in_all.frames, in_all.objects, in_all.score_sum),
                *(sum(s.skipped for s in sources), sum(s.still for s in sources), sum(s.reused for s in sources)),
                *_UNSETTLED,
                UNKNOWN if readings.temperature_c is None else readings.temperature_c,
                drifts.get(one.name, UNKNOWN),
            )
        )
        counted = tuple(
            SourceAggregate(
                s.workload, s.name, sample.seconds, tuple(getattr(s, k) for k in SOURCE_COUNTS), pack(s.latency), own
            )
            for s, own in zip(sources, seen, strict=True)
        )
        details = Details(time, one.cpu_percent, one.memory_bytes, counted)
        tallies.append(((one.name, one.version, one.variant), Aggregate(numbers, pack(one.latency), details)))
    return tallies


def merge(tallies: Sequence[Aggregate]) -> Aggregate:
    if len(tallies) == 1:
        return tallies[0]
    columns = list(zip(*(one.numbers for one in tallies), strict=True))
    last = max((one.details for one in reversed(tallies)), key=lambda details: details.time)
    sources = merge_sources(source for one in tallies for source in one.details.sources)
    return Aggregate(
        Numbers._make((*map(sum, columns[:OVER_DEVICES]), *map(max, columns[OVER_DEVICES:]))),
        compact(b"".join(one.latency for one in tallies)),
        Details(last.time, last.cpu_percent, last.memory_bytes, sources),
    )


def merge_sources(sources: Iterable[SourceAggregate]) -> tuple[SourceAggregate, ...]:
    groups: dict[tuple[str, str], list[SourceAggregate]] = {}
    for source in sources:
        groups.setdefault((source.workload, source.name), []).append(source)
    return tuple(
        SourceAggregate(
            *key,
            sum(one.seconds for one in group),
            tuple(map(sum, zip_longest(*(one.counts for one in group), fillvalue=0))),
            compact(b"".join(one.latency for one in group)),
            total(one.detections for one in group),
        )
        for key, group in groups.items()
    )


def with_rates(lines: Mapping[SeriesKey, Aggregate]) -> dict[SeriesKey, Aggregate]:
    """Compute one device's rates in one period, over the time that it reported, so half a period is no dip."""
    device_s = sum(one.numbers.device_s for one in lines.values())
    metered_s = sum(one.numbers.metered_s for one in lines.values())
    versions = Counter(line[0] for line in lines) if len(lines) > 1 else {}
    settled = {}
    for line, tally in lines.items():
        numbers = tally.numbers
        rates = (numbers.inferences / device_s, metered_s and numbers.joules / metered_s)
        shares = (1 / len(lines), 1 / versions.get(line[0], 1), 1.0)
        numbers = Numbers._make((*numbers[:OVER_TIME], *rates, *shares, *numbers[OVER_DEVICES:]))
        settled[line] = Aggregate(numbers, tally.latency, tally.details)
    return settled
