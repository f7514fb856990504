"""One figure over time."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from rich.style import Style
from rich.text import Text
from textual.geometry import Size
from textual.widget import Widget

from edgeward_protocol.api.telemetry import Chart, Point
from edgeward_tui import looks
from edgeward_tui.widgets.braille import braille

_FIGURES = {
    "per_second": ("{} fps", looks.BUSY),
    "p99_ms": ("p99 {} ms", looks.VIOLET),
    "temperature_c": ("{} °C", Style(color=looks.ACCENT.color)),
    "power_w": ("{} W", looks.WARNING),
}
HEADROOM = 1.15
GAP_STEPS = 2.5
"""Samples drift against the steps, so one missing period is no outage."""


def resample(times: Sequence[float], values: Sequence[float], step_s: float, width: int) -> list[float | None]:
    """For each column the highest value in it, so that no peak is lost; else one on the line between; None in a gap."""
    each = (times[-1] - times[0]) / width
    columns: list[float | None] = []
    for column in range(width):
        start = times[0] + column * each
        first, end = bisect_left(times, start), bisect_right(times, start + each + 1e-3)
        if end > first:
            columns.append(max(values[first:end]))
        elif (apart := times[first] - times[first - 1]) > GAP_STEPS * step_s:
            columns.append(None)
        else:
            columns.append(values[first] - (values[first] - values[first - 1]) * (times[first] - start) / apart)
    return columns


class FigureChart(Widget):
    """Its scale starts at zero."""

    ALLOW_SELECT = False

    def __init__(self, field: str) -> None:
        super().__init__(classes="panel")
        self._field = field
        self._wording, self._ink = _FIGURES[field]
        self._times: list[float] = []
        self._values: list[float] = []
        self._step_s = 1
        self._plotted: tuple[Size, Text] | None = None
        self.border_title = self._wording.format("-")

    @classmethod
    def all(cls) -> list["FigureChart"]:
        return [cls(field) for field in _FIGURES]

    def show(self, chart: Chart) -> None:
        points: Sequence[Point] = chart.series[0].points if chart.series else ()
        # The period that is still running has heard from only some of the devices.
        if len(points) > 1 and points[-1].devices < points[-2].devices:
            points = points[:-1]
        points = [point for point in points if getattr(point, self._field) is not None]
        self._times, self._step_s = [point.time.timestamp() for point in points], chart.step_s
        self._values = values = [getattr(point, self._field) for point in points]
        self.border_title, self.border_subtitle = self._wording.format(looks.figure(values[-1] if values else None)), ""
        if values:
            span = looks.span_of(self._times[-1] - self._times[0] + chart.step_s)
            peak = f"max {looks.figure(max(values))} in " if self.size.width >= 28 else ""
            # A large fleet's roll-ups run a minute behind, and an offline device's end where it fell silent.
            if chart.end.timestamp() - self._times[-1] > GAP_STEPS * chart.step_s:
                peak, span = peak and f"{span} ", f"to {looks.moment(points[-1].time)}"
            # The mark comes first, where a narrow panel cannot cut it off.
            self.border_subtitle = f"{'sim ' if chart.simulated else ''}{peak}{span}"
        self._plotted = None
        self.refresh()

    def render(self) -> Text:
        if self._plotted is None or self._plotted[0] != self.size:
            self._plotted = self.size, self._plot(*self.size)
        return self._plotted[1]

    def _plot(self, width: int, height: int) -> Text:
        if not (self._values and width):
            return looks.text(("no samples", looks.FAINT))
        top, dots = HEADROOM * max(self._values) or 1, 4 * height
        edges = [
            dots if value is None else dots - max(1, round(dots * value / top))
            for value in resample(self._times, self._values, self._step_s, 2 * width)
        ]

        def is_lit(x: int, y: int) -> bool:
            return y >= edges[x]

        def cell(column: int, row: int) -> looks.Span:
            is_inside = 4 * row > max(edges[2 * column : 2 * column + 2])
            return braille(column, row, is_lit), self._ink + Style(dim=is_inside)

        return looks.lines([cell(column, row) for column in range(width)] for row in range(height))
