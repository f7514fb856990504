"""What is wrong with the times of a drive."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from edgeward_bench.drives.drive import Camera

GAP = 1.75
"""In usual intervals. One lost frame makes 2."""
ALLOW = "pass allow_gaps=True if it was recorded so"


def time_problems(camera: Camera, *, allow_gaps: bool) -> Iterator[str]:
    pairs = list(pairwise(camera.frames)) if camera.is_timed else []
    unordered = [(before, after) for before, after in pairs if after.time_ns <= before.time_ns]
    for before, after in unordered:
        yield (
            f"{camera.name}: timestamps are out of order: {after.name} is "
            f"{(before.time_ns - after.time_ns) / 1e6:g} ms before {before.name}, and must come after it"
        )
    if unordered or allow_gaps or not pairs:
        return
    usual = camera.interval_ms * 1e6
    for before, after in pairs:
        if (gap := after.time_ns - before.time_ns) > GAP * usual:
            yield (
                f"{camera.name}: {round(gap / usual) - 1} missing between {before.name} and {after.name}, which are "
                f"{gap / 1e6:g} ms apart where {usual / 1e6:g} is usual: {ALLOW}"
            )


def clock_problems(cameras: Sequence[Camera]) -> Iterator[str]:
    timed = [camera for camera in cameras if camera.is_timed and len(camera.frames) > 1]
    if timed:
        last = max(timed, key=lambda camera: camera.frames[0].time_ns)
        for camera in timed:
            if (apart := last.frames[0].time_ns - max(frame.time_ns for frame in camera.frames)) > 0:
                yield f"{camera.name} ends {apart / 1e9:g} s before {last.name} starts: give them times of one clock"
