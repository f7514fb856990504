"""The tables of a rollout: the canary beside its baseline, and which devices can run a bundle."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from edgeward_protocol.api.deployments import DeviceStatus, Status
from edgeward_protocol.api.telemetry import Chart, Point
from edgeward_tui import styles
from edgeward_tui.models.rollouts import shared_reason
from edgeward_tui.widgets.columns import Column
from edgeward_tui.widgets.table import Table

CANARY_S = 900
NOTABLE_CHANGE = 0.1

# The two sides differ in size, so each figure is for one inference or frame.
_FIGURES: dict[str, Callable[[Point], float | None]] = {
    "objects/frame": lambda total: total.objects_per_frame,
    "mean score": lambda total: total.mean_score,
    "p50 ms": lambda total: total.p50_ms,
    "p99 ms": lambda total: total.p99_ms,
    "errors %": lambda total: 100 * total.errors / calls if (calls := total.inferences + total.errors) else None,
    "dropped %": lambda total: 100 * total.dropped / ((total.frames or total.inferences) + total.dropped or 1),
    "J each": lambda total: total.joules_per_inference,
}
_SEEN = ("objects/frame", "mean score")
"""Shown only for cameras. More of these may be better or worse, so a change is marked and not judged."""


@dataclass(frozen=True)
class CanaryRow:
    """One metric of the new version beside the same metric of the baseline."""

    name: str
    canary: styles.Cell
    baseline: styles.Cell
    change: styles.Cell = ""


def _change(canary: float | None, baseline: float | None) -> styles.Cell:
    """Format the change of a figure for which less is better."""
    if canary is None or baseline is None or canary == baseline:
        return ""
    if not baseline:
        return "▲ worse", styles.BAD
    change = canary / baseline - 1
    if abs(change) < NOTABLE_CHANGE:
        return f"{change:+.0%}", styles.FAINT
    return (f"▲ {change:+.0%}", styles.BAD) if change > 0 else (f"▼ {change:+.0%}", styles.GOOD)


def _shift(canary: float | None, baseline: float | None) -> styles.Cell:
    if canary is None or not baseline or canary == baseline:
        return ""
    change = canary / baseline - 1
    return f"{change:+.0%}", styles.FAINT if abs(change) < NOTABLE_CHANGE else styles.BOLD


def canary_rows(status: Status, chart: Chart) -> list[CanaryRow]:
    """Compare the new version with the other one that most devices serve, or that served last."""
    serving = Counter(device.version for device in status.devices)
    totals = {series.version: series.total for series in chart.series}
    others = [version for version in {*serving, *totals} if version and version != status.version]
    before = max(others, key=lambda one: (serving[one], totals[one].inferences if one in totals else 0), default=None)
    sides = [version if version is not None else "" for version in (status.version, before)]
    found = [
        CanaryRow("version", *((version or "-", styles.BOLD) for version in sides)),
        CanaryRow("devices", *(f"{serving[version]:,}" if version else "-" for version in sides)),
    ]
    for name, read in _FIGURES.items():
        canary, baseline = (read(totals[version]) if version in totals else None for version in sides)
        if name not in _SEEN or (canary, baseline) != (None, None):
            change = (_shift if name in _SEEN else _change)(canary, baseline)
            found.append(CanaryRow(name, styles.figure(canary), styles.figure(baseline), change))
    return found


class CanaryTable(Table[CanaryRow]):
    """Compares the new version's metrics with those of the version that it replaces."""

    def __init__(self) -> None:
        super().__init__(
            Column("", lambda line: (line.name, styles.FAINT)),
            Column("canary", lambda line: line.canary, 7, right=True),
            Column("baseline", lambda line: line.baseline, 8, right=True),
            Column("", lambda line: line.change, right=True),
            title="Canary",
            id="canary",
        )

    def compare(self, status: Status, chart: Chart) -> None:
        simulated = any(device.simulated for device in status.devices)
        self.border_title = styles.title(styles.marked(f"Canary, last {styles.format_duration(CANARY_S)}", simulated))
        self.show(canary_rows(status, chart))


def _compatibility_cell(alike: list[DeviceStatus]) -> styles.Cell:
    if alike[0].variant:
        return f"✓ {alike[0].variant}", styles.GOOD
    return styles.state(alike[0].state)


class CompatibilityTable(Table[list[DeviceStatus]]):
    """Shows from a dry run which devices can run a bundle, and with which variant."""

    def __init__(self, title: str = "") -> None:
        super().__init__(
            Column("devices", lambda alike: f"{len(alike):,}", right=True),
            Column("hardware", lambda alike: styles.hardware(alike[0].kind, alike[0].simulated)),
            Column("takes", _compatibility_cell, 14),
            Column("note", lambda alike: (shared_reason(alike[0]), styles.FAINT), 20),
            title=title,
        )
