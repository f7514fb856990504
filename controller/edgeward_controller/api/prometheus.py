"""The Prometheus exposition. Its series do not grow with the fleet, unless a selector asks for single devices."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from math import inf
from typing import Any, cast

from msgspec import Struct
from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString
from sqlalchemy import func, select, type_coerce
from sqlalchemy.orm import Session

from edgeward_controller.domain.alerts.conditions import DeviceSnapshot
from edgeward_controller.domain.alerts.evaluation import SelectorMatcher
from edgeward_controller.domain.alerts.rules import rules_of
from edgeward_controller.domain.alerts.service import device_snapshots
from edgeward_controller.domain.alerts.tables import AlertRow
from edgeward_controller.domain.alerts.webhooks import list_webhooks
from edgeward_controller.domain.sinks.service import list_sinks
from edgeward_controller.scenes import totals as scenes
from edgeward_controller.scenes.tables import SeriesKey
from edgeward_controller.store.columns import Json
from edgeward_controller.store.data_database import data_of
from edgeward_controller.store.device_cache import view_of
from edgeward_controller.store.tables import WorkloadRow
from edgeward_controller.timeseries.totals import OTHER, read_totals
from edgeward_protocol import __version__
from edgeward_protocol.api.sources import shapes_by_kind
from edgeward_protocol.api.telemetry import Figures
from edgeward_protocol.errors import TooLarge
from edgeward_protocol.histogram import BUCKETS_PER_DOUBLING
from edgeward_protocol.mqtt.reported import Serving
from edgeward_protocol.selectors import brief, parse_selector

MAX_KINDS = 32
MAX_STANDINGS = 300
MAX_DEVICES = 1000
BOUNDS_S = (*(float(f"{step}e{power}") for power in range(-4, 1) for step in (1, 1.5, 2, 3, 5, 7)), 10.0, inf)

Labels = tuple[str | bool, ...]

_FIGURES: dict[str, tuple[str, Callable[[Figures], float | None]]] = {
    "inferences_per_second": ("Inferences a second", lambda one: one.per_second),
    "latency_p99_seconds": ("The 99th percentile of latency", lambda one: one.p99_ms and one.p99_ms / 1000),
    "temperature_celsius": ("The hottest die", lambda one: one.temperature_c),
    "power_watts": ("Metered power", lambda one: one.power_w),
    "disk_free_bytes": ("Free space for the agent", lambda one: one.disk_free_bytes),
    "drift_ratio": ("The drift of the source that drifts most", lambda one: one.drift),
}

_SCENE_COUNTERS = {
    scenes.CROSSINGS: ("Objects that crossed a line.", ("line", "direction", "class")),
    scenes.ENTRIES: ("Objects that entered a zone.", ("zone", "class")),
    scenes.EXITS: ("Objects that left a zone.", ("zone", "class")),
    scenes.DWELL: ("The time that those which left had spent there.", ("zone", "class")),
    scenes.OCCUPIED: ("A zone's occupancy, times the time for which it was watched.", ("zone",)),
    scenes.WATCHED: ("The time for which cameras watched a line or zone.", ("line", "zone")),
}


class _Report(Struct):
    """The part of a `WorkloadReport` that is counted."""

    state: str
    serving: Serving | None = None


class _Collected(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def exposition(db: Session, now: float, selector: str | None = None) -> bytes:
    devices = device_snapshots(db, now)
    families = [
        _gauge("build_info", "The controller's version.", ("version",), {(__version__,): 1}),
        *_of_kinds(devices, now),
        _of_workloads(db, devices),
        *_of_totals(db),
        *_of_scenes(db, devices),
        *_of_sinks(db, now),
        *_of_alerts(db),
        *(_of_devices(devices, selector, now) if selector else ()),
    ]
    return generate_latest(_Collected(families))


def _texts(labels: Labels) -> list[str]:
    return [str(one).lower() if isinstance(one, bool) else one for one in labels]


def _family(kind: Any, name: str, help: str, labels: Sequence[str], values: Mapping[Labels, float]) -> Metric:
    family = kind(f"edgeward_{name}", help, labels=labels)
    for key, value in values.items():
        family.add_metric(_texts(key), value)
    return cast(Metric, family)


_gauge, _counter = partial(_family, GaugeMetricFamily), partial(_family, CounterMetricFamily)


def _of_kinds(devices: Sequence[DeviceSnapshot], now: float) -> Iterator[Metric]:
    kinds = dict(Counter(one.outline.kind for one in devices).most_common(MAX_KINDS))
    groups: dict[Labels, list[DeviceSnapshot]] = defaultdict(list)
    for one in devices:
        groups[one.outline.kind if one.outline.kind in kinds else OTHER, one.outline.simulated].append(one)
    labels = ("kind", "simulated")
    counts = {
        (*key, online): sum(one.online == online for one in group)
        for key, group in groups.items()
        for online in (True, False)
    }
    yield _gauge("devices", "Devices in service.", (*labels, "online"), counts)
    recent = {key: [figures for one in group if (figures := one.recent(now))] for key, group in groups.items()}
    summaries: tuple[tuple[str, str, Callable[[Figures], float | None], Callable[[list[float]], float]], ...] = (
        ("temperature_max_celsius", "The hottest die of these devices.", lambda one: one.temperature_c, max),
        ("power_watts", "The metered power of these devices together.", lambda one: one.power_w, sum),
        ("throttled_devices", "Devices that have lowered their clock.", lambda one: bool(one.throttled), sum),
        ("stalled_sources", "Cameras and other sources that are down.", lambda one: len(one.stalled), sum),
        ("drift_max_ratio", "The drift of the source that drifts most.", lambda one: one.drift, max),
    )
    for name, help, read, merge in summaries:
        found = {key: [value for one in group if (value := read(one)) is not None] for key, group in recent.items()}
        yield _gauge(name, help, labels, {key: merge(values) for key, values in found.items() if values})


def _of_workloads(db: Session, devices: Sequence[DeviceSnapshot]) -> Metric:
    simulated = {one.id: one.outline.simulated for one in devices}
    rows = db.execute(select(WorkloadRow.device_id, WorkloadRow.name, type_coerce(WorkloadRow.report, Json(_Report))))
    counts = Counter(
        (name, report.serving.version if report.serving else "", report.state, simulated[device_id])
        for device_id, name, report in rows
        if report and device_id in simulated
    )
    kept: Counter[Labels] = Counter()
    for rank, (key, count) in enumerate(counts.most_common()):
        kept[key if rank < MAX_STANDINGS else (OTHER, OTHER, OTHER, key[3])] += count
    help = "Devices by the version that serves, and by the state of their latest update."
    return _gauge("workload_devices", help, ("workload", "version", "state", "simulated"), kept)


def _of_totals(db: Session) -> Iterator[Metric]:
    labels = ("workload", "version", "simulated")
    with data_of(db).read() as data:
        totals = read_totals(data)
    latency = HistogramMetricFamily("edgeward_inference_duration_seconds", "Of frames and calls.", labels=labels)
    for key, one in totals.items():
        counts = [(2 ** (bucket / BUCKETS_PER_DOUBLING) / 1e6, count) for bucket, count in one.latency.buckets]
        buckets = [(floatToGoString(bound), sum(count for at, count in counts if at <= bound)) for bound in BOUNDS_S]  # type: ignore[no-untyped-call]
        latency.add_metric(_texts(key), buckets, sum(at * count for at, count in counts))
    yield latency
    for name, field, help in (
        ("inference_errors", "errors", "Inferences that failed."),
        ("frames", "frames", "Frames that have results."),
        ("frames_dropped", "dropped", "Frames that were passed over because a device could not keep up."),
        ("frames_skipped", "skipped", "Frames that were left out on purpose, to keep to a frame rate."),
        ("frames_still", "still", "Frames that were left out on purpose, by the motion gate."),
        ("frames_reused", "reused", "Frames whose results were known or predicted, with no inference."),
    ):
        yield _counter(name, help, labels, {key: getattr(one, field) for key, one in totals.items()})


def _of_scenes(db: Session, devices: Sequence[DeviceSnapshot]) -> Iterator[Metric]:
    def labels(key: SeriesKey, names: Sequence[str]) -> Labels:
        return key.workload, *(getattr(key, "label" if one == "class" else one) for one in names), key.simulated

    with data_of(db).read() as data:
        series = scenes.read_scene_totals(data).series
    for name, (help, names) in _SCENE_COUNTERS.items():
        values = {labels(key, names): value for key, value, _ in series if key.name == name}
        yield _counter(name, help, ("workload", *names, "simulated"), values)
    cached, names = view_of(db).entries, ("line", "zone")
    watching = Counter(
        SeriesKey(scenes.WATCHED, source.workload, device.outline.simulated, **{kind: shape.name})
        for device in devices
        for source in cached[device.id].row.sources or ()
        for kind in names
        for shape in shapes_by_kind(source.settings)[kind]
    )
    kept: Counter[Labels] = Counter()
    for rank, (key, count) in enumerate(watching.most_common()):
        kept[labels(key if rank < scenes.MAX_SERIES else scenes.overflow_key(key), names)] += count
    help = "Sources that should watch a line or zone. Coverage is the rate of the watched seconds over this."
    yield _gauge("scene_sources", help, ("workload", *names, "simulated"), kept)


def _of_sinks(db: Session, now: float) -> Iterator[Metric]:
    sinks, labels = list_sinks(db, now), ("sink",)
    yield _gauge("sink_lag_seconds", "The age of what waits.", labels, {(one.name,): one.lag_s for one in sinks})
    yield _counter("sink_lost_events", "Expired before delivery.", labels, {(one.name,): one.lost for one in sinks})


def _of_alerts(db: Session) -> Iterator[Metric]:
    # Each rule has a series from the start, so that "none fires" differs from "no data".
    counts: dict[Labels, float] = {(one.name, one.severity, False, False): 0 for one in rules_of(db).values()}
    columns = (AlertRow.rule, AlertRow.severity, AlertRow.silenced, AlertRow.simulated)
    for rule, severity, silenced, simulated, count in db.execute(
        select(*columns, func.count()).where(AlertRow.firing).group_by(*columns)
    ):
        counts[rule, severity, silenced, simulated] = count
    yield _gauge("alerts_firing", "Alerts that fire.", ("rule", "severity", "silenced", "simulated"), counts)
    hooks, labels = list_webhooks(db), ("webhook",)
    yield _gauge("webhook_waiting_requests", "In its outbox.", labels, {(one.name,): one.waiting for one in hooks})
    yield _counter("webhook_dropped_requests", "Given up.", labels, {(one.name,): one.dropped for one in hooks})


def _of_devices(devices: Sequence[DeviceSnapshot], selector: str, now: float) -> Iterator[Metric]:
    parse_selector(selector)
    matcher, labels = SelectorMatcher(), ("device", "kind", "simulated")
    chosen: dict[Labels, DeviceSnapshot] = {
        (one.name, one.outline.kind, one.outline.simulated): one for one in devices if matcher.matches(selector, one)
    }
    if len(chosen) > MAX_DEVICES:
        raise TooLarge(
            f'selector "{brief(selector)}" matches {len(chosen)} devices, and at most {MAX_DEVICES} get series of '
            "their own: narrow it"
        )
    yield _gauge("device_online", "1 if it is online.", labels, {key: one.online for key, one in chosen.items()})
    recent = {key: figures for key, one in chosen.items() if (figures := one.recent(now))}
    for name, (help, read) in _FIGURES.items():
        values = {key: value for key, one in recent.items() if (value := read(one)) is not None}
        yield _gauge(f"device_{name}", f"{help}, in its newest sample.", labels, values)
