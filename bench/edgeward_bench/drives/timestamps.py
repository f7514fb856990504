"""Lists of times, one frame a line: KITTI's dates and seconds, or TUM's and EuRoC's time and file name."""

import re
from datetime import UTC, datetime
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

from edgeward_bench.drives.drive import Flawed
from edgeward_bench.drives.text import read_text
from edgeward_inference.tasks.pictures import PICTURE_SUFFIXES

_NS_PER = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_UNIT = re.compile(r"[\[(_ ](ms|us|ns|s)\b")
_LINE = re.compile(
    r"""["']?(?: (?P<date>\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d) (?P<fraction>\.\d{1,18})? (?P<zone>Z|[+-]\d\d:?\d\d)?
               | (?P<number>[+-]?\d{1,20}(?:\.\d{0,30})?(?:[eE][+-]?\d{1,2})?) )["']?
        (?: [\s,;]+ ["']?(?P<name>[^"',;]+)["']? )?""",
    re.VERBOSE,
)
_NAME_FIRST = re.compile(
    rf"""["']?(?P<name>[^"',;]+(?:{"|".join(map(re.escape, PICTURE_SUFFIXES))}))["']?[\s,;]+(?P<time>.+)""", re.I
)
LONGEST_INTERVAL_S = 10
"""Numbers further apart than this are more likely milliseconds than seconds."""


class Stamp(NamedTuple):
    line: int
    time_ns: int
    name: str | None
    is_bare: bool = False
    """A number that shows its unit in no way."""


def read_timestamps(path: Path) -> list[Stamp]:
    stamps: list[Stamp] = []
    problems, unit = [], None
    for number, text in enumerate(read_text(path).splitlines(), 1):
        line = text.strip().strip(",;").strip()
        is_header = not stamps and re.match(r"""["']?[^\W\d]""", line) and not _names_picture(line)
        if not line or line.startswith("#") or is_header:
            if not stamps and (found := _UNIT.search(line.lower())):
                unit = found[1]
        elif stamp := _stamp(number, line, unit):
            stamps.append(stamp)
        else:
            problems.append(
                f'line {number} is "{line[:60]}": write a time such as 12.25 or 2011-09-26 13:02:25.96, '
                "and at most a picture's name beside it"
            )
    gaps_s = [(after.time_ns - before.time_ns) / 1e9 for before, after in pairwise(stamps)]
    if gaps_s and unit is None and stamps[0].is_bare and (usual := median(gaps_s)) > LONGEST_INTERVAL_S:
        problems.append(
            f"as seconds, its frames are {usual:g} s apart: name the unit in a first line, as in `time [ms]`"
        )
    if problems or not stamps:
        raise Flawed(path, problems or ["it holds no time: write one on each line, before the picture's name if any"])
    return stamps


def _names_picture(line: str) -> bool:
    return any(suffix in line.lower() for suffix in PICTURE_SUFFIXES)


def _stamp(number: int, line: str, unit: str | None) -> Stamp | None:
    if turned := _NAME_FIRST.fullmatch(line):
        line = f"{turned['time']},{turned['name']}"
    found = _LINE.fullmatch(line)
    if not found or (found["name"] and not found["name"].lower().endswith(PICTURE_SUFFIXES)):
        return None
    name = re.split(r"[/\\]", found["name"])[-1] if found["name"] else None
    if found["number"]:
        value = Decimal(found["number"])
        return Stamp(number, int(value * _NS_PER[unit or _unit_of(value)]), name, value < 10**9)
    try:
        moment = datetime.fromisoformat(found["date"] + (found["zone"] or ""))
    except ValueError:
        return None
    # `datetime` would cut KITTI's nanoseconds off.
    seconds = int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()) + Decimal(found["fraction"] or 0)
    return Stamp(number, int(seconds * 10**9), name)


def _unit_of(value: Decimal) -> str:
    """A time since 1970 shows its unit by its size."""
    return "ns" if value > 10**17 else "us" if value > 10**14 else "ms" if value > 10**11 else "s"
