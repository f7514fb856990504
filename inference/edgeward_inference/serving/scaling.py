"""A video frame as a model's input, in two passes: scale and convert colour, then normalise into a reused tensor."""

import threading

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter

from edgeward_bundles.task import Task
from edgeward_inference.dtypes import Array
from edgeward_inference.pipeline.ring import plane_pixels, yuv_planes
from edgeward_inference.tasks.preparing import Framing, as_input, frame, normalisation
from edgeward_protocol.serving.tensors import TensorSpec
from edgeward_protocol.serving.worker import RingFrame

Region = tuple[int, int, int, int]

_FILTERS = {
    "nearest": Interpolation.POINT,
    "linear": Interpolation.AREA,
    "bilinear": Interpolation.BILINEAR,
    "bicubic": Interpolation.BICUBIC,
    "lanczos": Interpolation.LANCZOS,
}
_SPARSE = 3
_PLANES = {"rgb": (2, 0, 1), "bgr": (1, 0, 2), "grey": (0,)}
"""Of FFmpeg's planar format, whose order is green, blue, red."""


class _Lane(threading.local):
    """A worker has one task, so each thread needs one scaler and one tensor."""

    def __init__(self) -> None:
        self.scaler = VideoReformatter()
        self.planes: Array = np.empty(0, np.float32)
        self.gains: list[float] = []
        self.offsets: list[float] = []
        self._ready_for: object = None

    def make_ready(self, task: Task, framing: Framing, spec: TensorSpec) -> None:
        """The padding is drawn once, and stays while frames keep their shape."""
        if self._ready_for != (wanted := (task, framing.corner, framing.size, spec.dtype)):
            gains, offsets = normalisation(task)
            self.gains, self.offsets, self._ready_for = gains.tolist(), offsets.tolist(), wanted
            takes_pixels = spec.dtype == "uint8" and set(self.gains) == {1} and not any(self.offsets)
            self.planes = np.empty((len(gains), task.size[1], task.size[0]), np.uint8 if takes_pixels else np.float32)
            self.planes[:] = (task.pad * gains - offsets)[:, None, None]


_lane = _Lane()


def prepare_video(
    pixels: Array, source: RingFrame, region: Region, task: Task, spec: TensorSpec
) -> tuple[Array, Framing]:
    """The tensor is good until this thread's next call."""
    framing = frame((region[2] - region[0], region[3] - region[1]), task)
    (x, y), (width, height) = framing.corner, framing.size
    if task.resize == "crop":
        region, (x, y), (width, height) = _kept_part(region, framing, task), (0, 0), task.size
    scaled = _lane.scaler.reformat(
        _cut(pixels, source, region),
        width,
        height,
        "gray" if task.colour == "grey" else "gbrp",
        interpolation=_interpolation(task.filter, (region[2] - region[0]) / width, (region[3] - region[1]) / height),
        dst_color_range="JPEG",
        threads=1,
    )
    _lane.make_ready(task, framing, spec)
    for channel, number in enumerate(_PLANES[task.colour]):
        target = _lane.planes[channel, y : y + height, x : x + width]
        target[:] = plane_pixels(scaled.planes[number])
        if _lane.gains[channel] != 1:
            target *= _lane.gains[channel]
        if _lane.offsets[channel]:
            target -= _lane.offsets[channel]
    return as_input(_lane.planes, task, spec), framing


def _interpolation(name: str, *shrinkage: float) -> Interpolation:
    """OpenCV's `linear` reads two by two pixels however far it shrinks, so from some point one pixel is nearest to it.

    FFmpeg's fast bilinear filter would move the picture to the right by up to half a pixel of the model's input.
    """
    return Interpolation.POINT if name == "linear" and min(shrinkage) >= _SPARSE else _FILTERS[name]


def _kept_part(region: Region, framing: Framing, task: Task) -> Region:
    left, top, right, bottom = (round(edge / 2) * 2 for edge in framing.to_source(np.array([0, 0, *task.size])))
    left, top = min(left, framing.source[0] - 2), min(top, framing.source[1] - 2)
    return region[0] + left, region[1] + top, region[0] + max(right, left + 2), region[1] + max(bottom, top + 2)


def _cut(pixels: Array, source: RingFrame, region: Region) -> av.VideoFrame:
    left, top, right, bottom = region
    if region != (0, 0, *source.size):
        parts = zip(yuv_planes(pixels, source.size), (1, 2, 2), strict=True)
        pixels = np.concatenate([plane[top // n : bottom // n, left // n : right // n].ravel() for plane, n in parts])
    cut = av.VideoFrame.from_numpy_buffer(pixels.reshape(-1, right - left), "yuv420p")
    cut.colorspace, cut.color_range = source.colour_space, source.colour_range
    return cut
