"""A replay's detections against labels: in all, by class, by distance and by frame."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import median
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from edgeward_bench.observing import observed
from edgeward_bench.replay.results import Replay, ReplayedFrame, Subject
from edgeward_bench.scoring.classes import Classes, as_scored, scored_classes
from edgeward_bench.scoring.evaluating import Measure, Picture, bbox_of, evaluate
from edgeward_bench.scoring.labels import Label, Labels, Numbers
from edgeward_protocol.errors import BadInput
from edgeward_protocol.serving.calls import Result

BANDS_M = (0.0, 20.0, 40.0)


class Figures(Struct, frozen=True, kw_only=True):
    """None where there is no label to find."""

    ap: float | None
    ap50: float | None
    recall50: float | None


class Band(Struct, frozen=True, kw_only=True):
    near_m: float
    far_m: float | None
    all: Figures
    by_class: dict[str, Figures]


class JudgedBox(Struct, frozen=True, kw_only=True):
    """A label is `found` or `missed`, and a detection `right` or `false`. Those that count for nothing are left out."""

    verdict: Literal["found", "missed", "right", "false"]
    name: str
    box: Numbers
    score: float | None = None


class FrameScore(Struct, frozen=True, kw_only=True):
    index: int
    missed: int
    false: int
    labels: tuple[Label, ...]
    boxes: tuple[JudgedBox, ...] = ()


class Score(Struct, frozen=True, kw_only=True):
    all: Figures
    stats: tuple[float, ...]
    """The twelve figures that pycocotools prints, with its -1 for none."""
    by_class: dict[str, Figures]
    by_distance: tuple[Band, ...]
    frames: tuple[FrameScore, ...]
    """The worst first."""
    camera: str
    subject: Subject | None = None

    @property
    def map(self) -> float:
        return self.stats[0]

    def worst(self, replay: Replay, count: int = 5) -> list[tuple[ReplayedFrame, FrameScore]]:
        played = {frame.index: frame for frame in replay.frames if frame.camera == self.camera}
        return [(played[one.index], one) for one in self.frames[:count] if one.missed or one.false]

    def __repr__(self) -> str:
        return f"<score of {self.subject or self.camera}: mAP {self.map:.4f}, AP50 {self.stats[1]:.4f}>"


def score(
    replay: Replay, labels: Labels, *, classes: Classes = None, bands_m: Sequence[float] = BANDS_M, sure: float = 0.3
) -> Score:
    """A dropped frame found nothing. Frames that a broken replay never reached are left out."""
    found = {frame.index: frame.results for frame in replay.frames if frame.camera == labels.camera}
    result = score_results(found, labels, classes=classes, bands_m=bands_m, sure=sure)
    return observed(replace(result, subject=replay.subject), replay)


def score_results(
    found: Mapping[int, Sequence[Result]],
    labels: Labels,
    *,
    classes: Classes = None,
    bands_m: Sequence[float] = BANDS_M,
    sure: float = 0.3,
) -> Score:
    """`found` is by frame index. Only scores of at least `sure` count in ranking the frames."""
    indices = [index for index in labels.frames if index in found]
    if not indices:
        raise BadInput(f"no labelled frame of {labels.camera} was replayed")
    if any(near >= far for near, far in pairwise(bands_m)):
        raise BadInput(f"bands_m is {list(bands_m)}: give the near edge of each band, in rising order")
    every = [result for results in found.values() for result in results]
    if any(result.box is None for result in every):
        raise BadInput("the results have no boxes: only a workload whose task is `detect` can be scored")
    names = scored_classes(labels, classes, {result.label.lower() for result in every})
    order = list(dict.fromkeys(names.values()))
    pictures: list[Picture] = [
        (
            as_scored(labels.frames[index], names, is_kitti=labels.is_kitti),
            [replace(one, label=one.label.lower()) for one in found[index] if one.label.lower() in order],
        )
        for index in indices
    ]
    evaluation = evaluate(pictures, order)
    judged = _judged(evaluation, order, sure)
    frames = [
        FrameScore(
            index=index,
            missed=sum(one.verdict == "missed" for one in judged[place]),
            false=sum(one.verdict == "false" for one in judged[place]),
            labels=labels.frames[index],
            boxes=tuple(judged[place]),
        )
        for place, index in enumerate(indices)
    ]
    return Score(
        all=_figures(evaluation, 0, slice(None)),
        stats=tuple(evaluation.stats.tolist()),
        by_class=_by_class(evaluation, 0, order),
        by_distance=_by_distance(pictures, order, bands_m),
        frames=tuple(sorted(frames, key=lambda one: (-one.missed - one.false, one.index))),
        camera=labels.camera,
    )


def _figures(evaluation: Any, band: int, classes: slice) -> Figures:
    """Its axes are IoU, (recall,) class, range and the most detections."""
    precision = evaluation.eval["precision"][:, :, classes, band, -1]
    recall = evaluation.eval["recall"][0, classes, band, -1]
    ap, ap50, recall50 = (
        float(each[each > -1].mean()) if (each > -1).any() else None for each in (precision, precision[0], recall)
    )
    return Figures(ap=ap, ap50=ap50, recall50=recall50)


def _by_class(evaluation: Any, band: int, order: Sequence[str]) -> dict[str, Figures]:
    return {name: _figures(evaluation, band, slice(number, number + 1)) for number, name in enumerate(order)}


def _by_distance(pictures: Sequence[Picture], order: Sequence[str], edges: Sequence[float]) -> tuple[Band, ...]:
    """As COCO's ranges of area, with distance in its place. A label on an edge belongs to the farther band."""
    if not edges or (measure := _distances(pictures)) is None:
        return ()
    bands = list(pairwise([*edges, math.inf]))
    evaluation = evaluate(pictures, order, measure, [(near, math.nextafter(far, 0)) for near, far in bands])
    return tuple(
        Band(
            near_m=near,
            far_m=far if far < math.inf else None,
            all=_figures(evaluation, band, slice(None)),
            by_class=_by_class(evaluation, band, order),
        )
        for band, (near, far) in enumerate(bands)
    )


def _distances(pictures: Sequence[Picture]) -> Measure | None:
    """A false detection has no distance, so its height gives one: height times distance is steady within a class."""
    products = defaultdict(list)
    for labels, _ in pictures:
        for label in labels:
            if label.distance_m is not None and not label.crowd:
                products[label.name].append(label.distance_m * label.bbox[3])
    usual = {name: median(values) for name, values in products.items()}

    def measure(one: Label | Result) -> float:
        if isinstance(one, Label):
            return -math.inf if one.distance_m is None else one.distance_m
        return usual.get(one.label, 0) / max(bbox_of(one)[3], 1e-6)

    return measure if usual else None


def _judged(evaluation: Any, order: Sequence[str], sure: float) -> dict[int, list[JudgedBox]]:
    """At IoU 0.5, by picture."""

    def box(verdict: Any, entry: dict[str, Any]) -> JudgedBox:
        left, top, width, height = entry["bbox"]
        corners = left, top, left + width, top + height
        return JudgedBox(verdict=verdict, name=order[entry["category_id"]], box=corners, score=entry.get("score"))

    judged: dict[int, list[JudgedBox]] = defaultdict(list)
    for one in filter(None, evaluation.evalImgs):
        if one["aRng"] == evaluation.params.areaRng[0]:
            detections = zip(one["dtIds"], one["dtScores"], one["dtMatches"][0], one["dtIgnore"][0], strict=True)
            matches = {
                number: int(match) for number, value, match, ignored in detections if value >= sure and not ignored
            }
            judged[one["image_id"]] += [
                box("found" if number in matches.values() else "missed", evaluation.cocoGt.anns[number])
                for number, ignored in zip(one["gtIds"], one["gtIgnore"], strict=True)
                if not ignored
            ] + [
                box("right" if match else "false", evaluation.cocoDt.anns[number]) for number, match in matches.items()
            ]
    return judged
