"""A device's latest figures, series for charts, and drift."""

from datetime import datetime

from msgspec import Struct

DRIFTING_FROM = 0.25
"""Drift runs from 0 to 1: the share of results that would have to change for the baseline to fit again."""


class WorkloadFigures(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """One workload's rates and latencies in the newest sample."""

    name: str
    version: str
    per_second: float = 0.0
    p50_ms: float | None = None
    p99_ms: float | None = None
    errors_per_second: float = 0.0
    dropped_per_second: float = 0.0
    joules_per_inference: float | None = None


class Refused(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """Records and messages that the controller dropped, since the device enrolled."""

    malformed: int = 0
    future: int = 0
    too_fast: int = 0


class Figures(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """The figures of a device's newest sample, which stay while it is offline. What was not measured is None."""

    time: float | None = None
    """Of that sample, in Unix seconds by the controller's clock."""
    per_second: float | None = None
    """Inferences of all workloads: frames, and calls."""
    p99_ms: float | None = None
    temperature_c: float | None = None
    power_w: float | None = None
    throttled: bool | None = None
    cpu_percent: float | None = None
    memory_used_bytes: int | None = None
    disk_free_bytes: int | None = None
    drift: float | None = None
    """Of the source that drifts most."""
    stalled: tuple[str, ...] = ()
    """Sources that are down, each as `workload/source`."""
    degraded: dict[str, str] = {}
    """Sources whose frames or counts cannot be trusted, in the same form, each with the reason."""
    workloads: tuple[WorkloadFigures, ...] = ()
    refused: Refused = Refused()


class Point(Struct, frozen=True, kw_only=True):
    """One period. Counts, rates and power are sums over the devices; percentiles are of all their inferences."""

    time: datetime
    """The period's start."""
    devices: int
    inferences: int
    per_second: float
    p50_ms: float | None
    p95_ms: float | None
    p99_ms: float | None
    errors: int
    dropped: int
    temperature_c: float | None
    """The highest."""
    power_w: float | None
    cpu_percent: float | None
    """The mean."""
    joules_per_inference: float | None
    drift: float | None
    """The highest."""
    objects_per_frame: float | None = None
    mean_score: float | None = None
    """These two are of the cameras' frames, and None without any."""
    frames: int = 0
    """That have results, apart from those of a sample that spans a switch."""
    skipped: int = 0
    still: int = 0
    reused: int = 0
    """These three were spared on purpose, unlike `dropped`. They mean what they do in `SourceSample`."""


class Series(Struct, frozen=True, kw_only=True):
    """The points of one line in a chart."""

    workload: str | None
    version: str | None
    """None unless the chart is split by version."""
    points: tuple[Point, ...]
    """Oldest first. A period without samples has none."""
    total: Point
    """The whole span. Its rate and power are the means of the points', and its devices the most in any."""
    simulated: bool = False
    """Whether a simulated device has a part in it."""


class Chart(Struct, frozen=True, kw_only=True):
    """The time series of the selected devices over a span."""

    start: datetime
    end: datetime
    step_s: int
    devices: int
    """That the selector matches now."""
    simulated: bool
    """Whether a simulated device has a part in any series."""
    series: tuple[Series, ...]
    """One, or one for each version; none if there are no samples."""


class Drift(Struct, frozen=True, kw_only=True):
    """How the last hour or so of one source compares with its own baseline at that time of day."""

    device: str
    simulated: bool
    workload: str
    source: str
    version: str
    since: datetime
    """When the baseline began."""
    state: str
    """`learning`, `quiet` (too few results to tell), `steady` or `drifting`."""
    classes: float | None
    confidence: float | None
    reason: str


class DriftReset(Struct, frozen=True, kw_only=True):
    """Asks to learn new baselines for the selected sources."""

    selector: str
    workload: str | None = None
