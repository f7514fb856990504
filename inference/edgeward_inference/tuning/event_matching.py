"""Compares the scene events of two runs on the same footage."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

TOLERANCE_S = 2.0
"""Between the same event in two runs. With fewer frames it is confirmed later, or only once its track ends."""


class TimedEvent(NamedTuple):
    """A crossing of a line, or an entry to or exit from a zone."""

    time_s: float
    what: tuple[str, str]
    """The name of the line and the direction, or the name of the zone and nothing."""
    label: str
    is_exit: bool = False
    """Its time is then when the object was last in the zone."""


class Difference(NamedTuple):
    """How a run's events differ from the reference."""

    missed: int
    extra: int
    reclassified: int


def compare_events(
    reference: Sequence[TimedEvent], found: Sequence[TimedEvent], span: tuple[float, float]
) -> Difference:
    """Pair the events of each line, direction and zone by time, so that a missed one and an extra one do not cancel.

    Near either end of `span`, the time that both runs saw, an event may lack its partner by chance. It is no loss.
    Exits from a zone decide its occupancy and dwell times, but a visit that differs at both ends counts only once.
    """
    missed = extra = reclassified = 0
    for what in {one.what for one in (*reference, *found)}:
        entries, exits = (_pair(reference, found, (what, is_exit), span) for is_exit in (False, True))
        missed += max(entries.missed, exits.missed)
        extra += max(entries.extra, exits.extra)
        reclassified += entries.reclassified
    return Difference(missed, extra, reclassified)


def count_events(events: Sequence[TimedEvent], span: tuple[float, float]) -> int:
    """Return how many crossings and entries can be judged within a span."""
    return sum(_is_inside(one, span) for one in events if not one.is_exit)


def _pair(
    reference: Sequence[TimedEvent],
    found: Sequence[TimedEvent],
    kind: tuple[tuple[str, str], bool],
    span: tuple[float, float],
) -> Difference:
    """Compare the events of one kind, which is their `what` and `is_exit`."""
    wanted, left = (sorted(one for one in run if (one.what, one.is_exit) == kind) for run in (reference, found))
    missed = extra = 0
    before, after = Counter[str](), Counter[str]()
    for one in wanted:
        while left and left[0].time_s < one.time_s - TOLERANCE_S:
            extra += _is_inside(left.pop(0), span)
        if left and left[0].time_s <= one.time_s + TOLERANCE_S:
            before[one.label] += 1
            after[left.pop(0).label] += 1
        else:
            missed += _is_inside(one, span)
    return Difference(missed, extra + sum(_is_inside(one, span) for one in left), sum((before - after).values()))


def _is_inside(event: TimedEvent, span: tuple[float, float]) -> bool:
    """Say whether an event is far enough from the ends of the footage to be judged."""
    return span[0] + TOLERANCE_S <= event.time_s <= span[1] - TOLERANCE_S
