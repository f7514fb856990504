"""Compares the scene events of two runs on the same footage."""

from collections.abc import Sequence
from typing import NamedTuple

TOLERANCE_S = 2.0
"""Between the same event in two runs. With fewer frames it is confirmed later, or only once its track ends."""


class TimedEvent(NamedTuple):
    """A crossing of a line or an entry to a zone."""

    time_s: float
    what: tuple[str, str]
    """The name of the line and the direction, or the name of the zone and nothing."""
    label: str


class Difference(NamedTuple):
    """How a run's events differ from the reference."""

    missed: int
    extra: int
    reclassified: int

    @property
    def loss(self) -> int:
        return self.missed + self.extra


def compare_events(
    reference: Sequence[TimedEvent], found: Sequence[TimedEvent], span: tuple[float, float]
) -> Difference:
    """Pair the events of each line, direction and zone by time, so that a missed one and an extra one do not cancel.

    Near either end of `span`, the time that both runs saw, an event may lack its partner by chance. It is no loss.
    """
    missed = extra = reclassified = 0
    for what in {one.what for one in (*reference, *found)}:
        wanted, left = (sorted(one for one in events if one.what == what) for events in (reference, found))
        labels = list[tuple[str, str]]()
        for one in wanted:
            while left and left[0].time_s < one.time_s - TOLERANCE_S:
                extra += is_inside(left.pop(0), span)
            if left and left[0].time_s <= one.time_s + TOLERANCE_S:
                labels.append((one.label, left.pop(0).label))
            else:
                missed += is_inside(one, span)
        extra += sum(is_inside(one, span) for one in left)
        before, after = ([pair[side] for pair in labels] for side in (0, 1))
        reclassified += sum(max(0, before.count(label) - after.count(label)) for label in set(before))
    return Difference(missed, extra, reclassified)


def is_inside(event: TimedEvent, span: tuple[float, float]) -> bool:
    """Say whether an event is far enough from the ends of the footage to be judged."""
    return span[0] + TOLERANCE_S <= event.time_s <= span[1] - TOLERANCE_S
