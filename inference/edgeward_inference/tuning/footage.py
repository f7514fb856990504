"""Records a camera without decoding it, and plays that or a video file as the pipeline would take the camera."""

import math
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import IO

import av
from av.container import InputContainer, OutputContainer

from edgeward_inference.pipeline.frame_store import FREE_BYTES
from edgeward_inference.sources.container import open_video
from edgeward_inference.sources.decoder import Decoder
from edgeward_inference.sources.frames import Frame, is_picture
from edgeward_inference.sources.packet_buffer import MAX_STEP_S
from edgeward_inference.sources.packet_gate import MotionWatcher, PacketGate
from edgeward_inference.sources.video import NO_FRAME_S, read_packets
from edgeward_protocol.errors import BadInput, TooLarge, Unreachable
from edgeward_protocol.source_urls import path_of

_TICKS = 1000
_LEAD_S = 1.0
"""Before the first frame of a recording, so that no stamp is negative."""


@dataclass(frozen=True)
class Footage:
    """Video of one stream. Its times count from its first frame, plus `start_s`."""

    open: Callable[[], AbstractContextManager[InputContainer]]
    seconds: float
    """The most that is played."""
    start_s: float = 0.0
    """On a clock that the streams of one camera share."""
    note: str = ""
    """Why there is less of it than was asked for."""

    def frames(self, watcher: MotionWatcher | None = None) -> Iterator[tuple[float, Frame]]:
        """Yield frames with their times. With a watcher, a still scene gives only its key frames."""
        with self.open() as container:
            stream, first_s = container.streams.video[0], None
            decoder = Decoder(stream, is_live=True)
            gate = watcher and PacketGate(decoder, watcher)
            # A file that is cut off or damaged is good up to there.
            with suppress(av.error.FFmpegError):
                for packet, stamp_s in _stamped(container.demux(stream), float(stream.time_base or 0)):
                    decoded = gate.feed(packet, stamp_s, stamp_s, has_waited=True) if gate else decoder.decode(packet)
                    for frame in (one for one in decoded if isinstance(one, Frame)):
                        first_s = frame.stream_time_s if first_s is None else first_s
                        if frame.stream_time_s - first_s > self.seconds:
                            return
                        yield self.start_s + frame.stream_time_s - first_s, frame


def _stamped(
    packets: Iterator["av.Packet[av.VideoStream]"], tick_s: float
) -> Iterator[tuple["av.Packet[av.VideoStream]", float]]:
    """Yield packets with their times. Where those start again, as in files that were joined, they are moved on."""
    shift, latest, stamp_s = 0, None, 0.0
    for packet in packets:
        if packet.pts is not None:
            if latest is not None and packet.is_keyframe and packet.pts + shift <= latest:
                shift = latest + 1 - packet.pts
            packet.pts = stamp = packet.pts + shift
            packet.dts = None if packet.dts is None else packet.dts + shift
            latest, stamp_s = max(stamp, stamp if latest is None else latest), stamp * tick_s
        elif packet.size:
            raise BadInput("the footage has no timestamps: put it in an MP4 or Matroska file")
        yield packet, stamp_s


def video_file(url: str, seconds: float) -> Footage:
    path = Path(path_of(url))
    if not path.is_file() or is_picture(path):
        raise BadInput(f"the footage must be a video file on the device, and {str(path)[:200]} is none")
    return Footage(lambda: open_video(url, None, None), seconds)


def record(url: str, certificate: str | None, seconds: float, folder: Path, name: str = "camera") -> Footage:
    """Record a camera from its next key frame on, into a file that has no name and so ends with this process.

    If the connection breaks, what came before is kept. `name` is for the note which says so.
    """
    file, note = tempfile.TemporaryFile(dir=folder), ""  # noqa: SIM115
    with closing(read_packets(url, certificate)) as packets, av.open(file, "w", format="matroska") as container:
        recording, began_s = _Recording(container), time.monotonic()
        try:
            for packet in packets:
                if packet.is_keyframe and shutil.disk_usage(folder).free < 2 * FREE_BYTES:
                    raise TooLarge(f"the device's disk is full after {recording.seconds:.0f} s: give a shorter --for")
                recording.add(packet, time.monotonic())
                if recording.seconds >= seconds or time.monotonic() > began_s + seconds + NO_FRAME_S:
                    break
        except Unreachable as error:
            if recording.seconds < _LEAD_S:
                raise
            note = f"the recording of the {name} ended after {recording.seconds:.0f} of {seconds:g} s: {error}"[:200]
        if not recording.seconds:
            raise Unreachable("the camera sent no key frame")
    return Footage(lambda: _reopen(file), seconds, recording.start_s, note)


def _reopen(file: IO[bytes]) -> InputContainer:
    file.seek(0)
    return av.open(file, "r", format="matroska")


class _Recording:
    """Writes a camera's packets with stamps that start at 0, and that go on across a jump of the camera's clock."""

    def __init__(self, container: OutputContainer) -> None:
        self._container = container
        self._stream: av.VideoStream | None = None
        self._count, self._offset_s, self._arrived_s = 0, 0.0, 0.0
        self.seconds = 0.0
        self.start_s = math.inf
        """When the first packet would have come, had it been as quick as the quickest."""

    def add(self, packet: "av.Packet[av.VideoStream]", now_s: float) -> None:
        if not packet.size or not (self._stream or packet.is_keyframe):
            return
        stamp_s = now_s if packet.pts is None else float(packet.pts * (packet.time_base or 0))
        if self._stream is None:
            self._stream = self._container.add_stream_from_template(packet.stream, opaque=True)
            self._offset_s = -stamp_s
        elif not -_LEAD_S < stamp_s + self._offset_s - self.seconds < MAX_STEP_S:
            self._offset_s = self.seconds + now_s - self._arrived_s - stamp_s
        time_s = stamp_s + self._offset_s
        self.seconds, self.start_s, self._arrived_s = (
            max(self.seconds, time_s),
            min(self.start_s, now_s - time_s),
            now_s,
        )
        packet.stream, packet.time_base, packet.duration = self._stream, Fraction(1, _TICKS), 0
        # Matroska keeps only the time at which a frame is shown. The other just has to grow, and be no later.
        packet.pts, packet.dts = max(self._count, round((time_s + _LEAD_S) * _TICKS)), self._count
        self._count += 1
        self._container.mux(packet)
