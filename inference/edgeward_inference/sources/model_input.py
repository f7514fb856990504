"""Crops a video frame, and scales it to the size and colours of a model's input."""

import math
import threading
from collections import defaultdict

import av
import numpy as np
from av.video.reformatter import ColorRange, Interpolation, VideoReformatter

from edgeward_bundles.task import Task
from edgeward_inference.sources.scaling import plane_pixels, scale, yuv_frame
from edgeward_inference.tasks.preprocessing import Framing, compute_framing
from edgeward_inference.tensors import Array

Region = tuple[int, int, int, int]
"""Left, top, right and bottom, in whole pixels."""

_FILTERS = {
    "nearest": Interpolation.POINT,
    "linear": Interpolation.AREA,
    "bilinear": Interpolation.BILINEAR,
    "bicubic": Interpolation.BICUBIC,
    "lanczos": Interpolation.LANCZOS,
}
_SPARSE = 3
_SPARSE_FILTERS = _FILTERS | {"linear": Interpolation.POINT, "bilinear": Interpolation.AREA}
"""For a picture that shrinks `_SPARSE` times. `AREA` averages away as much noise there, from half as many pixels."""


class _Scalers(threading.local):
    """One thread's scalers. Setting one up for other sizes is slow, so whole frames keep theirs between crops."""

    def __init__(self) -> None:
        self.by_wholeness: defaultdict[bool, VideoReformatter] = defaultdict(VideoReformatter)


_scalers = _Scalers()


def whole_pixels(box: tuple[float, float, float, float] | None, size: tuple[int, int], step: int = 2) -> Region:
    """Return the least non-empty region around the box that is in the frame, with edges on multiples of `step`."""
    if box is None:
        return 0, 0, *size
    left, top = (min(max(0, int(box[axis]) // step * step), size[axis] - step) for axis in (0, 1))
    right, bottom = (min(math.ceil(box[axis + 2] / step) * step, size[axis]) for axis in (0, 1))
    return left, top, max(right, left + step), max(bottom, top + step)


def plan_scaling(region: Region, task: Task) -> tuple[Region, tuple[int, int], bool, str]:
    """Return the arguments of `scaled_planes` for a task. Models that give the same can share the result."""
    framing = compute_framing((region[2] - region[0], region[3] - region[1]), task)
    part, size = (_kept_part(region, framing, task), task.size) if task.resize == "crop" else (region, framing.size)
    return part, size, task.colour == "grey", task.filter


def scaled_planes(frame: av.VideoFrame, part: Region, size: tuple[int, int], is_grey: bool, how: str) -> Array:
    """Return a part of a frame in another size, as planes of bytes: grey, or else green, blue and red."""
    cut = crop(frame, part)
    interpolation = _interpolation(how, cut.width / size[0], cut.height / size[1])
    scaled = scale(_scalers.by_wholeness[cut is frame], cut, size, "gray" if is_grey else "gbrp", interpolation)
    return np.stack([plane_pixels(plane) for plane in scaled.planes])


def crop(frame: av.VideoFrame, region: Region) -> av.VideoFrame:
    """Return a region of a planar 4:2:0 frame. Its edges must be even."""
    left, top, right, bottom = region
    if region == (0, 0, frame.width, frame.height):
        return frame
    parts = zip(map(plane_pixels, frame.planes), (1, 2, 2), strict=True)
    pixels = np.concatenate([plane[top // n : bottom // n, left // n : right // n].ravel() for plane, n in parts])
    cut = yuv_frame(pixels, right - left)
    cut.colorspace = frame.colorspace
    cut.color_range = ColorRange.JPEG if frame.format.name == "yuvj420p" else frame.color_range
    return cut


def _interpolation(name: str, *shrinkage: float) -> Interpolation:
    """Choose FFmpeg's filter. OpenCV's `linear` reads only 2x2 pixels, so at a large shrink `POINT` is nearest.

    FFmpeg's fast bilinear filter would move the picture to the right by up to half a pixel of the model's input.
    """
    return (_SPARSE_FILTERS if min(shrinkage) >= _SPARSE else _FILTERS)[name]


def _kept_part(region: Region, framing: Framing, task: Task) -> Region:
    left, top, right, bottom = (round(edge / 2) * 2 for edge in framing.to_source(np.array([0, 0, *task.size])))
    left, top = min(left, framing.source[0] - 2), min(top, framing.source[1] - 2)
    return region[0] + left, region[1] + top, region[0] + max(right, left + 2), region[1] + max(bottom, top + 2)
