"""Sums up the capacity of any number of devices in a few lines."""

from collections.abc import Iterable
from itertools import chain

from edgeward_protocol.api.capacity import Capacity
from edgeward_protocol.quantities import counted

DEVICES_SHOWN = 3


def summarise_capacity(estimates: Iterable[Capacity | None]) -> list[str]:
    """Return a heading for each verdict, with the fullest devices, and then the assumptions and the ways out."""
    devices = sorted({one.device: one for one in estimates if one}.values(), key=fullness, reverse=True)
    lines, shown = [], []
    for verdict, heading, limit in (
        ("overloaded", "warning: {} cannot carry {} cameras", DEVICES_SHOWN),
        ("unknown", "It is not known whether {} can carry {} cameras", DEVICES_SHOWN),
        ("fits", "{} can carry {} cameras", 1),
    ):
        if own := [one for one in devices if one.verdict == verdict]:
            lines.append(heading.format(counted(len(own)), "its" if len(own) == 1 else "their") + ":")
            lines += [f"  {one.device}{' (simulated)' * one.simulated}: {one.reason}" for one in own[:limit]]
            lines += [f"  and {len(own) - limit:,} more"] if own[limit:] else []
            shown += own[:limit]
            lines += [f"  Ways out: {'; '.join(own[0].advice)}."] if own[0].advice else []
    assumed = dict.fromkeys(chain.from_iterable(one.assumptions for one in shown))
    return lines + [f"Assumed: {text}." for text in assumed]


def fullness(capacity: Capacity) -> float:
    """Return the least that is needed of the scarcest resource, as a share of what is available."""
    return max((one.least / one.available for one in capacity.loads), default=0)
