"""Settles every key of [task]: from the author where given, and otherwise from the model's shapes."""

import math
from collections.abc import Callable, Sequence
from itertools import product

from edgeward_bundles.task import KINDS, Task
from edgeward_compiler.recipes.recipe import TaskKeys
from edgeward_compiler.tasks.defaults import CROP_SHARE, usual_task
from edgeward_inference.dtypes import is_float, is_integer
from edgeward_inference.feeding import spell_shape
from edgeward_inference.tasks.decoders.registry import added_names, built_in_names, find_decoder
from edgeward_inference.tasks.decoders.seam import Reading, Shape, Size
from edgeward_inference.tasks.preparing import COLOURS, FILTERS, LAYOUTS, RESIZES, layout_of
from edgeward_inference.tasks.results import CLASSIFIERS
from edgeward_protocol.errors import BadInput, suggest
from edgeward_protocol.serving.tensors import TensorSpec

# Of Pillow's filters, bilinear is the nearest to OpenCV's area.
_SPELLINGS = {
    "area": "bilinear",
    "gray": "grey",
    "center-crop": "crop",
    "centre-crop": "crop",
    "yolov10": "boxes",
    "yolo11": "yolov8",
}


def settle_task(
    keys: TaskKeys, inputs: Sequence[TensorSpec], output_shapes: Callable[[Task], dict[str, Shape]]
) -> tuple[Task, int | None]:
    """The task without its labels, and its number of classes. `output_shapes` runs the model as a task feeds it."""
    if keys.kind is None:
        raise BadInput(f'[task] needs the key "kind": {", ".join(KINDS[:-1])} or {KINDS[-1]}')
    kind = _choice("kind", keys.kind, KINDS)
    spec = _picture_input(inputs)
    layout = _layout(keys, spec)
    size, is_grey = _geometry(keys, spec, layout, kind)
    plain = Task(kind=kind, size=size, layout=layout, colour="grey" if is_grey else "rgb")
    shapes = output_shapes(plain)
    if keys.output is not None and keys.output not in shapes:
        raise BadInput(f'[task] decodes "{keys.output}", which is no output{suggest(keys.output, shapes)}')
    decoder, reading = _classifier(keys, shapes) if kind == "classify" else _finder(keys, shapes, plain)
    usual = usual_task(kind, decoder, is_grey=is_grey, takes_pixels=is_integer(spec.dtype))
    resize = _choice("resize", keys.resize or ("crop" if keys.short_side else usual.resize), RESIZES)
    channels = 1 if is_grey else 3
    task = Task(
        kind=kind,
        size=size,
        resize=resize,
        short_side=keys.short_side or (round(min(size) / CROP_SHARE) if resize == "crop" else None),
        filter=_choice("filter", keys.filter or usual.filter, FILTERS),
        pad=keys.pad,
        colour=_choice("colour", keys.colour or usual.colour, COLOURS),
        layout=layout,
        scale=_per_channel("scale", keys.scale, usual.scale, channels),
        mean=_per_channel("mean", keys.mean, (128.0,) if spec.dtype == "int8" else usual.mean, channels),
        deviation=_per_channel("deviation", keys.deviation, usual.deviation, channels),
        decoder=decoder,
        output=reading.outputs[0],
        more_outputs=reading.outputs[1:],
        threshold=usual.threshold if keys.threshold is None else keys.threshold,
        iou=usual.iou if keys.iou is None else keys.iou,
        top_k=keys.top_k or usual.top_k,
    )
    _check_consistent(task, is_grey)
    return task, reading.classes


def _choice(key: str, written: str, choices: Sequence[str]) -> str:
    by_lower = {choice.lower().replace("_", "-"): choice for choice in choices}
    word = written.strip().lower().replace("_", "-")
    if (chosen := by_lower.get(_SPELLINGS.get(word, word))) is None:
        raise BadInput(f'the task has no {key} "{written[:80]}": choose from {", ".join(choices)}')
    return chosen


def _picture_input(inputs: Sequence[TensorSpec]) -> TensorSpec:
    if len(inputs) == 1 and (is_float(inputs[0].dtype) or is_integer(inputs[0].dtype)):
        shape = inputs[0].shape
        if shape is None or len(shape) in (3, 4):
            return inputs[0]
    found = ", ".join(f'"{spec.name}" ({spec.dtype} {spell_shape(spec.shape)})' for spec in inputs) or "nothing"
    raise BadInput(f"a task needs a model whose one input is a picture, but this takes {found}: leave the task out")


def _layout(keys: TaskKeys, spec: TensorSpec) -> str:
    written = _choice("layout", keys.layout or "NCHW", LAYOUTS)
    layout = layout_of(spec, written)
    if keys.layout and layout != written:
        raise BadInput(
            f'[task] has the layout {written}, but input "{spec.name}" is {spell_shape(spec.shape)}: {layout}'
        )
    return layout


def _geometry(keys: TaskKeys, spec: TensorSpec, layout: str, kind: str) -> tuple[Size, bool]:
    first, middle, last = (size if isinstance(size, int) else None for size in (spec.shape or (None,) * 3)[-3:])
    channels, height, width = (first, middle, last) if layout == "NCHW" else (last, first, middle)
    written = (keys.size, keys.size) if isinstance(keys.size, int) else keys.size
    usual = written or ((224, 224) if kind == "classify" else (640, 640))
    size = (width or usual[0], height or usual[1])
    if channels not in (1, 3, None):
        raise BadInput(f'input "{spec.name}" is {spell_shape(spec.shape)}, but a picture has 1 or 3 channels')
    if written and written != size:
        raise BadInput(
            f'[task] has the size {list(written)}, but input "{spec.name}" takes {list(size)} (width, height)'
        )
    return size, channels == 1 or (channels is None and _choice("colour", keys.colour or "rgb", COLOURS) == "grey")


def _classifier(keys: TaskKeys, shapes: dict[str, Shape]) -> tuple[str, Reading]:
    shapes = shapes if keys.output is None else {keys.output: shapes[keys.output]}
    decoder = _choice("decoder", keys.decoder or "auto", CLASSIFIERS)
    items = {name: shape[1:] if len(shape) > 1 else shape for name, shape in shapes.items()}
    vectors = {name: math.prod(item) for name, item in items.items() if sum(size != 1 for size in item) <= 1}
    if not vectors:
        raise BadInput(f"classify needs an output of [1, classes], but {_gives(shapes)}: is it a detector?")
    name = next((name for name, count in vectors.items() if count > 1), next(iter(vectors)))
    return decoder, Reading((name,), vectors[name])


def _finder(keys: TaskKeys, shapes: dict[str, Shape], plain: Task) -> tuple[str, Reading]:
    """The decoder of a detector or a segmenter."""
    names = built_in_names(plain.kind)
    if keys.decoder:
        names = [_choice("decoder", keys.decoder, [*names, *added_names()])]
    # A named output leads, and stands alone unless the decoder needs others beside it.
    offers = [shapes] if keys.output is None else [{keys.output: shapes[keys.output]}, shapes]
    for offered, name in product(offers, names):
        decoder = find_decoder(name)
        reading = decoder.read(offered, plain) if plain.kind in decoder.kinds else None
        if reading and (keys.decoder or reading.is_sure) and keys.output in (None, *reading.outputs):
            return name, reading
    known = "; ".join(f"{name} {find_decoder(name).layout}" for name in names)
    raise BadInput(
        f"{_gives(shapes)}, which fits no decoder to {plain.kind} among {known}: "
        "set `decoder` under [task], or omit the task"
    )


def _gives(shapes: dict[str, Shape]) -> str:
    return "the model gives " + ", ".join(f'"{name}" {spell_shape(shape)}' for name, shape in shapes.items())


def _per_channel(
    key: str, written: float | tuple[float, ...] | None, usual: tuple[float, ...], channels: int
) -> tuple[float, ...]:
    values = usual if written is None else written if isinstance(written, tuple) else (written,)
    if len(values) not in (1, channels):
        raise BadInput(
            f"[task] has {len(values)} values of {key}: it needs one, or one for each of {channels} channels"
        )
    return values


def _check_consistent(task: Task, is_grey: bool) -> None:
    if is_grey != (task.colour == "grey"):
        raise BadInput(f"[task] has the colour {task.colour}, but the model takes {1 if is_grey else 3} channels")
    if task.short_side and (task.resize != "crop" or task.short_side < min(task.size)):
        raise BadInput(f'short_side under [task] needs resize = "crop" and a value of {min(task.size)} or more')
    if max(task.mean) > 255 * max(task.scale):
        raise BadInput(
            f"[task] has the mean {max(task.mean):g}, above every pixel once scaled by {max(task.scale):.3g}. "
            "The input is (pixel * scale - mean) / deviation: for a mean in pixels, set scale = 1 and the deviation too"
        )
