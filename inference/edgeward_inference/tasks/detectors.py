"""The output layouts of detectors. Each gives boxes in the model's pixels, with a score and a class for each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from edgeward_inference.dtypes import Array
from edgeward_inference.tasks.boxes import from_centres

Size = tuple[int, int]
Shape = tuple[int, ...]
Candidates = tuple[Array, Array, Array]

_STRIDES = ((8, 16, 32), (8, 16, 32, 64))


@dataclass(frozen=True)
class Detector:
    """Shapes and outputs are those of one picture, without the batch."""

    layout: str
    rank: int
    is_usual: Callable[[Shape, Size], bool]
    """Whether the shape gives the family away."""
    classes: Callable[[Shape], int | None]
    decode: Callable[[Array, Size], Candidates]


def sigmoid(values: Array) -> Array:
    squashed: Array = 0.5 + 0.5 * np.tanh(values / 2)
    return squashed


@cache
def _grids(size: Size) -> dict[int, Array]:
    """For each usual set of strides, by its number of cells: rows of x, y and stride, with x running fastest."""

    def level(stride: int) -> Array:
        y, x = np.indices((-(-size[1] // stride), -(-size[0] // stride))).reshape(2, -1)
        return np.stack([x, y, np.full_like(x, stride)], axis=1).astype(np.float32)

    grids = (np.concatenate([level(stride) for stride in strides]) for strides in _STRIDES)
    return {len(grid): grid for grid in grids}


def _best(scores: Array) -> tuple[Array, Array]:
    classes = scores.argmax(axis=1)
    return scores[np.arange(len(scores)), classes], classes


def _yolox(rows: Array, size: Size) -> Candidates:
    cells = _grids(size).get(len(rows))
    if cells is None:
        raise ValueError(f"it has {len(rows)} rows, and the grids of this input have {min(_grids(size))} cells")
    scores, classes = _best(rows[:, 5:])
    boxes = from_centres((rows[:, :2] + cells[:, :2]) * cells[:, 2:], np.exp(rows[:, 2:4]) * cells[:, 2:])
    return boxes, rows[:, 4] * scores, classes


def _yolov5(rows: Array, size: Size) -> Candidates:
    scores, classes = _best(rows[:, 5:])
    return from_centres(rows[:, :2], rows[:, 2:4]), rows[:, 4] * scores, classes


def _yolov8(columns: Array, size: Size) -> Candidates:
    rows = columns.T
    return from_centres(rows[:, :2], rows[:, 2:4]), *_best(rows[:, 4:])


def _fastestdet(planes: Array, size: Size) -> Candidates:
    rows = planes.reshape(len(planes), -1).T
    cells = np.indices(planes.shape[1:]).reshape(2, -1).T[:, ::-1]
    scores, classes = _best(rows[:, 5:])
    centres = (cells + np.tanh(rows[:, 1:3])) / planes.shape[:0:-1]
    return from_centres(centres * size, sigmoid(rows[:, 3:5]) * size), rows[:, 0] ** 0.6 * scores**0.4, classes


def _boxes(rows: Array, size: Size) -> Candidates:
    return rows[:, :4], rows[:, 4], rows[:, 5].astype(np.int64)


DETECTORS = {
    "yolox": Detector(
        "[1, cells, 5 + classes]", 2, lambda shape, size: shape[0] in _grids(size), lambda shape: shape[1] - 5, _yolox
    ),
    "yolov5": Detector(
        "[1, 3 * cells, 5 + classes]",
        2,
        lambda shape, size: shape[0] % 3 == 0 and shape[0] // 3 in _grids(size),
        lambda shape: shape[1] - 5,
        _yolov5,
    ),
    "yolov8": Detector(
        "[1, 4 + classes, cells]", 2, lambda shape, size: shape[1] in _grids(size), lambda shape: shape[0] - 4, _yolov8
    ),
    "fastestdet": Detector(
        "[1, 5 + classes, height / 16, width / 16]",
        3,
        lambda shape, size: shape[1:] == (size[1] // 16, size[0] // 16),
        lambda shape: shape[0] - 5,
        _fastestdet,
    ),
    "boxes": Detector(
        "[1, boxes, 6]", 2, lambda shape, size: shape == (300, 6), lambda shape: None if shape[1] == 6 else 0, _boxes
    ),
}
