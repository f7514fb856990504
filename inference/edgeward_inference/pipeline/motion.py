"""The motion gate."""

import numpy as np
from PIL import Image

from edgeward_inference.dtypes import Array
from edgeward_inference.pipeline.ring import plane_pixels
from edgeward_inference.sources.frames import Frame

COLUMNS = 160
CHANGE = 16
"""Of 255, in brightness. A sensor's noise stays below it."""


class MotionGate:
    """Compares with the last frame that passed, so that a slow change adds up."""

    def __init__(self) -> None:
        self._passed: Array | None = None

    def passes(self, frame: Frame, share: float) -> bool:
        pixels = frame.pixels
        light = np.asarray(pixels.convert("L")) if isinstance(pixels, Image.Image) else plane_pixels(pixels.planes[0])
        step = max(1, pixels.width // COLUMNS)
        now, before = light[::step, ::step].astype(np.int16), self._passed
        if before is not None and before.shape == now.shape and np.mean(np.abs(now - before) > CHANGE) < share:
            return False
        self._passed = now
        return True
