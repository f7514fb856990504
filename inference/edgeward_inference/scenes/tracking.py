"""A multi-object tracker that associates boxes by motion and size, without appearance features."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import Struct, structs

from edgeward_inference.scenes import kalman
from edgeward_inference.scenes.geometry import Box, Point, has_moved, is_in_place
from edgeward_inference.tasks.boxes import box_iou
from edgeward_inference.tensors import Array

MAX_TRACKS = 512
LOST_AFTER_S = 1.5
LONGEST_STEP_S = 3.0
"""Motion is not followed across a longer time between two frames."""
CLASS_MEMORY_S = 5.0
"""The time constant with which a track's past classes fade."""

_TENTATIVE_LOST_AFTER_S = 0.5
_MAX_CLASSES = 4
_DUPLICATE_OVERLAP = 0.7
"""Of two boxes with different labels. Those of a van as a car and as a truck often overlap by no more than 0.8."""
_RELABELLED_OVERLAP = 0.5
"""A detector may call the same van a car in one frame and a truck in the next."""
_RESUMED_OVERLAP = 0.2
_CROWDED_OVERLAP = 0.05
_LOG_SIZE_NOISE = np.array([0.4, 0.2])
"""Standard deviations of the log of width and height. A walker's width changes with each stride."""
_GATE = 13.3
"""The 99th percentile of chi-squared with four degrees of freedom."""
_REACH = 3.0
"""How many of its own lengths an object may land from where it was expected."""
_MISSED_COST, _TENTATIVE_COST, _RELABELLED_COST, _SWERVE_COST = 2.0, 8.0, 4.0, 1000.0

_Axes = tuple[kalman.Axis, kalman.Axis]


@dataclass(frozen=True)
class Detection:
    """One object in one frame, with its score for each label that the model gave it, best first."""

    box: Box
    scores: dict[str, float]

    @property
    def label(self) -> str:
        return next(iter(self.scores))


class Side(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Where a track stands towards one counting line."""

    point: Point
    """Where it last stood clearly on the side that it is known to be on."""
    over_since: float | None = None
    """Since when it has been seen on the other side, while that is not yet confirmed."""
    step: int = 0
    """The direction of that crossing."""


class Visit(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A track's stay in one zone."""

    seen: float
    """When it was last in the zone."""
    dwell_s: float = 0.0
    label: str | None = None
    """Under which it entered. None while that is not yet confirmed."""
    out_since: float | None = None
    """Since when it has been seen outside, while that is not yet confirmed."""


class Track(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One object, followed across frames."""

    box: Box
    """As last detected."""
    place: Box
    """Where the object is taken to be. It differs from `box` while a part of the object is hidden."""
    anchor: Box
    """The box at the time `moved`, when the object last moved as a whole."""
    moved: float
    seen: float
    axes: tuple[kalman.Axis, kalman.Axis]
    votes: dict[str, float]
    """The fading sum of its scores for each label, best first."""
    sightings: int = 1
    missed_after_s: float | None = None
    """Of a track that was not in the last frame: the time from its last sighting to the frame after that."""
    number: int | None = None
    sides: dict[str, Side] = {}
    """By the line's name."""
    visits: dict[str, Visit] = {}
    """By the zone's name."""

    @property
    def label(self) -> str:
        """The class of the track as a whole."""
        return next(iter(self.votes))

    def expected(self, elapsed_s: float) -> Box:
        """Return where the object will be `elapsed_s` after it was last seen, if it keeps its speed."""
        (left, top, right, bottom), (x, y) = self.place, (axis.speed * elapsed_s for axis in self.axes)
        return left + x, top + y, right + x, bottom + y


def is_lost(track: Track, time: float) -> bool:
    """Say whether a track has ended. Time alone ends none, since frames may be far apart."""
    if track.missed_after_s is None:
        return False
    # At a low frame rate, one missed detection must not end a track.
    one_miss_s = min(2.5 * track.missed_after_s, LONGEST_STEP_S)
    return abs(time - track.seen) > (max(LOST_AFTER_S, one_miss_s) if track.sightings > 1 else _TENTATIVE_LOST_AFTER_S)


def find_duplicates(boxes: Sequence[Box], labels: Sequence[str]) -> list[int]:
    """For each box, return the first that shows the same object. NMS works within a class, and leaves such pairs."""
    firsts = list(range(len(boxes)))
    if len(set(labels)) > 1:
        alike = np.tril(box_iou(np.array(boxes)[:, None], np.array(boxes)) >= _DUPLICATE_OVERLAP, -1)
        for later, earlier in np.argwhere(alike).tolist():
            if firsts[later] == later and labels[later] != labels[earlier]:
                firsts[later] = firsts[earlier]
    return firsts


def update_tracks(tracks: Sequence[Track], found: Sequence[Detection], time: float) -> tuple[list[Track], list[Track]]:
    """Continue the tracks with one frame's detections.

    Returns:
        A track for each detection, in their order, and the tracks that the frame does not show.
    """
    predicted = [_predict(track, time) for track in tracks]
    pairs = _associate(tracks, predicted, found, time) if tracks and found else {}
    present = []
    for column, detection in enumerate(found):
        if column not in pairs:
            present.append(_start(detection, time))
            continue
        row, is_predicted = pairs[column]
        axes = predicted[row] if is_predicted else _restart(tracks[row], detection.box, time)
        present.append(_advance(tracks[row], axes, detection, time))
    taken = {row for row, _ in pairs.values()}
    absent = [
        structs.replace(track, missed_after_s=abs(time - track.seen)) if track.missed_after_s is None else track
        for row, track in enumerate(tracks)
        if row not in taken
    ]
    return present, absent


def is_distinct(track: Track, tracks: Sequence[Track], time: float) -> bool:
    """Say whether a track is sure to be an object of its own.

    A new box on top of another of its class is often a fragment or a double, so it has to be seen twice.
    """
    if track.sightings > 1:
        return True
    others = [each.expected(_step_s(each, time)) for each in tracks if each is not track and each.label == track.label]
    return not others or bool(box_iou(np.array(track.box), np.array(others)).max() <= _CROWDED_OVERLAP)


def _step_s(track: Track, time: float) -> float:
    """Return the time to predict over: none after a long pause, or if the clock went back."""
    return time - track.seen if 0 < time - track.seen <= LONGEST_STEP_S else 0.0


def _axes_of(box: Box) -> _Axes:
    return kalman.start(box[0], box[2]), kalman.start(box[1], box[3])


def _predict(track: Track, time: float) -> _Axes:
    if not (step_s := _step_s(track, time)):
        return _axes_of(track.box)
    return kalman.predict(track.axes[0], step_s), kalman.predict(track.axes[1], step_s)


def _restart(track: Track, box: Box, time: float) -> _Axes:
    """Return a prediction from the last step alone, for an object that did not move as the filter expected."""
    step_s, axes = _step_s(track, time), []
    for axis, low, high in zip(_axes_of(track.box), box[:2], box[2:], strict=True):
        speed = ((low + high) / 2 - axis.centre) / step_s if step_s > 1e-3 else 0.0
        axes.append(kalman.predict(structs.replace(axis, speed=speed), step_s))
    return axes[0], axes[1]


def _associate(
    tracks: Sequence[Track], predicted: Sequence[_Axes], found: Sequence[Detection], time: float
) -> dict[int, tuple[int, bool]]:
    """Return, by a detection's place, the place of its track and whether the filter predicted it.

    The likeliest pairs are taken first. What is left may continue a track of the frame before that stopped, turned or
    set off too suddenly for the filter. Arrays are indexed by track, detection and axis.
    """
    state = np.array([[(axis.centre, axis.length, axis.centre_variance) for axis in axes] for axes in predicted])
    expected, lengths, variances = (state[:, None, :, part] for part in range(3))
    boxes, last = np.array([each.box for each in found]), np.array([track.box for track in tracks])
    centres, sizes = _centres(boxes), np.maximum(boxes[:, 2:] - boxes[:, :2], 1e-6)
    steps_s = np.array([[_step_s(track, time)] for track in tracks])
    is_missed = np.array([[track.missed_after_s is not None] for track in tracks])
    is_tentative = np.array([[track.sightings == 1] for track in tracks])
    is_alike = np.array([[track.label] for track in tracks]) == np.array([each.label for each in found])

    noise = (kalman.MEASUREMENT_NOISE * lengths) ** 2
    spread = variances + noise + ((sizes - lengths) / 2) ** 2
    resized = ((np.log(sizes / lengths) / _LOG_SIZE_NOISE) ** 2).sum(axis=2)
    mahalanobis = ((centres - expected) ** 2 / spread).sum(axis=2) + resized
    is_predicted = (mahalanobis < _GATE) & (np.linalg.norm((centres - expected) / lengths, axis=2) < _REACH)
    cost = mahalanobis + np.log(spread / noise).sum(axis=2) / 2
    cost += _MISSED_COST * is_missed + _TENTATIVE_COST * is_tentative + _RELABELLED_COST * ~is_alike

    shared = box_iou(last[:, None], boxes)
    distances = np.linalg.norm((centres - _centres(last)[:, None]) / lengths, axis=2)
    reach = np.where(is_tentative, _REACH, np.minimum(_REACH, 0.5 + kalman.INITIAL_SPEED * steps_s))
    is_near = np.where(steps_s > 0, distances < reach, shared >= _RESUMED_OVERLAP)
    has_swerved = ~is_missed & ((is_near & (resized < _GATE / 2)) | (shared >= _RELABELLED_OVERLAP))

    allowed = is_predicted | has_swerved
    if not is_alike.all():
        ahead = np.concatenate([expected - lengths / 2, expected + lengths / 2], axis=2)
        allowed &= is_alike | (np.maximum(shared, box_iou(ahead, boxes)) >= _RELABELLED_OVERLAP)
    cost = np.where(is_predicted, cost, _SWERVE_COST + distances)
    pairs: dict[int, tuple[int, bool]] = {}
    taken: set[int] = set()
    for row, column in np.argwhere(allowed)[np.argsort(cost[allowed], kind="stable")].tolist():
        if row not in taken and column not in pairs:
            taken.add(row)
            pairs[column] = row, bool(is_predicted[row, column])
    return pairs


def _start(detection: Detection, time: float) -> Track:
    box = detection.box
    return Track(box=box, place=box, anchor=box, moved=time, seen=time, axes=_axes_of(box), votes=detection.scores)


def _advance(track: Track, axes: _Axes, detection: Detection, time: float) -> Track:
    box, fading = detection.box, math.exp(-abs(time - track.seen) / CLASS_MEMORY_S)
    votes = {label: vote * fading for label, vote in track.votes.items()}
    for label, score in detection.scores.items():
        votes[label] = votes.get(label, 0.0) + score
    anchor, moved = (box, time) if has_moved(track.anchor, box) else (track.anchor, track.moved)
    if track.sightings == 2 and moved != time and not is_in_place(anchor, box) and is_in_place(track.box, box):
        # Two sightings agree against the first, so it was the first that was partly hidden.
        anchor, track = box, structs.replace(track, sides={})
    return structs.replace(
        track,
        box=box,
        place=box if is_in_place(anchor, box) else track.place,
        anchor=anchor,
        moved=moved,
        seen=time,
        axes=(kalman.update(axes[0], box[0], box[2]), kalman.update(axes[1], box[1], box[3])),
        votes=dict(sorted(votes.items(), key=lambda vote: -vote[1])[:_MAX_CLASSES]),
        sightings=track.sightings + 1,
        missed_after_s=None,
    )


def _centres(boxes: Array) -> Array:
    centres: Array = (boxes[:, :2] + boxes[:, 2:]) / 2
    return centres
