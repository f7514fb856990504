"""The frames that a report shows, taken while the drive is still where it was."""

import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from edgeward_bench.replay.results import Replay, ReplayedFrame
from edgeward_bench.suite.results import Box, Picture
from edgeward_protocol.errors import EdgewardError
from edgeward_protocol.serving.calls import Result

LARGEST = (1280, 720)
MAX_BOXES = 100


def picture(replay: Replay, frame: ReplayedFrame, why: str, boxes: Iterable[Box], folder: Path) -> Picture:
    name = f"{frame.camera}/{frame.name}" if len(replay.drive.cameras) > 1 else frame.name
    shown = tuple(boxes)[:MAX_BOXES]
    try:
        image = replay.picture(frame).convert("RGB")
    except (EdgewardError, OSError, StopIteration):
        return Picture(frame=name, why=why, size=None, boxes=shown, file=None)
    size, file = image.size, folder / f"{secrets.token_hex(8)}.jpg"
    image.thumbnail(LARGEST)
    image.save(file, quality=80)
    return Picture(frame=name, why=why, size=size, boxes=shown, file=file.name)


def boxes_of(results: Iterable[Result], verdict: Any, sure: float = 0.3) -> list[Box]:
    return [
        Box(verdict=verdict, name=one.label, box=one.box, score=one.score)
        for one in results
        if one.box and one.score >= sure
    ]
