"""Remembers a model's answers to the parts of a scene, for as long as those parts look the same."""

import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from PIL import Image, ImageDraw

from edgeward_inference.pipeline.model_client import ScaledInput
from edgeward_inference.scenes.geometry import Box
from edgeward_inference.sources.model_input import Region
from edgeward_inference.tasks.boxes import box_iou
from edgeward_inference.tensors import Array
from edgeward_protocol.mqtt.sources import MaskArea
from edgeward_protocol.serving.calls import Inferred, Result

BLOCK = 4
"""In pixels of the model's input. Sensor noise averages out over a block, and no detector sees a smaller object."""
LEAST_CHANGE, MOST_CHANGE = 2, 8
"""Of 255. A block has changed if its mean green or grey differs by more than a level between these."""
COLOUR_NOISE = 2
"""Blue and red may differ by this many times as much, since video codes colour coarsely."""
CONTRAST_SHARE = 0.25
"""Of the picture's standard deviation, so that the level is lower at night and in fog."""
LONGEST_REUSE_S = 30.0
SAME_PLACE = 0.8
"""The intersection over union from which two boxes are taken for the same."""
MAX_ENTRIES = 128


@dataclass(frozen=True)
class KnownAnswer:
    """An answer, with a thumbnail of the input that it was given to."""

    region: Box | None
    blocks: Array
    level: int
    conditions: Hashable
    """All else that the answer depends on."""
    inferred: Inferred
    time_s: float
    is_confirmed: bool = False
    """The model gave it twice. An object at the very threshold comes and goes with the noise, and is not frozen."""

    def shows_same(self, blocks: Array, conditions: Hashable) -> bool:
        """Say whether another input differs by no more than noise, in every block."""
        if conditions != self.conditions or blocks.shape != self.blocks.shape:
            return False
        green, *others = np.abs(blocks - self.blocks).max(axis=(1, 2)).tolist()
        return bool(green <= self.level and max(others, default=0) <= COLOUR_NOISE * self.level)

    def is_fresh(self, time_s: float) -> bool:
        return 0 <= time_s - self.time_s < LONGEST_REUSE_S


class KnownAnswers:
    """The latest answer for each part of one source's frames: its region, its tiles, or the crops of objects."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[Box | None, KnownAnswer] = {}

    def near(self, region: Box | None) -> KnownAnswer | None:
        """Return the entry of about this region. The box of a parked object trembles from frame to frame."""
        with self._lock:
            if region is None or region in self._entries:
                return self._entries.get(region)
            others = [box for box in self._entries if box]
            overlaps = box_iou(np.array(region), np.array(others).reshape(-1, 4))
            return self._entries[others[overlaps.argmax()]] if others and overlaps.max() >= SAME_PLACE else None

    def add(self, region: Box | None, blocks: Array, conditions: Hashable, inferred: Inferred, time_s: float) -> None:
        """Remember an answer, in place of the one before it."""
        level = min(MOST_CHANGE, max(LEAST_CHANGE, int(CONTRAST_SHARE * blocks[0, ::2, ::2].std())))
        entry, before = KnownAnswer(region, blocks, level, conditions, inferred, time_s), self.near(region)
        if before and before.shows_same(blocks, conditions) and _agree(before.inferred.results, inferred.results):
            entry = replace(entry, is_confirmed=True)
        with self._lock:
            if before:
                self._entries.pop(before.region, None)
            self._entries[region] = entry
            while len(self._entries) > MAX_ENTRIES or not next(iter(self._entries.values())).is_fresh(time_s):
                del self._entries[next(iter(self._entries))]


def thumbnail(scaled: ScaledInput, masks: tuple[MaskArea, ...], size: tuple[int, int]) -> Array:
    """Return the mean of each block of each plane. A block in a mask is 0, so that a clock there changes nothing."""
    blocks = np.stack([np.asarray(Image.fromarray(plane).reduce(BLOCK), np.int16) for plane in scaled.planes])
    if ignored := tuple(mask.points for mask in masks if mask.blank or not mask.labels):
        blocks[:, _covered(ignored, scaled.part, size, blocks.shape[1:])] = 0
    return blocks


@lru_cache(256)
def _covered(
    polygons: tuple[Sequence[tuple[float, float]], ...], part: Region, size: tuple[int, int], shape: tuple[int, int]
) -> Array:
    (left, top, right, bottom), (rows, columns) = part, shape
    canvas = Image.new("1", (columns, rows))
    for polygon in polygons:
        points = [
            ((x * size[0] - left) * columns / (right - left), (y * size[1] - top) * rows / (bottom - top))
            for x, y in polygon
        ]
        ImageDraw.Draw(canvas).polygon(points, fill=1)
    return np.asarray(canvas)


def _agree(before: Sequence[Result], after: Sequence[Result]) -> bool:
    if sorted((one.label, one.text or "") for one in before) != sorted((one.label, one.text or "") for one in after):
        return False
    earlier, later = (np.array([one.box for one in each if one.box]).reshape(-1, 4) for each in (before, after))
    if len(earlier) != len(later):
        return False
    return not len(later) or bool(box_iou(later[:, None], earlier).max(axis=1).min() >= SAME_PLACE)
