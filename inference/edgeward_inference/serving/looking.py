"""A frame in the ring, or a part of it, as a model's results."""

import math
from collections.abc import Callable, Sequence

from msgspec.structs import replace
from PIL import Image

from edgeward_bundles.task import Task
from edgeward_inference.dtypes import Tensors
from edgeward_inference.feeding import fit_inputs
from edgeward_inference.pipeline.ring import mapped
from edgeward_inference.serving.scaling import Region, prepare_video
from edgeward_inference.tasks.preparing import prepare
from edgeward_inference.tasks.results import decode_results
from edgeward_inference.workload import Answer
from edgeward_protocol.serving.calls import Result
from edgeward_protocol.serving.tensors import TensorSpec
from edgeward_protocol.serving.worker import Look


def look_at(look: Look, task: Task, inputs: Sequence[TensorSpec], run: Callable[[Tensors], Tensors]) -> Answer:
    if look.threshold is not None:
        task = replace(task, threshold=look.threshold)
    frame, pixels = look.frame, mapped(look.frame)
    region = _whole_pixels(look.region, frame.size, 2 if frame.yuv else 1) if look.region else (0, 0, *frame.size)
    left, top, right, bottom = region
    if frame.yuv:
        tensor, framing = prepare_video(pixels, frame, region, task, inputs[0])
    else:
        rows = pixels.reshape(frame.size[1], frame.size[0], 3)
        tensor, framing = prepare(Image.fromarray(rows[top:bottom, left:right]), task, inputs[0])
    outputs = run(fit_inputs({inputs[0].name: tensor}, inputs))
    results = decode_results(task, outputs, framing)
    return Answer(outputs, tuple(_moved(each, left, top) for each in results) if left or top else results)


def _whole_pixels(box: tuple[float, float, float, float], size: tuple[int, int], step: int) -> Region:
    """The least region around the box that is not empty, lies in the frame, and has edges on multiples of `step`."""
    left, top = (min(max(0, int(box[axis]) // step * step), size[axis] - step) for axis in (0, 1))
    right, bottom = (min(math.ceil(box[axis + 2] / step) * step, size[axis]) for axis in (0, 1))
    return left, top, max(right, left + step), max(bottom, top + step)


def _moved(result: Result, x: int, y: int) -> Result:
    if result.box is None:
        return result
    left, top, right, bottom = (round(edge + step, 2) for edge, step in zip(result.box, (x, y, x, y), strict=True))
    return replace(result, box=(left, top, right, bottom))
