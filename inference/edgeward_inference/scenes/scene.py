"""Tracks objects, and counts them in zones and across lines, for one source."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from msgspec import Struct, field, structs

from edgeward_inference.scenes.geometry import Box, Point, bottom_centre, contains, touches_outline
from edgeward_inference.scenes.line_crossing import RECENT_PASSAGES, Passage, conclude, cross, too_few_frames
from edgeward_inference.scenes.tracking import (
    LOST_AFTER_S,
    MAX_TRACKS,
    Detection,
    Track,
    Visit,
    find_duplicates,
    is_distinct,
    is_lost,
    update_tracks,
)
from edgeward_inference.scenes.zone_visits import follow_visit
from edgeward_protocol.mqtt.results import Crossings, Sighting
from edgeward_protocol.mqtt.scenes import Direction, EventKind
from edgeward_protocol.mqtt.sources import CountingLine, SourceSettings
from edgeward_protocol.serving.calls import Result

SETTLED_AFTER_S = 1.0
_CLEARANCE = 0.03
"""Of the frame, between a parked object and any line or outline, for motion within its box to be of no account."""
_RECENT_FRAMES = 8
_OUTAGE_FACTOR = 4
"""A time between two frames that is this many times the usual one is an outage, and not the frame rate."""
_SPARSE_S = 1.0
"""With this long between frames, an object counts towards occupancy before its entry is confirmed."""

Occupants = Counter[tuple[str, str]]
"""By zone and label."""


class SceneState(Struct, frozen=True, kw_only=True):
    """All that a scene remembers. It names no model and no resolution, so it holds across a change of either."""

    # Release 0.2.0 saved another form under "tracks". Its totals must still be read.
    tracks: tuple[Track, ...] = field(default=(), name="objects")
    last_number: int = 0
    lines: dict[str, Crossings] = {}
    passages: dict[str, tuple[Passage, ...]] = {}
    """The latest, for each line."""
    time: float | None = None
    occupants: tuple[tuple[str, str, int], ...] = ()
    """Both are of the last frame, if it had zones and was tracked. Each entry is a zone, a label and a count."""


@dataclass(frozen=True)
class SceneChange:
    """A scene event, as far as the tracks tell it. The fields are those of `SceneEvent`."""

    kind: EventKind
    label: str
    track: int | None
    box: Box
    line: str | None = None
    direction: Direction | None = None
    zone: str | None = None
    dwell_s: float | None = None


@dataclass(frozen=True)
class Observation:
    """One frame's results with tracks, zone occupancy and line totals, as in `FrameResults`."""

    results: tuple[Sighting, ...]
    zones: dict[str, int]
    lines: dict[str, Crossings]
    events: tuple[SceneChange, ...]
    occupants: Occupants
    """Unlike `zones`, it still counts an object that the model missed for a moment."""
    numbers: dict[Box, int]
    """The track of each result, by its box."""


@dataclass(frozen=True)
class Activity:
    """What the tracks tell a motion gate."""

    is_moving: bool = False
    """An object has just come, moved or gone, so the next frame matters however little it differs."""
    parked: tuple[Box, ...] = ()
    """The objects that stay in their places, clear of all lines and outlines. What stirs there changes no count."""


def outlines_of(settings: SourceSettings) -> list[Sequence[Point]]:
    """Return all that an object is counted for crossing: each line's two ends, and each zone's corners."""
    return [*((line.start, line.end) for line in settings.lines), *(zone.points for zone in settings.zones)]


class Scene:
    """Tracks and counts the objects of one source, frame after frame.

    Save `state` at any time, and pass it back to resume. `settings` may be replaced between any two frames; a line
    keeps its counts by its name.
    """

    def __init__(self, settings: SourceSettings, state: SceneState | None = None) -> None:
        self.settings = settings
        self.state = state or SceneState()
        self._times: deque[float] = deque(maxlen=_RECENT_FRAMES)
        self.activity = Activity()

    @property
    def count_warning(self) -> str:
        """Why a line's counts cannot be trusted, or else nothing."""
        passages = self.state.passages
        reasons = (too_few_frames(line.name, passages.get(line.name, ())) for line in self.settings.lines)
        return next(filter(None, reasons), "")

    def observe(
        self, results: Sequence[Result], frame_size: tuple[int, int], time: float, *, is_video: bool = True
    ) -> Observation:
        """Take the next frame's results, and return them with tracks, zones and line totals.

        Args:
            results: What the model found, best first.
            frame_size: Width and height, in the pixels of the boxes.
            time: In seconds: of a video file, the frame's position in it.
            is_video: False for pictures that may be unrelated. Zones alone then judge each picture by itself.
        """
        settings = self.settings
        is_numbered = settings.track or bool(settings.lines)
        sightings = [
            each if isinstance(each, Sighting) else Sighting(**structs.asdict(each))
            for each in results
            if each.score >= (settings.threshold or 0)
        ]
        # Other labels are tracked too: that is how a car that is called a truck for a moment stays a car.
        objects = _objects(sightings, frame_size, settings) if is_numbered or settings.zones else []
        is_tracked = is_numbered or (is_video and bool(settings.zones))
        before = self.state
        is_sparse = before.time is not None and abs(time - before.time) >= _SPARSE_S
        tracks, events = self._follow([found for found, _ in objects[:MAX_TRACKS]], time, is_tracked=is_tracked)

        present, numbers = Occupants(), {}
        occupancy = {zone.name: 0 for zone in settings.zones}
        for place, (found, rows) in enumerate(objects):
            track = tracks[place] if place < len(tracks) else None
            label, point = (
                (track.label, bottom_centre(track.place)) if track else (found.label, bottom_centre(found.box))
            )
            zones = tuple(
                zone.name
                for zone in settings.zones
                if self._counts(label, zone.labels) and contains(zone.points, point)
            )
            for name in zones:
                occupancy[name] += 1
                if track is None or (is_sparse and name not in _entered(track)):
                    present[name, label] += 1
            if track and track.number is not None:
                numbers.update({box: track.number for row in rows if (box := sightings[row].box)})
            number = track.number if track and is_numbered else None
            for row in rows:
                sightings[row] = structs.replace(sightings[row], track=number, zones=zones)
        reported = tuple(each for each in sightings if self._counts(each.label))
        if is_tracked and settings.zones:
            present = self._with_visitors(present, before)
            occupants = tuple((*key, count) for key, count in present.items())
            self.state = structs.replace(self.state, time=time, occupants=occupants)
        return Observation(reported, occupancy, {**self.state.lines}, tuple(events), present, numbers)

    def _with_visitors(self, present: Occupants, before: SceneState) -> Occupants:
        """Add the tracks that have entered. One that was missed holds a count, but may be there as a new track too."""
        missed = Occupants()
        for track in self.state.tracks:
            for zone in self.settings.zones:
                if (visit := track.visits.get(zone.name)) and visit.label is not None:
                    (present if track.missed_after_s is None else missed)[zone.name, visit.label] += 1
        return present | ((present + missed) & Occupants({(zone, label): n for zone, label, n in before.occupants}))

    def _counts(self, label: str, own: Sequence[str] = ()) -> bool:
        return all(not labels or label in labels for labels in (self.settings.labels, own))

    def _follow(
        self, found: Sequence[Detection], time: float, *, is_tracked: bool
    ) -> tuple[list[Track], list[SceneChange]]:
        """Move the state on by one frame, and return the track of each detection, and the events."""
        state, settings = self.state, self.settings
        if not is_tracked:
            self.state, self.activity = SceneState(last_number=state.last_number), Activity()
            return [], []
        self._times.append(time)
        tally, last_number = _Tally(state, settings.lines), state.last_number
        self._conclude([track for track in state.tracks if is_lost(track, time)], tally)
        present, absent = update_tracks([track for track in state.tracks if not is_lost(track, time)], found, time)
        everyone, tracks = present + absent, []
        for track, detection in zip(present, found, strict=True):
            number, sides = track.number, {}
            if number is None and any(map(self._counts, detection.scores)) and is_distinct(track, everyone, time):
                number = last_number = last_number + 1
            numbered = structs.replace(track, number=number)
            for line in settings.lines:
                side, step = cross(track, line)
                if side:
                    sides[line.name] = side
                if step and self._counts(track.label, line.labels):
                    tally.add(numbered, line.name, step, Passage(False))
            tracks.append(structs.replace(numbered, sides=sides, visits=self._visit_zones(numbered, tally)))
        kept = tuple((tracks + absent)[:MAX_TRACKS])
        for track in (tracks + absent)[MAX_TRACKS:]:
            self._leave_zones(track, tally)
        self.state = SceneState(tracks=kept, last_number=last_number, lines=tally.totals, passages=tally.passages)
        self.activity = self._activity([track for track in kept if self._counts(track.label)], time)
        return tracks, tally.events

    def _activity(self, tracks: Sequence[Track], time: float) -> Activity:
        if any(
            abs(time - one.moved) < SETTLED_AFTER_S or any(side.step for side in one.sides.values()) for one in tracks
        ):
            return Activity(is_moving=True)
        outlines = outlines_of(self.settings) if self.settings.motion else []
        boxes = (one.box for one in tracks if outlines and one.missed_after_s is None)
        return Activity(parked=tuple(box for box in boxes if _is_clear(box, outlines)))

    def _visit_zones(self, track: Track, tally: "_Tally") -> dict[str, Visit]:
        visits, entered = {}, _entered(track)
        for zone in self.settings.zones:
            visit = follow_visit(track, zone, is_counted=self._counts(track.label, zone.labels))
            if visit:
                visits[zone.name] = visit
                if visit.label is not None and zone.name not in entered:
                    tally.events.append(SceneChange("entered", visit.label, track.number, track.box, zone=zone.name))
            elif zone.name in entered:
                tally.leave(track, zone.name)
        return visits

    def _leave_zones(self, track: Track, tally: "_Tally") -> None:
        for zone in self.settings.zones:
            if zone.name in _entered(track):
                tally.leave(track, zone.name)

    def _conclude(self, lost: Sequence[Track], tally: "_Tally") -> None:
        usual_s = min((abs(later - earlier) for earlier, later in pairwise(self._times)), default=math.inf)
        for track in lost:
            for line in self.settings.lines:
                if self._counts(track.label, line.labels):
                    step, passage = conclude(track, line)
                    is_outage = passage and passage.interval_s > max(LOST_AFTER_S, _OUTAGE_FACTOR * usual_s)
                    tally.add(track, line.name, step, None if is_outage else passage)
            self._leave_zones(track, tally)


def _is_clear(box: Box, outlines: Sequence[Sequence[Point]]) -> bool:
    around = box[0] - _CLEARANCE, box[1] - _CLEARANCE, box[2] + _CLEARANCE, box[3] + _CLEARANCE
    return not any(touches_outline(around, outline) for outline in outlines)


def _entered(track: Track) -> list[str]:
    return [name for name, visit in track.visits.items() if visit.label is not None]


class _Tally:
    """The totals and recent passages of the lines that are set now, and one frame's events."""

    def __init__(self, state: SceneState, lines: Sequence[CountingLine]) -> None:
        self.totals = {line.name: state.lines.get(line.name, Crossings()) for line in lines}
        self.passages = {line.name: state.passages.get(line.name, ()) for line in lines}
        self.events: list[SceneChange] = []

    def leave(self, track: Track, zone: str) -> None:
        visit = track.visits[zone]
        label, dwell_s = visit.label or "", round(visit.dwell_s, 2)
        self.events.append(SceneChange("left", label, track.number, track.box, zone=zone, dwell_s=dwell_s))

    def add(self, track: Track, name: str, step: int, passage: Passage | None) -> None:
        if step:
            direction: Direction = "forward" if step > 0 else "backward"
            self.events.append(SceneChange("crossed", track.label, track.number, track.box, name, direction))
        total = self.totals[name]
        self.totals[name] = Crossings(forward=total.forward + (step > 0), backward=total.backward + (step < 0))
        if passage:
            self.passages[name] = (*self.passages[name], passage)[-RECENT_PASSAGES:]


def _objects(
    sightings: Sequence[Sighting], size: tuple[int, int], settings: SourceSettings
) -> list[tuple[Detection, list[int]]]:
    """Return each object with the rows that show it. Those with a wanted label come first, in case of a crowd."""
    boxes = {row: _shares(each.box, size) for row, each in enumerate(sightings) if each.box}
    rows = sorted(boxes, key=lambda row: bool(settings.labels) and sightings[row].label not in settings.labels)
    few = rows[:MAX_TRACKS]
    firsts = find_duplicates([boxes[row] for row in few], [sightings[row].label for row in few])
    groups: dict[int, list[int]] = {}
    for row, first in zip(rows, [*firsts, *range(MAX_TRACKS, len(rows))], strict=True):
        groups.setdefault(first, []).append(row)
    objects = []
    for group in groups.values():
        group.sort(key=lambda row: -sightings[row].score)
        scores: dict[str, float] = {}
        for row in group:
            scores.setdefault(sightings[row].label, sightings[row].score)
        objects.append((Detection(boxes[group[0]], scores), group))
    return objects


def _shares(box: Box, size: tuple[int, int]) -> Box:
    return box[0] / size[0], box[1] / size[1], box[2] / size[0], box[3] / size[1]
