"""Sums up a device's samples over a period."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from edgeward_controller.inventory.tables import DeviceRow, SampleRow
from edgeward_protocol.api.devices import Metrics, SourceMetrics, WorkloadMetrics
from edgeward_protocol.histogram import Histogram
from edgeward_protocol.mqtt.records import WorkloadSample
from edgeward_protocol.mqtt.sources import SourceSample


def metrics_of(db: Session, device: DeviceRow, since: float) -> Metrics:
    query = select(SampleRow.sample).filter_by(device_id=device.id).where(SampleRow.time >= since)
    samples = db.scalars(query.order_by(SampleRow.id)).all()
    periods: dict[tuple[str, str, str], list[tuple[float, WorkloadSample]]] = {}
    sources: dict[tuple[str, str], list[tuple[float, SourceSample]]] = {}
    for sample in samples:
        for source in sample.sources:
            sources.setdefault((source.workload, source.name), []).append((sample.seconds, source))
        for one in sample.workloads:
            periods.setdefault((one.name, one.version, one.variant), []).append((sample.seconds, one))
    return Metrics(
        device=device.name,
        simulated=device.capabilities.simulated,
        seconds=round(sum(sample.seconds for sample in samples), 3),
        readings=device.readings,
        workloads=tuple(_sum_up(group) for group in periods.values()),
        sources=tuple(_sum_up_source(group) for group in sources.values()),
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


def _sum_up_source(periods: Sequence[tuple[float, SourceSample]]) -> SourceMetrics:
    latency = Histogram.merged(sample.latency for _, sample in periods)
    keys = ("frames", "dropped", "still", "errors", "reconnects")
    counts = {key: sum(getattr(sample, key) for _, sample in periods) for key in keys}
    return SourceMetrics(
        workload=periods[0][1].workload,
        name=periods[0][1].name,
        frames_per_second=round(counts["frames"] / sum(seconds for seconds, _ in periods), 3),
        p50_ms=latency.percentile_ms(50),
        p99_ms=latency.percentile_ms(99),
        **counts,
    )
