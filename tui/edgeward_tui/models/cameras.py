"""What the Cameras screen shows of sources, their counts and their tracks."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from edgeward_protocol.api.scenes import PeriodCount
from edgeward_protocol.api.sources import FrameCounts, SourceStatus
from edgeward_protocol.mqtt.results import FrameResults
from edgeward_protocol.mqtt.sources import Point
from edgeward_tui.models.fleet import natural_sort_key

WATCHED_FROM = 0.9
"""With less coverage, a count is marked as too low."""
TRAIL_POINTS = 12

_WORST_FIRST = {state: rank for rank, state in enumerate(("down", "incompatible", "degraded", "offline"))}

CameraKey = tuple[str, str, str]
"""A source's device, workload and name."""


def key_of(source: SourceStatus) -> CameraKey:
    return source.device or "", source.workload, source.name


def in_order(sources: Iterable[SourceStatus]) -> list[SourceStatus]:
    """Sort by name, with those that need attention first."""

    def order(one: SourceStatus) -> tuple[int, str, str, str]:
        return _WORST_FIRST.get(one.state, 9), natural_sort_key(one.device or ""), one.workload, one.name

    return sorted(sources, key=order)


def matching(sources: Sequence[SourceStatus], text: str) -> Sequence[SourceStatus]:
    """Return the sources that have each word of a filter in their device, workload, name or state."""
    for word in text.casefold().split():
        sources = [one for one in sources if word in f"{one.device} {one.workload}/{one.name} {one.state}".casefold()]
    return sources


def passages(count: PeriodCount) -> int:
    """Return a line's crossings both ways, or a zone's entries."""
    return count.forward + count.backward + count.entered


def is_known(count: PeriodCount) -> bool:
    return bool(count.coverage or passages(count))


def frame_shares(counts: FrameCounts | None) -> str:
    """Say which shares of a camera's frames were dropped, and which were spared on purpose."""
    if not counts or not (total := counts.frames + counts.skipped + counts.still + counts.dropped):
        return ""
    parts = {"dropped": counts.dropped, "skipped": counts.skipped, "still": counts.still, "reused": counts.reused}
    return ", ".join(
        f"{'<1%' if 0 < 100 * count < total else f'{count / total:.0%}'} {name}"
        for name, count in parts.items()
        if count or name == "dropped"
    )


class Trails:
    """Where the objects that are in view have stood, in the frames that were fetched."""

    def __init__(self) -> None:
        self._tracks: dict[int, deque[Point]] = {}

    def add(self, frame: FrameResults) -> None:
        before, self._tracks = self._tracks, {}
        width, height = (max(1, one) for one in frame.size)
        for one in frame.results:
            if one.box and one.track is not None:
                self._tracks[one.track] = trail = before.get(one.track, deque(maxlen=TRAIL_POINTS))
                x, y = (one.box[0] + one.box[2]) / 2 / width, one.box[3] / height
                trail.append((min(max(x, 0), 1), min(max(y, 0), 1)))

    def __iter__(self) -> Iterator[Point]:
        return (point for trail in self._tracks.values() for point in trail)
