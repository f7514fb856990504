"""One figure over time, in eighths of a cell."""

from bisect import bisect_right
from collections.abc import Sequence

from rich.style import Style
from rich.text import Text
from textual.widget import Widget

from edgeward_protocol.api.telemetry import Chart, Point
from edgeward_tui import looks

_FIGURES = {
    "per_second": ("fps", "", looks.BUSY),
    "p99_ms": ("p99", " ms", looks.VIOLET),
    "temperature_c": ("heat", " °C", Style(color=looks.ACCENT.color)),
    "power_w": ("power", " W", looks.WARNING),
}


def resample(points: Sequence[Point], field: str, step_s: float, width: int) -> list[float | None]:
    """A value for each column: the highest of those that share it, so no peak is lost; None in a gap."""
    starts = [point.time.timestamp() for point in points]
    each = (starts[-1] + step_s - starts[0]) / width
    columns = []
    for column in range(width):
        start = starts[0] + column * each
        # Samples drift against the steps, so one missing period is no outage.
        first = bisect_right(starts, start) - 1
        first += start - starts[first] >= 2 * step_s
        values = [getattr(point, field) for point in points[first : bisect_right(starts, start + each * 0.999)]]
        columns.append(max((value for value in values if value is not None), default=None))
    return columns


class FigureChart(Widget):
    ALLOW_SELECT = False

    def __init__(self, field: str) -> None:
        super().__init__(classes="panel")
        self._field = field
        self._called, self._unit, self._ink = _FIGURES[field]
        self._points: Sequence[Point] = ()
        self._step_s = 1
        self.border_title = looks.title(self._called)

    @classmethod
    def all(cls) -> list["FigureChart"]:
        return [cls(field) for field in _FIGURES]

    def show(self, chart: Chart) -> None:
        points: Sequence[Point] = chart.series[0].points if chart.series else ()
        # The period that is still running has heard from only some of the devices.
        if len(points) > 1 and points[-1].devices < points[-2].devices:
            points = points[:-1]
        self._points = points = [point for point in points if getattr(point, self._field) is not None]
        self._step_s = chart.step_s
        now = peak = ""
        if values := [getattr(point, self._field) for point in points]:
            seconds = (points[-1].time - points[0].time).total_seconds() + chart.step_s
            now = f" {looks.figure(values[-1])}{self._unit}{' sim' if chart.simulated else ''}"
            peak = f"max {looks.figure(max(values))} in {looks.span_of(seconds)}"
        self.border_title, self.border_subtitle = looks.title(self._called + now), looks.title(peak)
        self.refresh()

    def render(self) -> Text:
        width, height = self.size
        if not (self._points and width):
            return looks.text(("no samples", looks.FAINT))
        values = resample(self._points, self._field, self._step_s, width)
        top = 1.1 * max(value or 0 for value in values) or 1
        eighths = [0 if value is None else max(1, round(8 * height * value / top)) for value in values]
        return looks.lines(
            ("".join(looks.BLOCKS[min(8, max(0, level - 8 * row))] for level in eighths), self._ink)
            for row in reversed(range(height))
        )
