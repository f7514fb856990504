"""How each family of models is fed when bundle.toml does not say, after its authors' own example code."""

from msgspec import structs

from edgeward_bundles.task import Task

_UNIT = (1 / 255,)
CROP_SHARE = 0.875
"""224 of 256."""

_IMAGENET = Task(
    kind="classify", resize="crop", scale=_UNIT, mean=(0.485, 0.456, 0.406), deviation=(0.229, 0.224, 0.225)
)
_ULTRALYTICS = Task(kind="detect", resize="letterbox", filter="linear", scale=_UNIT, threshold=0.25, top_k=300)
_FAMILIES = {
    "yolox": Task(kind="detect", resize="letterbox-corner", filter="linear", colour="bgr", threshold=0.3, top_k=300),
    "fastestdet": Task(kind="detect", colour="bgr", scale=_UNIT, threshold=0.65, top_k=300),
}


def usual_task(kind: str, decoder: str, *, is_grey: bool, takes_pixels: bool) -> Task:
    """`takes_pixels` is for a model with an integer input, which normalises by itself."""
    task = _IMAGENET if kind == "classify" else _FAMILIES.get(decoder, _ULTRALYTICS)
    if is_grey:
        task = structs.replace(task, colour="grey", mean=(0.0,), deviation=(1.0,))
        task = structs.replace(task, resize="stretch") if kind == "classify" else task
    return structs.replace(task, scale=(1.0,), mean=(0.0,), deviation=(1.0,)) if takes_pixels else task
