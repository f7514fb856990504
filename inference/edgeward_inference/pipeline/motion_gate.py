"""The motion gate, which skips inference on frames in which little has changed."""

import math

import numpy as np
from PIL import Image

from edgeward_inference.scenes.scene import Activity
from edgeward_inference.sources.frames import Frame
from edgeward_inference.sources.scaling import plane_pixels
from edgeward_inference.tensors import Array
from edgeward_protocol.camera_views import region_of
from edgeward_protocol.mqtt.sources import Rectangle, SourceSettings

COLUMNS = 160
LEAST_CHANGE, MOST_CHANGE = 8, 16
"""Of 255, in brightness. A point has changed if it differs by more than a level between these."""
CONTRAST_SHARE = 0.5
"""Of the picture's standard deviation, so that the level is lower at night and in fog, as far as noise allows."""
NOISE_FACTOR = 4
"""For normal noise, 99% of the differences are below this many times their median."""
LONGEST_SKIP_S = 2.0
PAUSE_SHARE = 0.95
"""Of the time to the next key frame. With all of it, jitter would decide whether two pauses of 1 s are too long."""
RAPID_S = 0.25
"""A change is rapid if it follows another this soon, or in the very next frame. Swaying on the spot is slow."""
STILL_AFTER_S = 1.0
NO_TRACKS = Activity()


class MotionGate:
    """Compares each frame with the last one that passed, so that a slow change adds up.

    No level catches everything: an object may be small, or as bright as its background. So the gate never stays shut
    for longer than `LONGEST_SKIP_S`, or than the pause between two key frames if only those are decoded.

    Only a change in the region of interest passes a frame. But the scene is still only if nothing moves anywhere, since
    the sizes of its packets are those of the whole picture.
    """

    def __init__(self) -> None:
        self._passed: Array | None = None
        self._passed_s, self._changed_s, self._rapid_s = 0.0, -math.inf, -math.inf
        self._has_just_changed = self._is_still = False
        self.changes = 0
        """How many rapid changes there have been."""

    def still_share(self, settings: SourceSettings, activity: Activity = NO_TRACKS) -> float:
        """Return the least share of the whole picture whose change matters, or 0 if something has moved of late."""
        return _share_of_picture(settings) if self._is_still and not activity.is_moving else 0

    def passes(self, frame: Frame, settings: SourceSettings, time_s: float, activity: Activity = NO_TRACKS) -> bool:
        """Say whether the model should see a frame. `time_s` is the source's own time."""
        if not settings.motion:
            return True
        changed = self._changed_points(frame, activity)
        if has_changed := bool(changed.mean() >= _share_of_picture(settings)):
            if self._has_just_changed or time_s < self._changed_s + RAPID_S:
                self.changes, self._rapid_s = self.changes + 1, time_s
            self._changed_s = time_s
        self._has_just_changed, self._is_still = has_changed, time_s >= self._rapid_s + STILL_AFTER_S
        is_recent = 0 <= time_s - self._passed_s < LONGEST_SKIP_S - PAUSE_SHARE * frame.pause_s
        matters = has_changed and _within(changed, region_of(settings)).mean() >= settings.motion
        # What the model finds moving is followed, however small a share of the frame it is.
        if is_recent and not (matters or activity.is_moving):
            return False
        self._passed, self._passed_s = _brightness(frame), time_s
        return True

    def has_changed(self, frame: Frame, settings: SourceSettings, activity: Activity = NO_TRACKS) -> bool:
        """Say whether a frame differs anywhere from the last that passed, and leave the gate as it is."""
        return bool(self._changed_points(frame, activity).mean() >= _share_of_picture(settings))

    def _changed_points(self, frame: Frame, activity: Activity) -> Array:
        before, now = self._passed, _brightness(frame)
        if before is None or before.shape != now.shape:
            return np.ones(now.shape, bool)
        differences = np.abs(now - before)
        median = int(np.searchsorted(np.bincount(differences.ravel()).cumsum(), now.size / 2))
        level = max(NOISE_FACTOR * median, int(CONTRAST_SHARE * before[::4, ::4].std()), LEAST_CHANGE)
        changed: Array = differences > min(level, MOST_CHANGE)
        for box in activity.parked:
            _within(changed, box)[:] = False
        return changed


def _share_of_picture(settings: SourceSettings) -> float:
    left, top, right, bottom = region_of(settings)
    return (settings.motion or 0) * (right - left) * (bottom - top)


def _within(points: Array, region: Rectangle) -> Array:
    """Return a view of the points in a rectangle, which holds at least one."""
    (rows, columns), (left, top, right, bottom) = points.shape, (max(0, edge) for edge in region)
    first_row, first_column = min(int(top * rows), rows - 1), min(int(left * columns), columns - 1)
    last_row, last_column = (
        max(math.ceil(bottom * rows), first_row + 1),
        max(math.ceil(right * columns), first_column + 1),
    )
    return points[first_row:last_row, first_column:last_column]


def _brightness(frame: Frame) -> Array:
    def sample() -> Array:
        pixels = frame.pixels
        light = np.asarray(pixels.convert("L")) if isinstance(pixels, Image.Image) else plane_pixels(pixels.planes[0])
        step = max(1, pixels.width // COLUMNS)
        return light[::step, ::step].astype(np.int16)

    return frame.cache.get("brightness", sample)
