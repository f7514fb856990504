"""The schedule that keeps a source to its `max_fps`."""

import math


class RateCap:
    """Spaces frames evenly. The cap is given with each call, since it may change at any time."""

    def __init__(self) -> None:
        self._due_s = -math.inf

    def wait_s(self, cap: float | None, time_s: float) -> float:
        """Return how long it is until the next frame is due, or 0."""
        return max(0, self._due_s + 1 / cap - time_s) if cap else 0

    def admits(self, cap: float | None, time_s: float, pause_s: float) -> bool:
        """Take a camera's frame if it is due. The last before a pause is, if it is nearer its time than the next."""
        if is_due := self.wait_s(cap, time_s) <= pause_s / 2:
            self.take(cap, time_s)
        return is_due

    def take(self, cap: float | None, time_s: float) -> None:
        """Note that a frame was taken."""
        # Keeping to a schedule makes up for the wait for a camera's next frame.
        self._due_s = max(self._due_s + 1 / cap, time_s - 0.5 / cap) if cap else -math.inf
