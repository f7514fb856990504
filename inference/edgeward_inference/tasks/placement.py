"""Moves and scales results, from the pixels of one picture to those of another."""

import math
from typing import TypeVar

from msgspec.structs import replace

from edgeward_protocol.serving.calls import OrientedBox, Result

R = TypeVar("R", bound=Result)


def transformed(result: R, offset: tuple[float, float] = (0, 0), zoom: tuple[float, float] = (1, 1)) -> R:
    """Return a result with each of its points scaled by `zoom`, and then moved by `offset`."""

    def point(x: float, y: float) -> tuple[float, float]:
        return round(x * zoom[0] + offset[0], 2), round(y * zoom[1] + offset[1], 2)

    if box := result.box:
        result = replace(result, box=(*point(*box[:2]), *point(*box[2:])))
    if turned := result.oriented_box:
        x, y = point(turned.x, turned.y)
        result = replace(result, oriented_box=replace(turned if zoom == (1, 1) else _zoomed(turned, zoom), x=x, y=y))
    if points := result.keypoints:
        result = replace(result, keypoints=tuple((*point(x, y), score) for x, y, score in points))
    return result


def _zoomed(box: OrientedBox, zoom: tuple[float, float]) -> OrientedBox:
    """Scale a turned box's sides. Under an unequal zoom it would be a parallelogram, so this is only near."""
    cos, sin = math.cos(box.angle), math.sin(box.angle)
    return replace(
        box,
        width=round(box.width * math.hypot(cos * zoom[0], sin * zoom[1]), 2),
        height=round(box.height * math.hypot(sin * zoom[0], cos * zoom[1]), 2),
        angle=math.atan2(sin * zoom[1], cos * zoom[0]),
    )
