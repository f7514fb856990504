"""A model's outputs as labelled results, best first. Of a batch, the first item is decoded."""

import numpy as np

from edgeward_bundles.task import Task
from edgeward_inference.dtypes import Array, Tensors
from edgeward_inference.feeding import spell_shape
from edgeward_inference.tasks.boxes import suppress
from edgeward_inference.tasks.detectors import DETECTORS, sigmoid
from edgeward_inference.tasks.preparing import Framing
from edgeward_protocol.errors import EdgewardError
from edgeward_protocol.serving.calls import Result

CLASSIFIERS = ("auto", "softmax", "sigmoid", "scores")


def decoded_output(task: Task, outputs: Tensors) -> str:
    """A compiler may rename an output, so one that is not found by name is the first."""
    return task.output if task.output is not None and task.output in outputs else next(iter(outputs))


def decode_results(task: Task, outputs: Tensors, framing: Framing) -> tuple[Result, ...]:
    name = decoded_output(task, outputs)
    output = outputs[name]
    if not output.size:
        return ()
    try:
        with np.errstate(all="ignore"):
            values = output.astype(np.float32, copy=False)
            return _classify(task, values) if task.kind == "classify" else _detect(task, values, framing)
    except (ValueError, IndexError) as error:
        raise EdgewardError(
            f'output "{name}" {spell_shape(output.shape)} does not suit the decoder "{task.decoder}": {error}'
        ) from None


def _classify(task: Task, output: Array) -> tuple[Result, ...]:
    scores = _scores((output[0] if output.ndim > 1 else output).ravel(), task.decoder)
    best = np.argsort(-scores, kind="stable")[: task.top_k]
    return tuple(_result(task, index, scores[index]) for index in best if task.threshold <= scores[index] < np.inf)


def _scores(values: Array, decoder: str) -> Array:
    if decoder == "auto":
        # The sum is loose because a quantized softmax loses its small entries.
        are_shares = values.min() >= 0 and values.max() <= 1 and (len(values) == 1 or abs(values.sum() - 1) < 0.1)
        decoder = "scores" if are_shares else "softmax"
    if decoder == "softmax":
        powers: Array = np.exp(values - values.max())
        values = powers / powers.sum()
    return sigmoid(values) if decoder == "sigmoid" else values


def _detect(task: Task, output: Array, framing: Framing) -> tuple[Result, ...]:
    detector = DETECTORS[task.decoder]
    boxes, scores, classes = detector.decode(output[0] if output.ndim > detector.rank else output, task.size)
    rows = np.flatnonzero(scores >= task.threshold)
    rows = rows[np.isfinite(boxes[rows]).all(axis=1) & np.isfinite(scores[rows])]
    rows = rows[suppress(boxes[rows], scores[rows], classes[rows], iou=task.iou, limit=task.top_k)]
    placed = framing.to_source(boxes[rows]).round(2).tolist()
    return tuple(
        _result(task, classes[row], scores[row], (left, top, right, bottom))
        for row, (left, top, right, bottom) in zip(rows, placed, strict=True)
        if right > left and bottom > top
    )


def _result(task: Task, index: int, score: float, box: tuple[float, float, float, float] | None = None) -> Result:
    label = task.labels[index] if 0 <= index < len(task.labels) else str(index)
    return Result(label=label, score=round(float(score), 6), index=int(index), box=box)
