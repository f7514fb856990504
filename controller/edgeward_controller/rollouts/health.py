"""What telemetry says of a version since a device took it."""

from msgspec import Struct

from edgeward_protocol.api.deployments import Policy
from edgeward_protocol.capabilities import Readings
from edgeward_protocol.histogram import Histogram
from edgeward_protocol.mqtt.records import WorkloadSample

DEFAULT_MAX_ERROR_PERCENT = 5.0


class Health(Struct, frozen=True, kw_only=True, omit_defaults=True):
    samples: int = 0
    errors: int = 0
    latency: Histogram = Histogram()
    hottest_c: float | None = None

    def after(self, sample: WorkloadSample, readings: Readings) -> "Health":
        return Health(
            samples=self.samples + 1,
            errors=self.errors + sample.errors,
            latency=Histogram.merged([self.latency, sample.latency]),
            hottest_c=max((c for c in (self.hottest_c, readings.temperature_c) if c is not None), default=None),
        )


def complaint(health: Health, policy: Policy) -> str | None:
    """Why the device fails the health gate, if it does."""
    allowed = DEFAULT_MAX_ERROR_PERCENT if policy.max_error_percent is None else policy.max_error_percent
    calls = health.errors + health.latency.count
    if health.errors * 100 > allowed * calls:
        return f"{health.errors} of {calls} inferences failed, and the limit is {allowed:g}%"
    p99_ms = health.latency.percentile_ms(99)
    if policy.max_p99_ms is not None and p99_ms is not None and p99_ms > policy.max_p99_ms:
        return f"p99 latency is {p99_ms:g} ms, and the limit is {policy.max_p99_ms:g} ms"
    if (
        policy.max_temperature_c is not None
        and health.hottest_c is not None
        and health.hottest_c > policy.max_temperature_c
    ):
        return f"it reached {health.hottest_c:.0f} °C, and the limit is {policy.max_temperature_c:g} °C"
    return None
