"""Boxes as rows of left, top, right, bottom."""

import numpy as np

from edgeward_inference.dtypes import Array


def from_centres(centres: Array, sizes: Array) -> Array:
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=1)


def overlaps(box: Array, others: Array) -> Array:
    """Intersection over union. Boxes of [count, 1, 4] give a row each."""
    shared = (np.minimum(box[..., 2:], others[:, 2:]) - np.maximum(box[..., :2], others[:, :2])).clip(0).prod(axis=-1)
    union = (box[..., 2:] - box[..., :2]).prod(axis=-1) + (others[:, 2:] - others[:, :2]).prod(axis=1) - shared
    ratios: Array = shared / np.maximum(union, 1e-9)
    return ratios


def suppress(boxes: Array, scores: Array, classes: Array, *, iou: float, limit: int) -> list[int]:
    """The rows that no better box of their class overlaps, best first."""
    kept: list[int] = []
    rows = np.argsort(-scores, kind="stable")
    if iou >= 1:
        return [int(row) for row in rows[:limit]]
    while len(rows) and len(kept) < limit:
        best, rows = rows[0], rows[1:]
        kept.append(int(best))
        rows = rows[(classes[rows] != classes[best]) | (overlaps(boxes[best], boxes[rows]) <= iou)]
    return kept
