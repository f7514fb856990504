"""Drift detection: compares what a source sees with its stored baseline for the same time of day."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec import Struct, field
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from edgeward_controller.store.bulk import in_lists, upsert
from edgeward_controller.store.data_database import data_of, lock
from edgeward_controller.store.database import utc_datetime
from edgeward_controller.store.tables import DeviceRow
from edgeward_controller.store.unit_of_work import UnitOfWork
from edgeward_controller.store.workload_health import weight_of
from edgeward_controller.timeseries.tables import BaselineRow
from edgeward_protocol.api.live_feed import LiveDevice
from edgeward_protocol.api.telemetry import DRIFTING_FROM, Drift
from edgeward_protocol.mqtt.records import Sample

ROLLUPS_LOCK = "roll-ups"
"""Guards the roll-ups and the baselines."""
LEARNING_S = 86400
ENOUGH_RESULTS = 300
"""Chance alone then moves a share by about 0.03, far below `DRIFTING_FROM`."""
HALF_LIFE_S = 1800
NEARBY_HOURS = range(-3, 3)
"""The recent results trail the clock, and dusk moves with the seasons."""
MAX_CLASSES = 32
OTHERS = "(others)"

_GRADES = ("below 0.4", "of 0.4 to 0.6", "of 0.6 to 0.8", "from 0.8")
_GRADE_OF_TENTH = (0, 0, 0, 0, 1, 1, 2, 2, 3, 3)


class Distribution(Struct, array_like=True):
    """Counts of results by class and by score."""

    classes: dict[str, float] = field(default_factory=dict)
    scores: dict[str, float] = field(default_factory=dict)
    results: float = 0.0
    """How many were really seen, without their weights."""

    def __post_init__(self) -> None:
        # Earlier releases stored no such number, and gave no weights.
        self.results = self.results or sum(self.classes.values())

    def add(self, classes: Mapping[str, int], tenths: Sequence[int], weight: float) -> None:
        self.results += sum(classes.values())
        for label, count in classes.items():
            known = label if label in self.classes or len(self.classes) < MAX_CLASSES else OTHERS
            self.classes[known] = self.classes.get(known, 0) + count * weight
        for grade, count in zip(_GRADE_OF_TENTH, tenths, strict=False):
            self.scores[_GRADES[grade]] = self.scores.get(_GRADES[grade], 0) + count * weight

    def faded(self, factor: float) -> "Distribution":
        # What has faded away makes room for other classes.
        classes, scores = (
            {k: n * factor for k, n in part.items() if n * factor > 0.1} for part in (self.classes, self.scores)
        )
        return Distribution(classes, scores, self.results * factor)


class Baseline(Struct, array_like=True):
    """A source's usual results for each hour of the day, and its recent ones."""

    version: str
    since: float
    time: float
    recent: Distribution = field(default_factory=Distribution)
    hours: dict[int, Distribution] = field(default_factory=dict)
    """By hour of the day, in UTC."""

    def add(self, time: float, classes: Mapping[str, int], tenths: Sequence[int], weight: float = 1.0) -> None:
        """Add results. After the first day only hours that were too quiet learn, so slow drift is never learnt."""
        if time > self.time:
            self.recent, self.time = self.recent.faded(0.5 ** ((time - self.time) / HALF_LIFE_S)), time
        self.recent.add(classes, tenths, weight)
        hour = self.hours.get(_hour(time)) or self.hours.setdefault(_hour(time), Distribution())
        if time < self.since + LEARNING_S or hour.results < ENOUGH_RESULTS:
            hour.add(classes, tenths, weight)


class DriftResult(NamedTuple):
    state: str
    reason: str = ""
    classes: float | None = None
    confidence: float | None = None

    @property
    def drift(self) -> float | None:
        return None if self.classes is None else max(self.classes, self.confidence or 0)


def assess_drift(baseline: Baseline) -> DriftResult:
    if (left_s := baseline.since + LEARNING_S - baseline.time) > 0:
        return DriftResult("learning", f"{left_s / 3600:.1f} h of its first day are left")
    known = {hour: mix for hour, mix in baseline.hours.items() if mix.results >= ENOUGH_RESULTS}
    now = _hour(baseline.time)
    if baseline.recent.results < ENOUGH_RESULTS or now not in known:
        return DriftResult("quiet", f"fewer than {ENOUGH_RESULTS} results an hour, now or in the baseline")
    nearby = [known[hour] for offset in NEARBY_HOURS if (hour := (now + offset) % 24) in known]
    classes, which = _outside(baseline.recent.classes, [mix.classes for mix in nearby])
    confidence, grade = _outside(baseline.recent.scores, [mix.scores for mix in nearby])
    if max(classes, confidence) < DRIFTING_FROM:
        return DriftResult("steady", "", classes, confidence)
    return DriftResult(
        "drifting", f"class {which}" if classes >= confidence else f"scores {grade}", classes, confidence
    )


def _outside(recent: Mapping[str, float], usual: Sequence[Mapping[str, float]]) -> tuple[float, str]:
    """Return how far shares lie outside their range in the usual hours. Any blend of those, like dusk, gives 0."""
    now, *before = (_shares(counts) for counts in (recent, *usual))
    over = under = most = 0.0
    words = ""
    for key in set(now).union(*before):
        shares = [one.get(key, 0.0) for one in before]
        share, low, high = now.get(key, 0.0), min(shares), max(shares)
        over, under = over + max(share - high, 0), under + max(low - share, 0)
        if (beyond := max(share - high, low - share)) > most:
            most, words = beyond, f"{key}: {share:.0%} of results, and usually {low:.0%} to {high:.0%}"
    return round(max(over, under), 3), words


def _shares(counts: Mapping[str, float]) -> dict[str, float]:
    total = sum(counts.values())
    return {key: count / total for key, count in counts.items() if count}


def _hour(time: float) -> int:
    return int(time // 3600) % 24


Key = tuple[str, str, str]
"""Device, workload and source."""

_decode = msgspec.msgpack.Decoder(Baseline).decode


def update_baselines(db: Session, samples: Sequence[tuple[str, float, Sample]]) -> dict[str, dict[str, float]]:
    """Add samples to their baselines, and return the highest drift by device and workload."""
    samples = [one for one in samples if one[2].sources]
    stored = dict(_read(db, list({one[0] for one in samples})))
    seen: dict[Key, Baseline] = {}
    for device_id, time, sample in samples:
        versions = {one.name: one.version for one in sample.workloads}
        for source in sample.sources:
            key, version = (device_id, source.workload, source.name), versions.get(source.workload)
            baseline = seen.get(key) or stored.get(key)
            if version is None or not (baseline or source.classes):
                continue
            # The baseline outlasts an update, so that a version which sees something else shows as drift.
            seen[key] = baseline = baseline or Baseline(version, since=time, time=time)
            if time >= baseline.time:
                baseline.version = version
            baseline.add(time, source.classes, source.confidence, weight_of(source))
    rows = [(*key, one.time, assess_drift(one).drift, msgspec.msgpack.encode(one)) for key, one in seen.items()]
    upsert(db, BaselineRow, rows)
    drifts: dict[str, dict[str, float]] = {}
    for device_id, workload, _, _, drift, _ in rows:
        if drift is not None:
            own = drifts.setdefault(device_id, {})
            own[workload] = max(drift, own.get(workload, 0))
    return drifts


def describe_drift(db: Session, devices: Mapping[str, LiveDevice], workload: str | None) -> list[Drift]:
    found = [
        Drift(
            device=devices[device_id].name,
            simulated=devices[device_id].simulated,
            workload=name,
            source=source,
            version=baseline.version,
            since=utc_datetime(baseline.since),
            **assess_drift(baseline)._asdict(),
        )
        for (device_id, name, source), baseline in _read(db, list(devices))
        if workload in (None, name)
    ]
    return sorted(found, key=lambda one: (one.device, one.workload, one.source))


def reset_drift(uow: UnitOfWork, ids: Sequence[str], workload: str | None, by: str) -> int:
    statement = delete(BaselineRow).returning(BaselineRow.device_id, BaselineRow.workload, BaselineRow.source)
    if workload is not None:
        statement = statement.filter_by(workload=workload)
    with data_of(uow.db).write() as db:
        lock(db, ROLLUPS_LOCK)
        statements = (statement.where(BaselineRow.device_id.in_(some)) for some in in_lists(ids))
        gone = [row for one in statements for row in db.connection().execute(one)]
    for device_id, name, source in gone:
        device = uow.db.get(DeviceRow, device_id)
        uow.record("drift", f'{by}: reset the baseline of source "{source}"', device=device, workload=name)
    return len(gone)


def _read(db: Session, ids: Sequence[str]) -> Iterator[tuple[Key, Baseline]]:
    query = select(BaselineRow.device_id, BaselineRow.workload, BaselineRow.source, BaselineRow.baseline)
    for some in in_lists(ids):
        for device_id, workload, source, baseline in db.execute(query.where(BaselineRow.device_id.in_(some))):
            yield (device_id, workload, source), _decode(baseline)
