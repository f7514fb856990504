"""Hands boxes to pycocotools, whose figures these then are."""

import io
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import Any

from edgeward_bench.drives.drive import from_extra
from edgeward_bench.scoring.labels import Label
from edgeward_protocol.serving.calls import Result

Picture = tuple[Sequence[Label], Sequence[Result]]
Measure = Callable[[Label | Result], float]
"""What puts a box in a range."""


def area_of(one: Label | Result) -> float:
    if isinstance(one, Label):
        return one.area
    _, _, width, height = bbox_of(one)
    return width * height


def bbox_of(result: Result) -> tuple[float, float, float, float]:
    assert result.box is not None
    left, top, right, bottom = result.box
    return left, top, right - left, bottom - top


def evaluate(
    pictures: Sequence[Picture],
    classes: Sequence[str],
    measure: Measure = area_of,
    ranges: Sequence[tuple[float, float]] | None = None,
) -> Any:
    """A `COCOeval`. Pictures and classes are numbered by their places; without `ranges` it has COCO's `stats`."""
    numbers = {name: number for number, name in enumerate(classes)}

    def entry(image: int, name: str, one: Label | Result, **fields: object) -> dict[str, object]:
        return {"image_id": image, "category_id": numbers[name], "area": measure(one), **fields}

    truths = [
        entry(image, label.name, label, bbox=list(label.bbox), iscrowd=int(label.crowd))
        for image, (labels, _) in enumerate(pictures)
        for label in labels
    ]
    found = [
        entry(image, result.label, result, bbox=list(bbox_of(result)), score=result.score)
        for image, (_, results) in enumerate(pictures)
        for result in results
    ]
    with redirect_stdout(io.StringIO()):
        sides = [_dataset(entries, len(pictures), len(classes)) for entries in (truths, found)]
        evaluation = from_extra("pycocotools.cocoeval").COCOeval(*sides, "bbox")
        if ranges:
            evaluation.params.areaRng = [list(each) for each in ranges]
        evaluation.evaluate()
        evaluation.accumulate()
        if not ranges:
            evaluation.summarize()
    return evaluation


def _dataset(entries: list[dict[str, object]], pictures: int, classes: int) -> Any:
    coco = from_extra("pycocotools.coco").COCO()
    coco.dataset = {
        "images": [{"id": number} for number in range(pictures)],
        "categories": [{"id": number} for number in range(classes)],
        # It takes the id 0 for "not matched".
        "annotations": [{**entry, "id": number} for number, entry in enumerate(entries, 1)],
    }
    coco.createIndex()
    return coco
