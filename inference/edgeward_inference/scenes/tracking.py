"""Follows boxes from frame to frame by their steady motion. It knows nothing of how objects look."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct, structs

from edgeward_inference.dtypes import Array
from edgeward_inference.scenes.geometry import Box, Point
from edgeward_inference.tasks.boxes import overlaps

MAX_TRACKS = 512
LOST_AFTER_S = 1.5
_LEAST_OVERLAP = 0.2
_RELABELLED_OVERLAP = 0.6
"""A detector may call the same van a car in one frame and a truck in the next."""
_TWIN_OVERLAP = 0.85
_REACH = 1.5
"""How many of its own sizes an object may land from where it was expected."""
_SMOOTHING = 0.5


class Track(Struct, frozen=True, kw_only=True):
    number: int
    label: str
    box: Box
    seen: float
    speed: Point | None = None
    """Shares of the frame a second."""
    missed: bool = False
    clear_of: dict[str, Point] = {}
    """For each line, where the object last stood clearly on one side."""


def alive(tracks: Sequence[Track], time: float) -> list[Track]:
    """Time alone loses no track: a motion gate shows no frames for as long as a car is parked."""
    return [track for track in tracks if not track.missed or abs(time - track.seen) <= LOST_AFTER_S]


def twins(boxes: Sequence[Box], labels: Sequence[str]) -> list[int]:
    """For each box, the first that shows the same object. Suppression works within a class, and leaves such pairs."""
    firsts = list(range(len(boxes)))
    if len(set(labels)) > 1:
        alike = np.tril(overlaps(np.array(boxes)[:, None], np.array(boxes)) >= _TWIN_OVERLAP, -1)
        for later, earlier in np.argwhere(alike).tolist():
            if firsts[later] == later and labels[later] != labels[earlier]:
                firsts[later] = firsts[earlier]
    return firsts


def match(tracks: Sequence[Track], boxes: Sequence[Box], labels: Sequence[str], time: float) -> dict[int, Track]:
    """The track that each box continues, by the box's place. The likeliest pairs are taken first."""
    if not (tracks and boxes):
        return {}
    expected, found = np.array([_expected(track, time) for track in tracks]), np.array(boxes)
    shared = overlaps(expected[:, None], found)
    sizes, found_sizes = _sizes(expected)[:, None], _sizes(found)[None]
    distances = np.linalg.norm((_centres(expected)[:, None] - _centres(found)) / np.maximum(sizes, found_sizes), axis=2)
    is_recent = np.array([abs(time - track.seen) <= LOST_AFTER_S for track in tracks])[:, None]
    is_alike = np.array([track.label for track in tracks])[:, None] == np.array(labels)
    is_near = is_recent & (distances < _REACH) & (np.abs(np.log(sizes / found_sizes)).max(axis=2) < np.log(2))
    allowed = np.where(is_alike, (shared >= _LEAST_OVERLAP) | is_near, shared >= _RELABELLED_OVERLAP)
    pairs = np.argwhere(allowed)[np.argsort((distances - shared - is_alike / 2)[allowed], kind="stable")]
    matched: dict[int, Track] = {}
    taken: set[int] = set()
    for row, column in pairs.tolist():
        if row not in taken and column not in matched:
            taken.add(row)
            matched[column] = tracks[row]
    return matched


def advance(track: Track, box: Box, label: str, time: float) -> Track:
    elapsed, speed = time - track.seen, None
    if 1e-3 <= elapsed <= LOST_AFTER_S:
        x, y = ((box[axis] + box[axis + 2] - track.box[axis] - track.box[axis + 2]) / 2 / elapsed for axis in (0, 1))
        old_x, old_y = track.speed or (x, y)
        speed = (old_x + (x - old_x) * _SMOOTHING, old_y + (y - old_y) * _SMOOTHING)
    return structs.replace(track, label=label, box=box, seen=time, speed=speed, missed=False)


def _expected(track: Track, time: float) -> Box:
    elapsed = time - track.seen
    if track.speed is None or not 0 < elapsed <= LOST_AFTER_S:
        return track.box
    (left, top, right, bottom), (x, y) = track.box, (each * elapsed for each in track.speed)
    return left + x, top + y, right + x, bottom + y


def _sizes(boxes: Array) -> Array:
    sizes: Array = np.maximum(boxes[:, 2:] - boxes[:, :2], 1e-6)
    return sizes


def _centres(boxes: Array) -> Array:
    centres: Array = (boxes[:, :2] + boxes[:, 2:]) / 2
    return centres
