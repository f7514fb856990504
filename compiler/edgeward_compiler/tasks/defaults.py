"""How each family of models is fed when bundle.toml does not say, after its authors' own example code."""

from msgspec import structs

from edgeward_bundles.task import Task
from edgeward_inference.tasks.decoders.registry import find_decoder
from edgeward_inference.tasks.decoders.seam import IMAGENET_DEVIATION, IMAGENET_MEAN, UNIT

CROP_SHARE = 0.875
"""224 of 256."""

_IMAGENET = Task(kind="classify", resize="crop", scale=UNIT, mean=IMAGENET_MEAN, deviation=IMAGENET_DEVIATION)


def usual_task(kind: str, decoder: str, *, is_grey: bool, takes_pixels: bool) -> Task:
    """`takes_pixels` is for a model with an integer input, which normalises by itself."""
    task = _IMAGENET if kind == "classify" else find_decoder(decoder).usual
    if is_grey:
        task = structs.replace(task, colour="grey", mean=(0.0,), deviation=(1.0,))
        task = structs.replace(task, resize="stretch") if kind == "classify" else task
    return structs.replace(task, scale=(1.0,), mean=(0.0,), deviation=(1.0,)) if takes_pixels else task
