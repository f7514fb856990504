"""Tells when a camera's frames are dropped because the device cannot keep up, and says so in a steady sentence."""

import math

from edgeward_protocol.mqtt.sources import COUNTING_FPS, SourceSettings

WINDOW_S = 5.0
DROPPED_SHARE = 0.1
HYSTERESIS = 0.25
"""The reported rate stays until the real one differs by this share, since each change makes a new report."""


def frames_due(held: int, stream_fps: float | None, settings: SourceSettings) -> float:
    """Return how many frames a camera was due while so many of its packets were left undecoded."""
    return held * min(1, (settings.max_fps or COUNTING_FPS) / stream_fps) if stream_fps else 0


class OverloadMeter:
    """Judges the counts of one camera, window by window. It takes two in a row to change its mind.

    A camera with no `max_fps` is meant to drop what its model cannot take, as long as enough frames are left.
    """

    def __init__(self) -> None:
        self._start: tuple[float, float, int] | None = None
        self._was_short = False
        self._rate: float | None = None
        self._settings = SourceSettings()

    def update(self, now_s: float, served: float, dropped: int, settings: SourceSettings) -> None:
        """Take the totals so far of the frames that were dealt with, and of those that were dropped."""
        self._settings, start = settings, self._start or (now_s, served, dropped)
        self._start = start
        if now_s < start[0] + WINDOW_S:
            return
        self._start, served, dropped = (now_s, served, dropped), served - start[1], dropped - start[2]
        rate = served / (now_s - start[0])
        is_short = dropped > DROPPED_SHARE * (served + dropped) and rate < (settings.max_fps or COUNTING_FPS)
        if is_short == self._was_short and not (is_short and math.isclose(rate, self._rate or -1, rel_tol=HYSTERESIS)):
            self._rate = rate if is_short else None
        self._was_short = is_short

    @property
    def reason(self) -> str:
        """Why the camera gets fewer frames than it should, or else nothing."""
        if self._rate is None:
            return ""
        return (
            f"the device is overloaded, and this camera gets {self._rate:.2g} of "
            f"{self._settings.max_fps or COUNTING_FPS:g} frames a second: try `edgeward source tune`, or move a camera"
        )

    @property
    def harms_counts(self) -> bool:
        is_counting = bool(self._settings.lines or self._settings.zones)
        return is_counting and self._rate is not None and self._rate < COUNTING_FPS
