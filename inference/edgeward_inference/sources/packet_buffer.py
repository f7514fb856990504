"""Holds the last seconds of a stream's packets, undecoded, and hands out runs of them that begin at a key frame."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

KEEP_S = 12.0
MAX_BYTES = 32_000_000
"""Of the buffer, and of one run."""
EARLY_S = 1.0
"""A run may be asked for this long before its first packet comes, since another stream may be ahead of this one."""
MAX_STEP_S = 10.0
"""A longer step between two packets, or a step back of over a second, is a jump of the stream's clock."""


class HeldPacket(NamedTuple):
    """One compressed frame."""

    data: bytes
    time_s: float
    """When it is shown, by the stream's clock. Packets come in the order of decoding, which may differ."""
    is_key: bool


@dataclass
class _Run:
    packets: list[HeldPacket]
    size: int
    until_s: float
    on_complete: Callable[[Sequence[HeldPacket]], None]


class PacketBuffer:
    """The latest groups of pictures of one stream. One thread adds, and any may cut."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._groups: deque[list[HeldPacket]] = deque()
        self._size = 0
        self._runs: list[_Run] = []
        self._has_ended = False
        self.latest_s: float | None = None

    def add(self, packet: HeldPacket) -> None:
        with self._lock:
            if self.latest_s is not None and not -1 < packet.time_s - self.latest_s < MAX_STEP_S:
                self._complete(self._runs)
                self._groups, self._size = deque(), 0
            self.latest_s = packet.time_s
            for run in self._runs:
                run.packets.append(packet)
                run.size += len(packet.data)
            self._complete([run for run in self._runs if packet.time_s >= run.until_s or run.size > MAX_BYTES])
            if packet.is_key:
                self._groups.append([])
            if self._groups:
                self._groups[-1].append(packet)
                self._size += len(packet.data)
            groups = self._groups
            while self._size > MAX_BYTES or (len(groups) > 1 and groups[1][0].time_s <= packet.time_s - KEEP_S):
                self._size -= sum(len(one.data) for one in groups.popleft())

    def cut(self, from_s: float, until_s: float, on_complete: Callable[[Sequence[HeldPacket]], None]) -> bool:
        """Collect the packets from the last key frame before `from_s`, or else the oldest, up to `until_s`.

        `on_complete` is called once they are all there or the stream ends, and must not wait. Returns False, and never
        calls it, if the buffer holds nothing of that time.
        """
        with self._lock:
            first = max((n for n, group in enumerate(self._groups) if group[0].time_s <= from_s), default=0)
            packets = [one for group in list(self._groups)[first:] for one in group]
            if not packets or packets[0].time_s > until_s or packets[-1].time_s < from_s - EARLY_S:
                return False
            last = next((n for n, one in enumerate(packets) if one.time_s >= until_s), None)
            if last is not None or self._has_ended:
                on_complete(packets if last is None else packets[: last + 1])
            else:
                self._runs.append(_Run(packets, sum(len(one.data) for one in packets), until_s, on_complete))
            return True

    def end(self) -> None:
        """Say that no packet will follow, which completes every run."""
        with self._lock:
            self._has_ended = True
            self._complete(self._runs)

    def _complete(self, runs: list[_Run]) -> None:
        self._runs = [run for run in self._runs if not any(run is one for one in runs)]
        for run in runs:
            run.on_complete(run.packets)
