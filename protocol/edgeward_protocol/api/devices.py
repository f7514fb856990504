"""The inventory and its telemetry."""

from datetime import datetime

from msgspec import Struct

from edgeward_protocol.api.leases import Quarantine
from edgeward_protocol.api.sources import SourceStatus
from edgeward_protocol.api.telemetry import Refused
from edgeward_protocol.capabilities import Capabilities, Readings
from edgeward_protocol.mqtt.desired import Intervals, KeepAlive, Results, Seconds


class Device(Struct, frozen=True, kw_only=True):
    """A device in the inventory."""

    id: str
    name: str
    kind: str
    online: bool
    simulated: bool
    labels: dict[str, str]
    capabilities: Capabilities
    agent_version: str | None
    last_seen: datetime | None
    readings: Readings
    """The latest."""
    workloads: dict[str, str]
    """The version that serves, by workload."""
    intervals: Intervals
    warnings: tuple[str, ...] = ()
    sources: tuple[SourceStatus, ...] = ()
    standing: str = "enrolled"
    """Or `awaited`, `retiring`, `retired` or `revoked`."""
    hardware_ids: tuple[str, ...] = ()
    quarantine: Quarantine | None = None
    leased_to: str | None = None


class DeviceChange(Struct, frozen=True, kw_only=True):
    """Changes the name, labels or intervals of the selected devices. What is None stays as it is."""

    selector: str
    name: str | None = None
    labels: dict[str, str | None] = {}
    """A value of None removes that label."""
    heartbeat_s: Seconds | None = None
    telemetry_s: Seconds | None = None
    keep_alive_s: KeepAlive | None = None
    offline_s: Seconds | None = None
    results: Results | None = None
    metered: bool | None = None
    """Either value first sets all the intervals to those of that mode."""


def offline_after(heartbeat_s: float) -> float:
    """Return the default `offline_s` for a change that gives only a heartbeat."""
    return min(3 * heartbeat_s + 5, 7 * 86400)


class WorkloadMetrics(Struct, frozen=True, kw_only=True):
    """One workload's throughput, latency and resources over a period."""

    name: str
    version: str
    variant: str
    inferences: int
    errors: int
    per_second: float
    p50_ms: float | None
    p95_ms: float | None
    p99_ms: float | None
    cpu_percent: float | None
    memory_bytes: int | None
    dropped: int = 0
    """Frames of its sources."""
    joules_per_inference: float | None = None
    skipped: int = 0
    still: int = 0
    reused: int = 0
    """These three are frames of its sources that were spared on purpose."""


class SourceMetrics(Struct, frozen=True, kw_only=True):
    """One source over a period. The counts mean what they do in `SourceSample`."""

    workload: str
    name: str
    frames: int
    frames_per_second: float
    dropped: int
    skipped: int = 0
    still: int
    reused: int = 0
    errors: int
    reconnects: int
    p50_ms: float | None
    p99_ms: float | None


class Metrics(Struct, frozen=True, kw_only=True):
    """One device over a period: counts and percentiles of all of it, and its last readings."""

    device: str
    simulated: bool
    seconds: float
    readings: Readings
    workloads: tuple[WorkloadMetrics, ...]
    sources: tuple[SourceMetrics, ...] = ()
    drift: float | None = None
    refused: Refused = Refused()


class Event(Struct, frozen=True, kw_only=True):
    """Something that happened to a device or a workload."""

    id: int
    time: datetime
    device: str | None
    workload: str | None
    kind: str
    message: str
