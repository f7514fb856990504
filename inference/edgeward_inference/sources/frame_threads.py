"""Decodes several frames of a video file at once, and loses no good frame where the file is damaged."""

from collections.abc import Callable, Iterator
from itertools import dropwhile, islice
from typing import cast

import av
from av.container import InputContainer

from edgeward_inference.sources.decoder import Decoder, configure_codec
from edgeward_inference.sources.frames import DamagedFrame, Frame

MAX_BACKLOG_BYTES = 64_000_000


class FrameThreadDecoder(Decoder):
    """Uses FFmpeg's frame threads until a packet fails, and then goes on from the last key frame on one thread.

    Frame threads report an error some packets late, so the wrong frames would be flagged, and at the end of a file the
    good frames around it would be lost. So the packets since the last key frame are kept. A file whose packets have no
    timestamps to find that frame by, or are too large to keep, goes to one thread as well.

    Args:
        stream: The file's video track.
        threads: How many frames are decoded at once.
        reopen: Opens the file again, since a codec's threads are fixed once it has started.
    """

    def __init__(self, stream: av.VideoStream, threads: int, reopen: Callable[[], InputContainer]) -> None:
        super().__init__(stream, is_live=False)
        self._codec.thread_type, self._codec.thread_count = "AUTO", threads
        self._reopen, self._is_threaded = reopen, True
        self._backlog: list[av.Packet[av.VideoStream]] = []
        self._backlog_bytes = 0
        self._key_s: float | None = None
        """The time of the backlog's key frame, or None while the backlog begins where the file does."""
        self._yielded = 0
        """How many frames have been yielded from there on."""

    def decode(self, packet: "av.Packet[av.VideoStream]") -> Iterator[Frame | DamagedFrame]:
        if not self._is_threaded:
            yield from super().decode(packet)
            return
        self._backlog.append(packet)
        self._backlog_bytes += packet.size
        if self._backlog_bytes > MAX_BACKLOG_BYTES or (packet.size and packet.pts is None):
            yield from self._resume_on_one_thread()
            return
        for frame in super().decode(packet):
            yield from self._resume_on_one_thread() if isinstance(frame, DamagedFrame) else (frame,)
        # The empty packet at the end drains the decoder. PyAV ends that silently at an error after the first frame.
        if self._is_threaded and not packet.size and self._yielded < self._frames_in_backlog():
            yield from self._resume_on_one_thread()

    def _frames_in_backlog(self) -> int:
        """Count the frames that the backlog should give from its key frame on, so without leading frames."""
        stamps = [packet.pts for packet in self._backlog if packet.pts is not None and not packet.is_discard]
        return sum(stamp >= stamps[0] for stamp in stamps)

    def _frame_of(self, frame: av.VideoFrame) -> Frame:
        result = super()._frame_of(frame)
        if self._is_threaded:
            if frame.key_frame:
                self._trim_backlog(frame.pts, result.stream_time_s)
            self._yielded += 1
        return result

    def _trim_backlog(self, key_stamp: int | None, key_s: float) -> None:
        for place, packet in enumerate(self._backlog):
            if place and packet.is_keyframe and packet.pts == key_stamp:
                del self._backlog[:place]
                self._backlog_bytes, self._key_s, self._yielded = sum(one.size for one in self._backlog), key_s, 0
                return

    def _resume_on_one_thread(self) -> Iterator[Frame | DamagedFrame]:
        """Decode the backlog again, and return what follows the frames that were yielded."""
        backlog, self._backlog, self._is_threaded = self._backlog, [], False
        stream = cast("av.VideoStream", self._reopen().streams[self.stream.index])
        self._codec, self._is_patched = configure_codec(stream), False
        self._damaged_stamps.clear()
        frames = (frame for packet in backlog for frame in self.decode(packet))
        return islice(dropwhile(self._is_leading, frames), self._yielded, None)

    def _is_leading(self, frame: Frame | DamagedFrame) -> bool:
        """Whether a frame is a leading one of an open group of pictures, which builds on the group before."""
        return self._key_s is not None and not (isinstance(frame, Frame) and frame.stream_time_s >= self._key_s)
