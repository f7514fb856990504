"""Points, polygons and lines, in shares of the frame. The y axis points down."""

import math
from collections.abc import Sequence

from edgeward_protocol.polygons import contains as contains

Point = tuple[float, float]
Box = tuple[float, float, float, float]

_INSIDE = 1 - 1e-6
_JITTER_OF_LENGTH, _WIDEST_JITTER = 0.1, 0.02
_BORDER = 0.005


def jitter(length: float) -> float:
    """Return how far the edges of a box of this length may tremble while its object stands still."""
    return min(_JITTER_OF_LENGTH * length, _WIDEST_JITTER)


def is_in_place(before: Box, after: Box) -> bool:
    """Say whether no edge of a box has done more than tremble."""
    return not _shifted_edges(before, after)


def has_moved(before: Box, after: Box) -> bool:
    """Say whether an object moved as a whole.

    One edge that shifts alone shows that a part was hidden or came into view. The exception is an object that the frame
    cuts off, whose opposite edge cannot follow.
    """
    edges = _shifted_edges(before, after)
    return len(edges) > 1 or any(not _BORDER < after[(edge + 2) % 4] < 1 - _BORDER for edge in edges)


def _shifted_edges(before: Box, after: Box) -> list[int]:
    allowed = jitter(before[2] - before[0]), jitter(before[3] - before[1])
    return [edge for edge in range(4) if abs(after[edge] - before[edge]) > allowed[edge % 2]]


def bottom_centre(box: Box) -> Point:
    """Return a box's bottom centre. An object that the frame cuts off is still in a zone drawn to the edge."""
    return min((box[0] + box[2]) / 2, _INSIDE), min(box[3], _INSIDE)


def distance_to_outline(polygon: Sequence[Point], point: Point) -> float:
    distances = []
    for (x1, y1), (x2, y2) in zip(polygon, (*polygon[1:], polygon[0]), strict=True):
        across, down = x2 - x1, y2 - y1
        along = min(1.0, max(0.0, ((point[0] - x1) * across + (point[1] - y1) * down) / (across**2 + down**2 or 1.0)))
        distances.append(math.dist(point, (x1 + along * across, y1 + along * down)))
    return min(distances)


def touches_outline(box: Box, polygon: Sequence[Point]) -> bool:
    """Say whether any side of a polygon, which may be just a line's two ends, runs through a box."""
    left, top, right, bottom = box
    corners = (left, top), (right, top), (right, bottom), (left, bottom)
    for start, end in zip(polygon, (*polygon[1:], polygon[0]), strict=True):
        (x1, x2), (y1, y2) = (sorted(axis) for axis in zip(start, end, strict=True))
        sides = [signed_distance(start, end, corner) for corner in corners]
        if x1 <= right and left <= x2 and y1 <= bottom and top <= y2 and min(sides) <= 0 <= max(sides):
            return True
    return False


def signed_distance(start: Point, end: Point, point: Point) -> float:
    """Return the signed distance from the line: positive on the right, looking from `start` to `end`."""
    across, down = end[0] - start[0], end[1] - start[1]
    return (across * (point[1] - start[1]) - down * (point[0] - start[0])) / (math.hypot(across, down) or 1.0)


def crossing(start: Point, end: Point, before: Point, after: Point) -> int:
    """Return 1 for a step over the segment from its left to its right, -1 for the reverse, and otherwise 0."""
    side = signed_distance(start, end, after)
    if (
        signed_distance(start, end, before) * side >= 0
        or signed_distance(before, after, start) * signed_distance(before, after, end) > 0
    ):
        return 0
    return 1 if side > 0 else -1
