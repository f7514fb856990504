"""Reads a camera or a video file frame by frame, and keeps a camera from falling behind."""

import math
import re
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import cast

import av
from av.container import InputContainer

from edgeward_inference.sources.container import STALL_S, open_video, translate_error
from edgeward_inference.sources.decoder import Decoder, Turn
from edgeward_inference.sources.frame_threads import FrameThreadDecoder
from edgeward_inference.sources.frames import DamagedFrame, Frame
from edgeward_inference.sources.packet_gate import MotionWatcher, PacketGate
from edgeward_inference.sources.stream_meter import StreamMeter
from edgeward_protocol.errors import Unreachable
from edgeward_protocol.source_urls import SourceKind, kind_of

MAX_LAG_S = 1.0
WAITED_S = 0.01
"""A read that took this long found nothing piled up."""
STILL_POLL_S = 0.2
"""Between two reads of a still scene. Waking for each packet would cost more than reading it."""
CLOCK_DRIFT = 0.001
MAX_REORDER_S, MAX_STEP_S = 0.5, 5.0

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
    still scene gives only its key frames. Each packet is decoded within a `turn`. Only a file uses `threads`.
    """
    kind = kind_of(url)
    is_live = kind is not SourceKind.PATH
    with open_video(url, render_node, certificate) as container, ExitStack() as ending:
        reopen = partial(ending.enter_context, open_video(url, render_node, certificate))
        decoder_for: Callable[[av.VideoStream], Decoder] = (
            # Each thread that decodes whole frames would delay a camera by one frame.
            partial(Decoder, meter=meter, turn=turn, is_live=is_live)
            if is_live or threads == 1
            else partial(FrameThreadDecoder, threads=threads, reopen=reopen)
        )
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
