"""Draws a source's zones, lines, masks and tracks as characters over its picture."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from rich.style import Style
from textual.geometry import Offset, Size

from edgeward_protocol.mqtt.sources import Point, SourceSettings
from edgeward_tui.widgets.picture import Mark, text_marks


def _ink(colour: str) -> Style:
    return Style(color=colour, bgcolor="#000000", bold=True)


ZONE, LINE, MASK, REGION, TRAIL, DRAFT = map(_ink, ("#5fd7ff", "#ffd75f", "#8793a3", "#87d787", "#ffffff", "#ff8c42"))

_STROKES = "─╲│╱"  # noqa: RUF001
_ARROWS = "→↘↓↙←↖↑↗"


def to_cell(point: Point, cells: Size) -> Offset:
    """Return the cell of a point. The outer cells stand for the frame's very edges, where feet often are."""
    return Offset(round(point[0] * (cells.width - 1)), round(point[1] * (cells.height - 1)))


def to_point(cell: Offset, cells: Size) -> Point:
    return round(cell.x / max(1, cells.width - 1), 3), round(cell.y / max(1, cells.height - 1), 3)


def _octant(start: Offset, end: Offset) -> int:
    """Return a direction in eighths of a turn, clockwise from the right. A cell is twice as high as wide."""
    return round(math.atan2(2 * (end.y - start.y), end.x - start.x) / (math.pi / 4)) % 8


def path_marks(points: Sequence[Point], cells: Size, style: Style) -> Iterator[Mark]:
    for start, end in pairwise(to_cell(one, cells) for one in points):
        steps, stroke = max(abs(end.x - start.x), abs(end.y - start.y), 1), _STROKES[_octant(start, end) % 4]
        for step in range(steps + 1):
            x, y = (round(begin + (stop - begin) * step / steps) for begin, stop in zip(start, end, strict=True))
            yield x, y, stroke, style


def polygon_marks(points: Sequence[Point], cells: Size, style: Style) -> Iterator[Mark]:
    yield from path_marks([*points, *points[:1]], cells, style)
    yield from ((*to_cell(one, cells), "+", style) for one in points)


def line_marks(name: str, start: Point, end: Point, cells: Size, style: Style) -> Iterator[Mark]:
    """Draw a counting line, with an arrow in the direction that counts as forward."""
    first, last = to_cell(start, cells), to_cell(end, cells)
    yield from path_marks((start, end), cells, style)
    arrow = _ARROWS[(_octant(first, last) + 2) % 8]
    yield from text_marks(arrow + name, (first.x + last.x) // 2, (first.y + last.y) // 2, cells, style)


def settings_marks(settings: SourceSettings, cells: Size) -> Iterator[Mark]:
    if isinstance(settings.region, tuple):
        left, top, right, bottom = settings.region
        yield from polygon_marks(((left, top), (right, top), (right, bottom), (left, bottom)), cells, REGION)
        corner = to_cell((left, bottom), cells)
        yield from text_marks("region", corner.x + 1, corner.y, cells, REGION)
    for areas, style in ((settings.masks, MASK), (settings.zones, ZONE)):
        for area in areas:
            yield from polygon_marks(area.points, cells, style)
            corner = min((to_cell(one, cells) for one in area.points), key=lambda cell: (cell.y, cell.x))
            yield from text_marks(area.name, corner.x + 1, corner.y, cells, style)
    for line in settings.lines:
        yield from line_marks(line.name, line.start, line.end, cells, LINE)


def trail_marks(points: Iterable[Point], cells: Size) -> Iterator[Mark]:
    return ((*to_cell(one, cells), "•", TRAIL) for one in points)
