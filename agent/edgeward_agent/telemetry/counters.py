"""Counts latencies and errors between samples."""

import threading
import time
from collections import Counter

from edgeward_protocol.histogram import Histogram, bucket_of
from edgeward_protocol.mqtt.records import WorkloadSample
from edgeward_protocol.serving.worker import Measured


class WorkerCounters:
    """The counts of one worker."""

    def __init__(self, name: str, version: str, variant: str) -> None:
        self.name, self._version, self._variant = name, version, variant
        self._lock = threading.Lock()
        self._buckets: Counter[int] = Counter()
        self._errors = 0
        self._first: tuple[float, Measured] | None = None
        self._last: tuple[float, Measured] | None = None

    def add(self, latency_ms: float) -> None:
        with self._lock:
            self._buckets[bucket_of(latency_ms)] += 1

    def add_error(self) -> None:
        with self._lock:
            self._errors += 1

    def measure(self, measured: Measured) -> None:
        with self._lock:
            self._buckets.update(dict(measured.link_latency.buckets))
            self._errors += measured.link_errors
            self._last = time.monotonic(), measured
            self._first = self._first or self._last

    def drain(self) -> WorkloadSample:
        """Return the counts since the last call."""
        with self._lock:
            buckets, errors, first, last = self._buckets, self._errors, self._first, self._last
            self._buckets, self._errors, self._first = Counter(), 0, last
        busy = None
        if first and last and last[0] > first[0]:
            busy = round(100 * (last[1].cpu_seconds - first[1].cpu_seconds) / (last[0] - first[0]), 1)
        return WorkloadSample(
            name=self.name,
            version=self._version,
            variant=self._variant,
            latency=Histogram.of(buckets),
            errors=errors,
            cpu_percent=busy,
            memory_bytes=last[1].memory_bytes if last else None,
        )


class CounterRegistry:
    """The counts of all workers. Those of a replaced worker stay for one more sample, so that its last calls count."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: list[WorkerCounters] = []

    def open(self, name: str, version: str, variant: str) -> WorkerCounters:
        with self._lock:
            self._open.append(WorkerCounters(name, version, variant))
            return self._open[-1]

    def drain(self, serving: set[str]) -> tuple[WorkloadSample, ...]:
        with self._lock:
            tallies = self._open
            self._open = list({tally.name: tally for tally in tallies if tally.name in serving}.values())
            current = list(self._open)
        samples = [(tally, tally.drain()) for tally in tallies]
        return tuple(one for tally, one in samples if tally in current or one.errors or one.latency.count)
