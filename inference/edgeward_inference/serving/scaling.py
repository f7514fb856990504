"""A video frame as a model's input, in two passes: scale and convert colour, then normalise into a reused tensor."""

import threading

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter

from edgeward_bundles.task import Task
from edgeward_inference.dtypes import Array
from edgeward_inference.pipeline.ring import plane_pixels, yuv_planes
from edgeward_inference.tasks.preparing import Framing, as_input, frame
from edgeward_protocol.serving.tensors import TensorSpec
from edgeward_protocol.serving.worker import RingFrame

Region = tuple[int, int, int, int]

_FILTERS = {
    "nearest": Interpolation.POINT,
    "linear": Interpolation.FAST_BILINEAR,
    "bilinear": Interpolation.BILINEAR,
    "bicubic": Interpolation.BICUBIC,
    "lanczos": Interpolation.LANCZOS,
}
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

    def make_ready(self, task: Task, framing: Framing) -> None:
        """The padding is drawn once, and stays while frames keep their shape."""
        if self._ready_for != (wanted := (task, framing.corner, framing.size)):
            channels = len(_PLANES[task.colour])
            scale, mean, deviation = (np.resize(each, channels) for each in (task.scale, task.mean, task.deviation))
            self.gains, self.offsets = (scale / deviation).tolist(), (mean / deviation).tolist()
            self.planes, self._ready_for = np.empty((channels, task.size[1], task.size[0]), np.float32), wanted
            self.planes[:] = ((task.pad * scale - mean) / deviation)[:, None, None]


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
        interpolation=_FILTERS[task.filter],
        dst_color_range="JPEG",
        threads=1,
    )
    _lane.make_ready(task, framing)
    for channel, number in enumerate(_PLANES[task.colour]):
        target = _lane.planes[channel, y : y + height, x : x + width]
        target[:] = plane_pixels(scaled.planes[number])
        if _lane.gains[channel] != 1:
            target *= _lane.gains[channel]
        if _lane.offsets[channel]:
            target -= _lane.offsets[channel]
    return as_input(_lane.planes, task, spec), framing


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
