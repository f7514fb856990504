"""Decodes a camera or a video file into the frames that a player would show, and flags the damaged ones."""

import math
import re
import struct
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from fractions import Fraction
from functools import partial
from typing import cast

import av
from av.container import InputContainer
from av.sidedata.sidedata import SideDataContainer
from av.video.frame import PictureType
from av.video.reformatter import VideoReformatter
from PIL import Image

from edgeward_inference.sources.clips import ClipSource
from edgeward_inference.sources.container import MAX_PIXELS, STALL_S, open_video, translate_error
from edgeward_inference.sources.frames import DamagedFrame, Frame
from edgeward_inference.sources.hardware_decoding import decoder_name
from edgeward_inference.sources.packet_gate import MotionWatcher, PacketGate
from edgeward_inference.sources.scaling import deinterleave, scale
from edgeward_inference.sources.stream_meter import StreamMeter
from edgeward_protocol.errors import Unreachable
from edgeward_protocol.source_urls import SourceKind, kind_of

Turn = Callable[[], AbstractContextManager[object]]

MAX_LAG_S = 1.0
WAITED_S = 0.01
"""A read that took this long found nothing piled up."""
STILL_POLL_S = 0.2
"""Between two reads of a still scene. Waking for each packet would cost more than reading it."""
CLOCK_DRIFT = 0.001
MAX_REORDER_S, MAX_STEP_S = 0.5, 5.0

_BT709, _UNSPECIFIED = 1, 2
_SD_HEIGHT = 576
"""Above it, SDL and so ffplay take video without a colour tag for BT.709."""
_LEAST_STRETCH, _MOST_STRETCH = 1.01, 4

NO_FRAME_S = 30.0
"""Longer than cameras leave between two key frames."""
POLL_S = 0.004
CUT_OFF_S = 0.5
SILENT_TRACK_S = 1.0


class LagLimiter:
    """Bounds a camera's delay where decoding cannot keep up, and packets would pile up in the connection."""

    def __init__(self) -> None:
        self._least = math.inf
        self._last_s = 0.0
        self._stamp_s: float | None = None
        self._is_skipping = False

    def should_skip(self, stamp_s: float, now_s: float, waited_s: float, *, is_key: bool) -> bool:
        """Whether to leave a packet undecoded. Once late, all are skipped up to a key frame that is on time."""
        delay = now_s - stamp_s
        if self._stamp_s is not None and not -MAX_REORDER_S < stamp_s - self._stamp_s < MAX_STEP_S:
            # The camera's clock has jumped, which says nothing about the delay.
            self._least -= stamp_s - self._stamp_s
        self._stamp_s = stamp_s
        self._least = min(delay, self._least + CLOCK_DRIFT * (now_s - self._last_s))
        self._last_s = now_s
        if waited_s >= WAITED_S:
            # The delay is the camera's or the network's, and skipping would not cure it. No more than the wait is
            # excused, since a read also takes this long on a processor that is overloaded.
            self._least = min(delay, self._least + waited_s)
        is_late = delay - self._least > MAX_LAG_S
        self._is_skipping = is_late or (self._is_skipping and not is_key)
        return self._is_skipping

    def excuse(self, seconds: float) -> None:
        """Allow for time that went into held packets. The allowance shrinks as the delay does."""
        self._least += seconds


def as_displayed(
    frame: av.VideoFrame, pixel_aspect: Fraction | None, scaler: VideoReformatter
) -> av.VideoFrame | Image.Image:
    """Return a frame with square pixels, upright, and with a known colour matrix.

    What nearly every camera sends stays as it is. The rest, and a phone's turned video, go the way of pictures.
    """
    is_rgb = frame.format.is_rgb or frame.format.has_palette
    # JPEG is BT.601 at any size.
    is_jpeg = frame.format.name.startswith("yuvj")
    if frame.colorspace == _UNSPECIFIED and frame.height > _SD_HEIGHT and not (is_rgb or is_jpeg):
        frame.colorspace = _BT709
    width, is_mirrored = _displayed_width(frame, pixel_aspect), _is_mirrored(frame)
    if is_mirrored or frame.rotation or width % 2 or frame.height % 2 or is_rgb:
        picture = Frame(frame, "").picture().resize((width, frame.height))
        if is_mirrored:
            picture = picture.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        return picture.rotate(frame.rotation, expand=True)
    if frame.format.name == "nv12" and width == frame.width:
        return deinterleave(scaler, frame)
    if frame.format.name not in ("yuv420p", "yuvj420p") or width != frame.width:
        return scale(scaler, frame, (width, frame.height), "yuv420p")
    return frame


def _displayed_width(frame: av.VideoFrame, pixel_aspect: Fraction | None) -> int:
    if not pixel_aspect or not _LEAST_STRETCH < max(pixel_aspect, 1 / pixel_aspect) <= _MOST_STRETCH:
        return frame.width
    width = max(2, round(frame.width * pixel_aspect / 2) * 2)
    return width if width * frame.height <= MAX_PIXELS else frame.width


def _is_mirrored(frame: av.VideoFrame) -> bool:
    """Return whether the frame's display matrix mirrors it, which a negative determinant shows."""
    # In PyAV 15, `frame.side_data` makes a cycle, and decoded frames would pile up until the next collection.
    matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if matrix is None:
        return False
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    return bool(a * d < b * c)


class GpuFailed(Unreachable):
    """The GPU's driver accepted the stream, and then gave no frame."""


def read_video(
    url: str,
    render_node: str | None = None,
    *,
    threads: int = 1,
    certificate: str | None = None,
    wants_clips: Callable[[], bool] = lambda: False,
    watcher: MotionWatcher | None = None,
    meter: StreamMeter | None = None,
    turn: Turn = nullcontext,
) -> Generator[Frame | DamagedFrame | None, None, None]:
    """Yield frames, and None for each packet skipped to catch up. A camera's frames end only in an error.

    While `wants_clips` says so, packets are held, and each frame names them in `clips`. With a `watcher`, a camera's
    still scene gives only its key frames. Each packet is decoded within a `turn`.
    """
    kind = kind_of(url)
    is_live = kind is not SourceKind.PATH
    with open_video(url, render_node, certificate) as container, ExitStack() as ending:
        decoder_for = partial(Decoder, threads=threads, meter=meter, turn=turn, is_live=is_live)
        decoder, lag = decoder_for(container.streams.video[0]), LagLimiter()
        gate = watcher and PacketGate(decoder, watcher)
        ending.callback(lambda: decoder.hold(None))
        for packet, waited_s in _packets(container, kind):
            if packet.stream is not decoder.stream:
                decoder.hold(None)
                decoder = decoder_for(packet.stream)
                gate = watcher and PacketGate(decoder, watcher)
            decoder.hold(packet if wants_clips() else None)
            now = time.monotonic()
            if meter:
                meter.note_packet(now, is_key=packet.is_keyframe)
            if is_live and now > decoder.last_frame_s + NO_FRAME_S:
                raise Unreachable(f"the camera sends data, but no frame could be decoded in {NO_FRAME_S:g} s")
            stamp_s = packet.dts * float(base) if is_live and packet.dts and (base := packet.time_base) else None
            if stamp_s is not None and lag.should_skip(stamp_s, now, waited_s, is_key=packet.is_keyframe):
                if gate:
                    gate.skip(packet)
                yield None
            elif gate:
                was_holding = gate.is_holding
                yield from gate.feed(packet, stamp_s, now, has_waited=waited_s >= WAITED_S)
                if was_holding:
                    lag.excuse(time.monotonic() - now)
                if gate.is_holding and waited_s >= WAITED_S and stamp_s is not None:
                    time.sleep(STILL_POLL_S)
                    gate.note_pause()
            else:
                yield from decoder.decode(packet)
        if decoder.end_s + CUT_OFF_S < (whole_s := _declared_s(container)):
            yield DamagedFrame(f"the file is cut off after {decoder.end_s:.1f} of its {whole_s:.1f} s")
    if is_live:
        raise Unreachable("the camera ended the stream")


def read_packets(url: str, certificate: str | None) -> Generator["av.Packet[av.VideoStream]", None, None]:
    """Yield a camera's packets undecoded. They end only in an error."""
    with open_video(url, None, certificate) as container:
        yield from (packet for packet, _ in _packets(container, kind_of(url)))
    raise Unreachable("the camera ended the stream")


class Decoder:
    """Decodes one track, and follows damage from a packet to its frame and on to the frames that build on that."""

    def __init__(
        self,
        stream: av.VideoStream,
        threads: int,
        *,
        is_live: bool,
        meter: StreamMeter | None = None,
        turn: Turn = nullcontext,
    ) -> None:
        self._meter, self._turn = meter, turn
        self.stream, self._codec, self._is_live = stream, stream.codec_context, is_live
        # Each thread that decodes whole frames would delay a camera by one frame.
        self._codec.thread_type, self._codec.thread_count = "SLICE" if is_live else "AUTO", threads
        if self._codec.name == "hevc":
            # Otherwise this decoder keeps errors to itself, and silently drops the frames that lack a reference.
            self._codec.options = {"err_detect": "explode+crccheck", "flags": "+output_corrupt"}
        self._scaler = VideoReformatter()
        self._damaged_stamps: deque[int | None] = deque(maxlen=64)
        self._has_decoded = self._is_patched = False
        self._start_s: float | None = None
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
        # MPEG-TS counts from wherever the recorder's clock stood.
        self._start_s = frame.time if self._start_s is None else self._start_s
        position_s = None if self._is_live or frame.time is None else frame.time - (self._start_s or 0)
        name = decoder_name(self._codec, frame)
        pixels = as_displayed(frame, self.stream.sample_aspect_ratio, self._scaler)
        clips = self._clips
        stream_time_s = ((clips and clips.buffer.latest_s) or 0.0) if frame.time is None else frame.time
        return Frame(pixels, name, position_s, is_patched=self._is_patched, clips=clips, stream_time_s=stream_time_s)


def _has_zeroed_part(packet: "av.Packet[av.VideoStream]", codec: av.VideoCodecContext) -> bool:
    """Find a lost sector in H.265 from MP4 or Matroska, where zeros never run on. The decoder takes them for data."""
    return codec.name == "hevc" and (codec.extradata or b"")[:1] == b"\1" and bytes(16) in bytes(packet)


def _packets(container: InputContainer, kind: SourceKind) -> Iterator[tuple["av.Packet[av.VideoStream]", float]]:
    """Yield the packets of the first video track, each with the time for which it was waited.

    A camera may announce a track on which it never sends. Another is then taken in its place.
    """
    tracks = [each for each in container.streams.video if each.codec_context]
    track, has_sent, asked_s = tracks[0], False, time.monotonic()
    while True:
        try:
            packets = container.demux(tracks if kind is SourceKind.STREAM else track)
            for packet in cast("Iterator[av.Packet[av.VideoStream]]", packets):
                if packet.stream is not track:
                    if time.monotonic() < asked_s + (STALL_S if has_sent else SILENT_TRACK_S):
                        continue
                    track = track if has_sent else packet.stream
                # After a read that timed out, FFmpeg hands over what its parser held as if nothing were wrong.
                if (waited_s := time.monotonic() - asked_s) >= STALL_S and kind is not SourceKind.PATH:
                    raise Unreachable("the camera sends nothing")
                yield packet, waited_s
                has_sent, asked_s = True, time.monotonic()
            return
        except av.error.BlockingIOError:
            if time.monotonic() > asked_s + STALL_S:
                raise Unreachable("the camera sends nothing") from None
            time.sleep(POLL_S)
        except av.error.FFmpegError as error:
            raise translate_error(error, kind) from None


def _declared_s(container: InputContainer) -> float:
    """Return a Matroska video's stated duration, or 0. FFmpeg silently ends such a file where it is cut off."""
    found = re.fullmatch(r"(\d{1,4}):(\d\d):(\d\d(?:\.\d+)?)", container.streams.video[0].metadata.get("DURATION", ""))
    return int(found[1]) * 3600 + int(found[2]) * 60 + float(found[3]) if found else 0
