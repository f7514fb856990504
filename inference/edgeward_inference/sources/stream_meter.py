"""Measures a camera's frame rate, and what its frames cost to decode."""

import math

WINDOW_S = 4.0
HYSTERESIS = 0.25
"""A figure stays until the real one differs by this share, since each change is a message to the controller."""
_SMOOTHING = 0.02


class StreamMeter:
    """The figures are None until they are known. The cost is that of decoding every frame, also while few are."""

    def __init__(self) -> None:
        self.fps: float | None = None
        self.decode_ms: float | None = None
        self._since_s: float | None = None
        self._packets = self._keys = 0
        self._costs: dict[bool, tuple[float, int]] = {}
        """For key frames and for the rest: the mean processor time, and of how many."""

    def note_packet(self, now_s: float, *, is_key: bool) -> None:
        """Count a packet. A window ends at a key frame, so that it holds their true share."""
        if is_key and (self._since_s is None or now_s >= self._since_s + WINDOW_S):
            if self._since_s is not None:
                self.fps = _coarse(self.fps, self._packets / (now_s - self._since_s))
                key_s, other_s = (self._costs.get(kind, (0.0, 0))[0] for kind in (True, False))
                total_s = self._keys * key_s + (self._packets - self._keys) * other_s
                self.decode_ms = _coarse(self.decode_ms, 1000 * total_s / self._packets)
            self._since_s, self._packets, self._keys = now_s, 0, 0
        self._packets, self._keys = self._packets + 1, self._keys + is_key

    def note_decoding(self, seconds: float, *, is_key: bool) -> None:
        mean, count = self._costs.get(is_key, (0.0, 0))
        self._costs[is_key] = mean + (seconds - mean) * max(_SMOOTHING, 1 / (count + 1)), count + 1

    def restart(self) -> None:
        """Say that the stream was interrupted."""
        self._since_s = None


def _coarse(reported: float | None, measured: float) -> float:
    is_same = reported is not None and math.isclose(reported, measured, rel_tol=HYSTERESIS)
    return reported if reported is not None and is_same else float(f"{measured:.2g}")
