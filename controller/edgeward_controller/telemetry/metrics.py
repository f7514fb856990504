"""Sums up a device's samples over a period."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from edgeward_controller.inventory.tables import DeviceRow, SampleRow
from edgeward_protocol.api.devices import Metrics, WorkloadMetrics
from edgeward_protocol.histogram import Histogram
from edgeward_protocol.mqtt.records import WorkloadSample


def metrics_of(db: Session, device: DeviceRow, since: float) -> Metrics:
    query = select(SampleRow.sample).filter_by(device_id=device.id).where(SampleRow.time >= since)
    samples = db.scalars(query.order_by(SampleRow.id)).all()
    periods: dict[tuple[str, str, str], list[tuple[float, WorkloadSample]]] = {}
    for sample in samples:
        for one in sample.workloads:
            periods.setdefault((one.name, one.version, one.variant), []).append((sample.seconds, one))
    return Metrics(
        device=device.name,
        simulated=device.capabilities.simulated,
        seconds=round(sum(sample.seconds for sample in samples), 3),
        readings=device.readings,
        workloads=tuple(_sum_up(group) for group in periods.values()),
    )


def _sum_up(periods: Sequence[tuple[float, WorkloadSample]]) -> WorkloadMetrics:
    latency = Histogram.merged(sample.latency for _, sample in periods)
    last = periods[-1][1]
    return WorkloadMetrics(
        name=last.name,
        version=last.version,
        variant=last.variant,
        inferences=latency.count,
        errors=sum(sample.errors for _, sample in periods),
        per_second=round(latency.count / sum(seconds for seconds, _ in periods), 3),
        p50_ms=latency.percentile_ms(50),
        p95_ms=latency.percentile_ms(95),
        p99_ms=latency.percentile_ms(99),
        cpu_percent=last.cpu_percent,
        memory_bytes=last.memory_bytes,
    )
