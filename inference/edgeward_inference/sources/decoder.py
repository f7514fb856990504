"""Decodes the packets of a video track, and flags the frames that are damaged."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress

import av
from av.video.frame import PictureType
from av.video.reformatter import VideoReformatter

from edgeward_inference.sources.clips import ClipSource
from edgeward_inference.sources.display import as_displayed
from edgeward_inference.sources.frames import DamagedFrame, Frame
from edgeward_inference.sources.hardware_decoding import decoder_name
from edgeward_inference.sources.stream_meter import StreamMeter
from edgeward_protocol.errors import Unreachable

Turn = Callable[[], AbstractContextManager[object]]

_DECODING_TIMES_ONLY = ("avi", "asf")
"""These store no presentation times, and those that FFmpeg makes up for H.264 with B-frames are out of order."""


class GpuFailed(Unreachable):
    """The GPU's driver accepted the stream, and then gave no frame."""


class Decoder:
    """Decodes one track, and follows damage from a packet to its frame and on to the frames that build on that."""

    def __init__(
        self,
        stream: av.VideoStream,
        *,
        is_live: bool,
        meter: StreamMeter | None = None,
        turn: Turn = nullcontext,
    ) -> None:
        self._meter, self._turn = meter, turn
        self.stream, self._codec, self._is_live = stream, configure_codec(stream), is_live
        self._scaler = VideoReformatter()
        self._damaged_stamps: deque[int | None] = deque(maxlen=64)
        self._has_decoded = self._is_patched = False
        self._start_s: float | None = None
        self._has_dts_only = stream.container.format.name in _DECODING_TIMES_ONLY
        self._next_stamp: int | None = None
        self.last_frame_s, self.end_s = time.monotonic(), 0.0
        self._clips: ClipSource | None = None
        self._is_holding = False
        self._intra_stamp: int | None = None
        """Of the last frame, if that is coded without reference to others."""

    def hold(self, packet: "av.Packet[av.VideoStream] | None") -> None:
        """Keep a packet for clips, or with None stop doing so. A codec that MP4 cannot hold gives no clips."""
        if packet is not None and not self._is_holding:
            with suppress(ValueError, av.error.FFmpegError):
                self._clips = ClipSource(self.stream)
        self._is_holding = packet is not None
        if self._clips and packet is not None:
            self._clips.add(packet)
        elif self._clips:
            self._clips.buffer.end()
            self._clips = None

    def decode(self, packet: "av.Packet[av.VideoStream]") -> Iterator[Frame | DamagedFrame]:
        codec = self._codec
        # A camera's stream may begin anywhere, and what comes before its first key frame is no damage.
        is_joining = self._is_live and not self._has_decoded and not packet.is_keyframe
        if packet.is_corrupt or (not self._is_live and _has_zeroed_part(packet, codec)):
            self._damaged_stamps.append(packet.pts)
        started_s = time.thread_time()
        try:
            with self._turn():
                decoded = codec.decode(packet)
        except av.error.FFmpegError as error:
            if is_joining:
                return
            if codec.is_hwaccel and not self._has_decoded:
                raise GpuFailed(f"the GPU cannot decode it ({error.strerror}), so the CPU takes over") from None
            self._is_patched = True
            if codec.name == "hevc":
                # It still gives the frame later, without a flag, and that may be a key frame.
                self._damaged_stamps.append(packet.pts)
            yield DamagedFrame(f"a frame is damaged: {error.strerror}")
            return
        if self._meter:
            self._meter.note_decoding(time.thread_time() - started_s, is_key=packet.is_keyframe)
        yield from (self._frame_of(frame) for frame in decoded if not (is_joining and frame.is_corrupt))

    def jump(self, *, is_back: bool) -> None:
        """Prepare for a key frame that does not follow on from the last packet."""
        # H.264 goes forward without this, which would cost it all its tables.
        if is_back or self._codec.name != "h264":
            self._codec.flush_buffers()

    def is_entry_point(self, packet: "av.Packet[av.VideoStream]") -> bool:
        """Whether the packet just decoded gave an intra frame at once. With B-frames or intra refresh, none does."""
        is_in_order = self._codec.name in ("h264", "hevc") and not self._codec.has_b_frames
        return is_in_order and packet.pts is not None and packet.pts == self._intra_stamp

    def _frame_of(self, frame: av.VideoFrame) -> Frame:
        self._intra_stamp = frame.pts if frame.pict_type == PictureType.I else None
        self.last_frame_s, self._has_decoded = time.monotonic(), True
        self.end_s = max(self.end_s, (frame.time or 0) + float((frame.duration or 0) * (frame.time_base or 0)))
        if is_damaged := frame.pts in self._damaged_stamps:
            self._damaged_stamps.remove(frame.pts)
        self._is_patched = frame.is_corrupt or is_damaged or (self._is_patched and not frame.key_frame)
        time_s = self._time_of(frame)
        # MPEG-TS counts from wherever the recorder's clock stood.
        self._start_s = time_s if self._start_s is None else self._start_s
        position_s = None if self._is_live or time_s is None else time_s - (self._start_s or 0)
        name = decoder_name(self._codec, frame)
        pixels = as_displayed(frame, self.stream.sample_aspect_ratio, self._scaler)
        clips = self._clips
        stream_time_s = ((clips and clips.buffer.latest_s) or 0.0) if time_s is None else time_s
        return Frame(pixels, name, position_s, is_patched=self._is_patched, clips=clips, stream_time_s=stream_time_s)

    def _time_of(self, frame: av.VideoFrame) -> float | None:
        """Return a frame's time in seconds. One without a stamp follows on from the one before."""
        stamp = frame.dts if self._has_dts_only else frame.pts
        if stamp is None:
            stamp = self._next_stamp
        if stamp is None or not self.stream.time_base:
            return None
        self._next_stamp = stamp + (frame.duration or 0)
        return float(stamp * self.stream.time_base)


def configure_codec(stream: av.VideoStream) -> av.VideoCodecContext:
    """Return a track's codec, set up to report damage."""
    codec = stream.codec_context
    # With slice threads, the H.264 decoder would neither report damage nor conceal it.
    codec.thread_count = 1
    if codec.name == "hevc":
        # Otherwise this decoder keeps errors to itself, and silently drops the frames that lack a reference.
        codec.options = {"err_detect": "explode+crccheck", "flags": "+output_corrupt"}
    return codec


def _has_zeroed_part(packet: "av.Packet[av.VideoStream]", codec: av.VideoCodecContext) -> bool:
    """Find a lost sector in H.265 from MP4 or Matroska, where zeros never run on. The decoder takes them for data."""
    return codec.name == "hevc" and (codec.extradata or b"")[:1] == b"\1" and bytes(16) in bytes(packet)
