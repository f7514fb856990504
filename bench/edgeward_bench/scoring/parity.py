"""Whether two devices see the same in the same drive."""

from collections.abc import Sequence

from msgspec import Struct

from edgeward_bench.drives.drive import from_extra
from edgeward_bench.observing import observed
from edgeward_bench.replay.results import Replay, Subject
from edgeward_bench.scoring.evaluating import bbox_of
from edgeward_protocol.errors import BadInput
from edgeward_protocol.serving.calls import Result


class Difference(Struct, frozen=True, kw_only=True):
    camera: str
    index: int
    only_first: tuple[Result, ...]
    only_second: tuple[Result, ...]


class Parity(Struct, frozen=True, kw_only=True):
    subjects: tuple[Subject, Subject]
    frames: int
    """That both answered."""
    agreement: float
    """The share of those in which every sure result has its like on the other side."""
    max_score_gap: float
    differences: tuple[Difference, ...]
    """The worst first."""


def parity(first: Replay, second: Replay, *, iou: float = 0.5, sure: float = 0.5) -> Parity:
    """A result below `sure` may be the like of another but needs none, so a score near a threshold is no fault."""
    if _contents(first) != _contents(second):
        raise BadInput("the two replays are of different drives: replay the same one on both devices")
    theirs = {(frame.camera, frame.index): frame for frame in second.frames if not frame.dropped}
    both = [
        (one, theirs[key]) for one in first.frames if not one.dropped and (key := (one.camera, one.index)) in theirs
    ]
    if not both:
        raise BadInput("no frame was answered in both replays: replay with speed=None, which drops none")
    differences, gaps = [], [0.0]
    for one, other in both:
        pairs = _pairs(one.results, other.results, iou)
        gaps += [abs(one.results[left].score - other.results[right].score) for left, right in pairs.items()]
        lone = [
            tuple(result for place, result in enumerate(results) if place not in paired and result.score >= sure)
            for results, paired in ((one.results, set(pairs)), (other.results, set(pairs.values())))
        ]
        if any(lone):
            differences.append(Difference(camera=one.camera, index=one.index, only_first=lone[0], only_second=lone[1]))
    result = Parity(
        subjects=(first.subject, second.subject),
        frames=len(both),
        agreement=1 - len(differences) / len(both),
        max_score_gap=max(gaps),
        differences=tuple(sorted(differences, key=lambda one: -len(one.only_first) - len(one.only_second))),
    )
    return observed(result, first, second)


def _contents(replay: Replay) -> list[object]:
    return [(one.name, one.digest, [frame.digest for frame in one.frames]) for one in replay.drive.cameras]


def _pairs(first: Sequence[Result], second: Sequence[Result], least: float) -> dict[int, int]:
    """The closest first, and each at most once."""
    overlaps = [
        (_overlap(one, other), left, right)
        for left, one in enumerate(first)
        for right, other in enumerate(second)
        if one.label == other.label
    ]
    pairs: dict[int, int] = {}
    for overlap, left, right in sorted(overlaps, reverse=True):
        if overlap >= least and left not in pairs and right not in pairs.values():
            pairs[left] = right
    return pairs


def _overlap(one: Result, other: Result) -> float:
    if one.box == other.box or one.box is None or other.box is None:
        return float(one.box == other.box)
    return float(from_extra("pycocotools.mask").iou([list(bbox_of(one))], [list(bbox_of(other))], [0])[0, 0])
