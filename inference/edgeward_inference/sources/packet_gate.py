"""Leaves a camera's packets undecoded while its scene is still, and catches up on them when something moves."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, Protocol

import av

from edgeward_inference.sources.frames import DamagedFrame, Frame
from edgeward_inference.sources.packet_sizes import PacketSizes

LONGEST_GROUP_S = 4.5
"""Key frames must come often enough for camera health, and for the time between two to count as watched."""
OVERDUE_PACKETS, OVERDUE_S = 5, 1.0
"""A group that outgrows the last by either is decoded after all. The time allows for the network's jitter."""
MAX_PACKETS, MAX_BYTES = 600, 4_000_000
"""Of a group of pictures that is held, with its key frame."""
CALM_PACKETS = 12
"""After the sizes have shown motion, so many usual ones must pass before packets are held again."""
LATE_HOLD_S = 2.5
"""A scene that comes to rest within a group is held for at most this long, since no frame announced that pause."""
MISSED_CHANGES = 3
"""If a group had so many rapid changes and no packet showed them, sizes are not trusted for `DISTRUST_S`."""
DISTRUST_S = 600.0


class MotionWatcher(Protocol):
    """Judges the decoded frames of one camera, for all the sources that share it."""

    def still_share(self) -> float:
        """Return the least share of the picture whose change matters, or 0 if every frame is needed now."""

    def has_changed(self, frame: Frame) -> bool:
        """Say whether a frame differs from those before by that share, without taking it."""

    def changes(self) -> int:
        """Return a number that grows with each rapid change. A slow one lasts, so the next key frame shows it."""

    def count_still(self, frames: int) -> None:
        """Count frames that will never be decoded."""


class PacketDecoder(Protocol):
    """The decoder of one video track."""

    def decode(self, packet: "av.Packet[av.VideoStream]") -> Iterator[Frame | DamagedFrame]:
        """Yield the frames that a packet completes."""

    def jump(self, *, is_back: bool) -> None:
        """Prepare for a key frame that does not follow on from the last packet."""

    def is_entry_point(self, packet: "av.Packet[av.VideoStream]") -> bool:
        """Whether the packet just decoded gave its frame at once, and needed no earlier one."""


class _Arrival(NamedTuple):
    packet: "av.Packet[av.VideoStream]"
    time_s: float
    """When it came, by the monotonic clock."""


class PacketGate:
    """Holds a still scene's packets undecoded until the next key frame, so that it decodes little but those.

    They are decoded late if their sizes show motion, if the next key frame differs, or if the watcher asks for frames.
    Otherwise they are discarded. A stream whose sizes would not show motion is decoded in full.
    """

    def __init__(self, decoder: PacketDecoder, watcher: MotionWatcher) -> None:
        self._decoder, self._watcher, self._usual = decoder, watcher, PacketSizes()
        self._group: list[_Arrival] = []
        """The packets from the last key frame on, if they may be held."""
        self._decoded = 0
        """How many of them have been decoded. The rest are held."""
        self._key_size = 0, 0
        self._sizes: list[int] = []
        """Of the group under way. Empty if it is of no use, since it is damaged, too large, or lacks its start."""
        self._began_s, self._group_s, self._trusted_s = -math.inf, math.inf, -math.inf
        self._hold_from_s = math.inf
        self._was_still = self._has_gap = False
        self._motion_at: int | None = None
        """The last place in the group under way at which the sizes showed motion."""
        self._changes = self._group_packets = 0
        self._last: tuple[float | None, float] = None, 0.0
        """The stamp and the time of the last packet."""
        self._is_behind = False

    @property
    def is_holding(self) -> bool:
        return len(self._group) > self._decoded

    def note_pause(self) -> None:
        """Say that the reader has paused, so that the next packets will have piled up."""
        self._is_behind = True

    def skip(self, packet: "av.Packet[av.VideoStream]") -> None:
        """Give up decoding the group under way, since this packet of it and all that follow are being left out.

        Their sizes are still learned. Cameras that start together may be more than the device can decode in full, and
        would otherwise never get to the point at which they need not be.
        """
        self._drop_held()
        self._is_behind, self._has_gap = False, True
        if packet.is_keyframe:
            self._sizes = []
        self._measure(packet)

    def feed(
        self, packet: "av.Packet[av.VideoStream]", stamp_s: float | None, now_s: float, *, has_waited: bool
    ) -> Iterator[Frame | DamagedFrame]:
        """Take the next packet, and yield the frames that are to be seen now, in their order.

        Args:
            packet: One compressed frame.
            stamp_s: Its time by the stream's clock, if it has one.
            now_s: The monotonic clock.
            has_waited: Whether the read found nothing piled up in the connection.
        """
        arrival = _Arrival(packet, self._arrival_s(stamp_s, now_s, has_waited=has_waited))
        if packet.is_keyframe:
            yield from self._begin_group(arrival)
            return
        is_usual = self._measure(packet)
        may_hold = bool(self._group and self._sizes) and not self._is_overdue(arrival.time_s)
        if may_hold and is_usual and arrival.time_s >= self._hold_from_s:
            self._group.append(arrival)
            return
        yield from self._catch_up()
        yield from self._decode(arrival)
        if may_hold:
            self._group.append(arrival)
            self._decoded, self._hold_from_s = len(self._group), self._began_s + self._group_s - LATE_HOLD_S
        else:
            self._drop_held()

    def _is_overdue(self, time_s: float) -> bool:
        is_long = len(self._sizes) > self._group_packets + OVERDUE_PACKETS
        return is_long or time_s > self._began_s + self._group_s + OVERDUE_S

    def _arrival_s(self, stamp_s: float | None, now_s: float, *, has_waited: bool) -> float:
        """Packets that piled up during a catch-up are read all at once, so their times come from their stamps."""
        last_stamp_s, last_s = self._last
        time_s = now_s
        if self._is_behind and not has_waited and stamp_s is not None and last_stamp_s is not None:
            time_s = min(now_s, last_s + stamp_s - last_stamp_s) if stamp_s > last_stamp_s else now_s
        self._last, self._is_behind = (stamp_s, time_s), time_s < now_s
        return time_s

    def _measure(self, packet: "av.Packet[av.VideoStream]") -> bool:
        """Add a packet to the group under way, and return whether nothing speaks for decoding it."""
        if not self._sizes:
            return False
        self._sizes.append(packet.size)
        if packet.is_corrupt or not packet.size or len(self._sizes) > MAX_PACKETS or sum(self._sizes) > MAX_BYTES:
            self._sizes = []
            return False
        share = self._watcher.still_share()
        self._was_still = self._was_still and share > 0
        if self._usual.shows_motion(self._sizes):
            self._motion_at = len(self._sizes)
        is_calm = self._motion_at is None or len(self._sizes) > self._motion_at + CALM_PACKETS
        return is_calm and self._usual.can_show(share)

    def _begin_group(self, key: _Arrival) -> Iterator[Frame | DamagedFrame]:
        if self.is_holding:
            self._decoder.jump(is_back=False)
        frames = list(self._decode(key))
        frame = self._entry_frame(key, frames)
        # After a change of size, the decoder may no longer have the parameters of the earlier group.
        if self.is_holding and (not frame or (frame.size == self._key_size and self._watcher.has_changed(frame))):
            self._decoder.jump(is_back=True)
            for seen in self._group[: self._decoded]:
                list(self._decoder.decode(seen.packet))
            self._was_still = False
            yield from self._catch_up()
            frames = list(self._decode(key))
            frame = self._entry_frame(key, frames)
        if self._has_gap:
            self._was_still = self._was_still and frame is not None and not self._watcher.has_changed(frame)
        self._drop_held()
        self._end_group(key.time_s)
        share = self._watcher.still_share()
        self._sizes, self._began_s, self._has_gap = [key.packet.size], key.time_s, False
        self._was_still, self._motion_at, self._changes = share > 0, None, self._watcher.changes()
        if frame and self._group_s <= LONGEST_GROUP_S and key.time_s >= self._trusted_s and self._usual.can_show(1):
            self._group, self._decoded, self._key_size, self._hold_from_s = [key], 1, frame.size, math.inf
            if self._usual.can_show(share):
                frames, self._hold_from_s = [replace(frame, pause_s=self._group_s)], -math.inf
        yield from frames

    def _end_group(self, time_s: float) -> None:
        self._group_s = time_s - self._began_s if self._sizes else math.inf
        self._group_packets = len(self._sizes)
        if not self._sizes:
            return
        has_moved = self._watcher.changes() >= self._changes + MISSED_CHANGES
        if self._was_still:
            self._usual.learn(self._sizes)
        elif has_moved and self._usual.can_show(1) and self._motion_at is None:
            self._trusted_s = time_s + DISTRUST_S

    def _entry_frame(self, key: _Arrival, frames: list[Frame | DamagedFrame]) -> Frame | None:
        """Return a key packet's frame, if that is sound and decoding can start there."""
        frame = frames[0] if len(frames) == 1 else None
        if isinstance(frame, Frame) and not frame.is_patched and self._decoder.is_entry_point(key.packet):
            return frame
        return None

    def _catch_up(self) -> Iterator[Frame | DamagedFrame]:
        held, self._decoded = self._group[self._decoded :], len(self._group)
        self._is_behind = self._is_behind or bool(held)
        for arrival in held:
            yield from self._decode(arrival)

    def _drop_held(self) -> None:
        if self.is_holding:
            self._watcher.count_still(len(self._group) - self._decoded)
        self._group, self._decoded = [], 0

    def _decode(self, arrival: _Arrival) -> Iterator[Frame | DamagedFrame]:
        for frame in self._decoder.decode(arrival.packet):
            if self._is_behind and isinstance(frame, Frame):
                late_s = frame.uptime_s - arrival.time_s
                yield replace(frame, time=frame.time - late_s, late_s=late_s)
            else:
                yield frame
