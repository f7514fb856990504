"""Merges what a model found in a frame's region and in its overlapping tiles."""

from collections.abc import Sequence

import numpy as np

from edgeward_inference.scenes.geometry import Box
from edgeward_inference.tasks.boxes import box_iou
from edgeward_protocol.serving.calls import Result

SAME_OBJECT = 0.5
"""Two views show one object if its boxes have this intersection over union, or if one holds this share of a cut one."""
EDGE = 0.01
"""Of a tile's size. A box that comes this near to an edge within the region may be only a part of its object."""


def merge_tiles(views: Sequence[tuple[Box, Sequence[Result]]]) -> tuple[Result, ...]:
    """Return each object once, best first.

    Args:
        views: The box of each view with its results, in the frame's pixels. The whole region comes first, and only its
            results may lack a box.
    """
    region, whole = views[0]
    found = [
        (number, one, _is_cut(one.box, view, region))
        for number, (view, results) in enumerate(views)
        for one in results
        if one.box
    ]
    found.sort(key=lambda each: (each[2], -each[1].score))
    boxes = np.array([one.box for _, one, _ in found]).reshape(-1, 4)
    numbers, classes = np.array([each[0] for each in found]), np.array([each[1].index for each in found])
    is_cut, is_dropped = np.array([each[2] for each in found], bool), np.zeros(len(found), bool)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    kept = [one for one in whole if not one.box]
    for row, (number, one, _) in enumerate(found):
        if not is_dropped[row]:
            kept.append(one)
            iou = box_iou(boxes[row], boxes)
            shared = iou * (areas[row] + areas) / (1 + iou)
            is_same = (iou >= SAME_OBJECT) | (is_cut & (shared >= SAME_OBJECT * areas))
            is_dropped |= is_same & (numbers != number) & (classes == one.index)
    return tuple(sorted(kept, key=lambda one: -one.score))


def _is_cut(box: Box, view: Box, region: Box) -> bool:
    near = EDGE * (view[2] - view[0]), EDGE * (view[3] - view[1])
    return any(
        abs(view[edge] - region[edge]) > 1 and abs(box[edge] - view[edge]) <= max(2, near[edge % 2])
        for edge in range(4)
    )
