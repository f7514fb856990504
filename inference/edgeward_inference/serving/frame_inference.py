"""Runs a model on a camera's frame or on a crop of it, with a fast path for preprocessing video."""

import threading
from collections import defaultdict
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image

from edgeward_bundles.task import Task
from edgeward_inference.pipeline.ring_buffer import map_frame
from edgeward_inference.sources.model_input import Region, crop, plan_scaling, scaled_planes, whole_pixels
from edgeward_inference.sources.scaling import scale, yuv_frame
from edgeward_inference.tasks.pictures import decode_picture
from edgeward_inference.tasks.placement import transformed
from edgeward_inference.tasks.preprocessing import Framing, as_input, compute_framing, normalisation
from edgeward_inference.tensor_io import read_tensors
from edgeward_inference.tensors import Array
from edgeward_inference.workload import Answer, Context, Picture, VideoPicture, Workload
from edgeward_protocol.errors import BadInput
from edgeward_protocol.serving.tensors import TensorSpec
from edgeward_protocol.serving.worker import Look, RingFrame

_PLANES = {"rgb": (2, 0, 1), "bgr": (1, 0, 2), "grey": (0,)}
"""Of FFmpeg's planar format, whose order is green, blue, red."""


class _InputBuffers:
    """The tensor of one input."""

    def __init__(self) -> None:
        self.planes: Array = np.empty(0, np.float32)
        self.gains: list[float] = []
        self.offsets: list[float] = []
        self._ready_for: object = None

    def prepare_for(self, task: Task, framing: Framing, spec: TensorSpec) -> None:
        """Allocate the tensor and draw its padding, which stays while frames keep their shape."""
        if self._ready_for != (wanted := (task, framing.corner, framing.size, spec.dtype)):
            gains, offsets = normalisation(task)
            self.gains, self.offsets, self._ready_for = gains.tolist(), offsets.tolist(), wanted
            takes_pixels = spec.dtype == "uint8" and set(self.gains) == {1} and not any(self.offsets)
            self.planes = np.empty((len(gains), task.size[1], task.size[0]), np.uint8 if takes_pixels else np.float32)
            self.planes[:] = (task.pad * gains - offsets)[:, None, None]


class _ThreadBuffers(threading.local):
    """One thread's buffers. A worker has one task, so one for each input is enough."""

    def __init__(self) -> None:
        self.by_input: defaultdict[str, _InputBuffers] = defaultdict(_InputBuffers)


_buffers = _ThreadBuffers()


def normalise(scaled: Array, source: tuple[int, int], task: Task, spec: TensorSpec) -> tuple[Array, Framing]:
    """Turn the `scaled_planes` of a picture of this size into a tensor that is valid until this thread's next call."""
    buffers, framing = _buffers.by_input[spec.name], compute_framing(source, task)
    (x, y), (width, height) = ((0, 0), task.size) if task.resize == "crop" else (framing.corner, framing.size)
    planes = scaled.reshape(-1, height, width)
    buffers.prepare_for(task, framing, spec)
    for channel, number in enumerate(_PLANES[task.colour]):
        target = buffers.planes[channel, y : y + height, x : x + width]
        target[:] = planes[number]
        if buffers.gains[channel] != 1:
            target *= buffers.gains[channel]
        if buffers.offsets[channel]:
            target -= buffers.offsets[channel]
    return as_input(buffers.planes, task, spec), framing


class _RingPicture(VideoPicture):
    """A region of a video frame in shared memory."""

    def __init__(self, frame: RingFrame, region: Region) -> None:
        self._frame, self._region, self.size = frame, region, (region[2] - region[0], region[3] - region[1])

    def preprocess(self, task: Task, spec: TensorSpec) -> tuple[Array, Framing]:
        return normalise(scaled_planes(self._mapped(), *plan_scaling(self._region, task)), self.size, task, spec)

    def image(self) -> Image.Image:
        cut = crop(self._mapped(), self._region)
        return Image.fromarray(scale(VideoReformatter(), cut, self.size, "rgb24").to_ndarray())

    def _mapped(self) -> av.VideoFrame:
        frame = yuv_frame(map_frame(self._frame), self._frame.size[0])
        frame.colorspace, frame.color_range = self._frame.colour_space, self._frame.colour_range
        return frame


class _ScaledPicture(VideoPicture):
    """A region of a video frame that the pipeline has scaled for this model."""

    def __init__(self, planes: bytes, region: Region) -> None:
        self._planes, self.size = planes, (region[2] - region[0], region[3] - region[1])

    def preprocess(self, task: Task, spec: TensorSpec) -> tuple[Array, Framing]:
        return normalise(np.frombuffer(self._planes, np.uint8), self.size, task, spec)

    def image(self) -> Image.Image:
        raise BadInput("this model needs its frames whole, and got a scaled one")


def run_on_frame(look: Look, payload: bytes, workload: Workload) -> Answer:
    """Run the model on the request's frames, or on its payload if it names none."""
    given: dict[str, Picture | Array] = {
        name: _lone_array(name, each) if isinstance(each, str) else _picture(each, None)[0]
        for name, each in look.inputs.items()
    }
    region = 0, 0, 0, 0
    if look.scaled_from:
        region = whole_pixels(look.region, look.scaled_from)
        given[""] = _ScaledPicture(payload, region)
    elif look.frame or not given:
        given[""], region = _picture(look.frame or payload, look.region)
    answer = workload.answer(given, Context(look.source, look.time, look.stream, look.threshold, look.top_k))
    results = tuple(transformed(each, region[:2]) for each in answer.results) if any(region[:2]) else answer.results
    return Answer(answer.outputs, results, answer.state_names)


def _picture(frame: RingFrame | bytes, box: tuple[float, float, float, float] | None) -> tuple[Picture, Region]:
    """Return the part of a frame or a picture file that is in the box, with where that lies."""
    if isinstance(frame, bytes):
        image = decode_picture(frame)
    elif frame.yuv:
        region = whole_pixels(box, frame.size)
        return _RingPicture(frame, region), region
    else:
        image = Image.fromarray(map_frame(frame).reshape(*frame.size[::-1], 3))
    region = whole_pixels(box, image.size, 1)
    return image.crop(region) if box else image, region


def _lone_array(name: str, path: str) -> Array:
    arrays = read_tensors(Path(path))
    if name not in arrays and len(arrays) != 1:
        raise BadInput(f'the file for input "{name}" holds {len(arrays)} arrays, and none of that name')
    return arrays[name] if name in arrays else next(iter(arrays.values()))
