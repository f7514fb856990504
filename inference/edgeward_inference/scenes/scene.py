"""One source's view, frame after frame."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Struct, structs

from edgeward_inference.scenes.geometry import Box, contains, crossing, foot, offset
from edgeward_inference.scenes.tracking import MAX_TRACKS, Track, advance, alive, match, twins
from edgeward_protocol.mqtt.results import Crossings, Sighting
from edgeward_protocol.mqtt.sources import SourceSettings
from edgeward_protocol.serving.calls import Result

_MARGIN_OF_BOX, _WIDEST_MARGIN = 0.1, 0.02
"""A box trembles, so an object has crossed only once it is this far past the line."""


class SceneState(Struct, frozen=True, kw_only=True):
    """All that a scene remembers. It names no model and no resolution, so it holds across a change of either."""

    tracks: tuple[Track, ...] = ()
    last_number: int = 0
    lines: dict[str, Crossings] = {}


@dataclass(frozen=True)
class Observation:
    """The fields of the same names in `FrameResults`."""

    results: tuple[Sighting, ...]
    zones: dict[str, int]
    lines: dict[str, Crossings]


class Scene:
    """Save `state` at any time, and set `settings` between any two frames. A line keeps its counts by its name."""

    def __init__(self, settings: SourceSettings, state: SceneState | None = None) -> None:
        self.settings = settings
        self.state = state or SceneState()

    def observe(self, results: Sequence[Result], frame_size: tuple[int, int], time: float) -> Observation:
        """Frames come in order. `time` is in seconds: of a video file, the frame's position in it."""
        settings = self.settings
        wanted = [
            each
            for each in results
            if each.score >= (settings.threshold or 0) and _is_among(each.label, settings.labels)
        ]
        placed = [(row, each.label, _shares(each.box, frame_size)) for row, each in enumerate(wanted) if each.box]
        placed = placed if settings.track or settings.lines or settings.zones else []
        labels, boxes = [label for _, label, _ in placed], [box for _, _, box in placed]
        firsts = [*twins(boxes[:MAX_TRACKS], labels[:MAX_TRACKS]), *range(MAX_TRACKS, len(boxes))]
        self.state, numbers = _follow(self.state, settings, boxes, labels, firsts, time)

        occupants: dict[str, set[int]] = {zone.name: set() for zone in settings.zones}
        sightings = [each if isinstance(each, Sighting) else Sighting(**structs.asdict(each)) for each in wanted]
        for (row, label, box), first in zip(placed, firsts, strict=True):
            zones = tuple(
                zone.name
                for zone in settings.zones
                if _is_among(label, zone.labels) and contains(zone.points, foot(box))
            )
            for name in zones:
                occupants[name].add(first)
            sightings[row] = structs.replace(sightings[row], track=numbers.get(first), zones=zones)
        return Observation(
            tuple(sightings), {name: len(each) for name, each in occupants.items()}, {**self.state.lines}
        )


def _is_among(label: str, labels: Sequence[str]) -> bool:
    return not labels or label in labels


def _shares(box: Box, size: tuple[int, int]) -> Box:
    return box[0] / size[0], box[1] / size[1], box[2] / size[0], box[3] / size[1]


def _follow(
    state: SceneState, settings: SourceSettings, boxes: list[Box], labels: list[str], firsts: list[int], time: float
) -> tuple[SceneState, dict[int, int]]:
    """The next state, and the track's number for each of `firsts`."""
    if not (settings.track or settings.lines):
        return SceneState(last_number=state.last_number), {}
    objects: dict[int, list[str]] = {}
    for first, label in zip(firsts[:MAX_TRACKS], labels, strict=False):
        objects.setdefault(first, []).append(label)
    known, last_number = alive(state.tracks, time), state.last_number
    matched = match(known, [boxes[row] for row in objects], [labels[row] for row in objects], time)
    totals = {line.name: state.lines.get(line.name, Crossings()) for line in settings.lines}
    tracks = []
    for place, (row, names) in enumerate(objects.items()):
        if place in matched:
            track = advance(matched[place], boxes[row], labels[row], time)
        else:
            last_number += 1
            track = Track(number=last_number, label=labels[row], box=boxes[row], seen=time)
        track, steps = _cross(track, names, settings)
        tracks.append(track)
        for name, step in steps.items():
            total = totals[name]
            totals[name] = Crossings(forward=total.forward + (step > 0), backward=total.backward + (step < 0))
    numbers = {row: track.number for row, track in zip(objects, tracks, strict=True)}
    seen = set(numbers.values())
    tracks += [structs.replace(track, missed=True) for track in known if track.number not in seen]
    return SceneState(tracks=tuple(tracks[:MAX_TRACKS]), last_number=last_number, lines=totals), numbers


def _cross(track: Track, labels: Sequence[str], settings: SourceSettings) -> tuple[Track, dict[str, int]]:
    """With the direction of each line that it has just crossed."""
    (left, top, right, bottom), point = track.box, foot(track.box)
    margin = min(_MARGIN_OF_BOX * min(right - left, bottom - top), _WIDEST_MARGIN)
    clear_of, steps = {}, {}
    for line in settings.lines:
        before = track.clear_of.get(line.name)
        if abs(offset(line.start, line.end, point)) > margin:
            clear_of[line.name] = point
            is_counted = any(_is_among(label, line.labels) for label in labels)
            if before and is_counted and (step := crossing(line.start, line.end, before, point)):
                steps[line.name] = step
        elif before:
            clear_of[line.name] = before
    return structs.replace(track, clear_of=clear_of), steps
