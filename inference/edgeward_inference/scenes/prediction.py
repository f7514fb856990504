"""Predicts a frame's results from the tracks, for the frames between two detections."""

import math
from dataclasses import replace

from edgeward_inference.scenes.geometry import bottom_centre, distance_to_outline
from edgeward_inference.scenes.scene import SETTLED_AFTER_S, Observation, SceneState, outlines_of
from edgeward_inference.scenes.tracking import Track
from edgeward_inference.tasks.placement import transformed
from edgeward_protocol.mqtt.sources import SourceSettings

LONGEST_PREDICTION_S = 1.0
SIGHTINGS_FOR_SPEED = 3
STEPS_AHEAD = 2
"""The model sees a frame if an object could reach a line or an outline in this many times the time since the last."""


class Predictor:
    """Spares the model up to `detect_every` - 1 frames in a row, while no count is about to be decided.

    A predicted frame does not move the tracker on, so it causes no event: counts rest on detections alone.
    """

    def __init__(self) -> None:
        self._last: tuple[Observation, float, object] | None = None
        self._predicted = 0

    def note(self, seen: Observation, settings: SourceSettings, size: tuple[int, int], time: float) -> None:
        """Take what the scene made of a detection."""
        self._last, self._predicted = (seen, time, (settings, size)), 0

    def predict(
        self, state: SceneState, settings: SourceSettings, size: tuple[int, int], time: float
    ) -> Observation | None:
        """Return the last detection with its tracked boxes moved on, or None if the model should see this frame."""
        if self._last is None or self._predicted + 1 >= (settings.detect_every or 1):
            return None
        seen, seen_at, conditions = self._last
        if conditions != (settings, size) or not 0 < time - seen_at < LONGEST_PREDICTION_S:
            return None
        wanted = [track for track in state.tracks if not settings.labels or track.label in settings.labels]
        if any(_needs_detection(track, settings, time) for track in wanted):
            return None
        self._predicted += 1
        steps = {
            track.number: (
                track.axes[0].speed * size[0] * (time - seen_at),
                track.axes[1].speed * size[1] * (time - seen_at),
            )
            for track in state.tracks
            if track.number is not None and not _is_parked(track)
        }
        results = tuple(
            transformed(one, steps.get(seen.numbers.get(one.box, 0), (0, 0))) if one.box else one
            for one in seen.results
        )
        return replace(seen, results=results, events=(), numbers={})


def _is_parked(track: Track) -> bool:
    return abs(track.seen - track.moved) >= SETTLED_AFTER_S


def _needs_detection(track: Track, settings: SourceSettings, time: float) -> bool:
    if track.sightings < SIGHTINGS_FOR_SPEED and track.missed_after_s is None:
        return True
    is_crossing = any(side.over_since is not None for side in track.sides.values())
    if is_crossing or any(visit.label is None or visit.out_since is not None for visit in track.visits.values()):
        return track.missed_after_s is None
    if _is_parked(track):
        return False
    left, top, right, bottom = track.place
    speed = math.hypot(*(axis.speed for axis in track.axes))
    reach = STEPS_AHEAD * speed * abs(time - track.seen) + min(right - left, bottom - top) / 4
    return any(distance_to_outline(outline, bottom_centre(track.place)) <= reach for outline in outlines_of(settings))
