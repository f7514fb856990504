"""Decodes a camera or a video file."""

import re
import time
from collections.abc import Generator, Iterator

import av
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from PIL import Image

from edgeward_inference.sources.frames import Damaged, Frame
from edgeward_inference.sources.lag import Lag
from edgeward_inference.sources.opening import STALL_S, explain, open_video
from edgeward_protocol.errors import Unreachable
from edgeward_protocol.source_urls import SourceKind, kind_of

NO_FRAME_S = 30.0
"""Longer than cameras leave between two key frames."""
POLL_S = 0.004
CUT_OFF_S = 0.5


class GpuFailed(Unreachable):
    """Its driver took the stream on, and then gave no frame."""


def read_video(
    url: str, render_node: str | None = None, *, threads: int = 1, certificate: str | None = None
) -> Generator[Frame | Damaged | None, None, None]:
    """None stands for a packet that was passed over to catch up. A camera's frames end only in an error."""
    kind = kind_of(url)
    is_live = kind is not SourceKind.PATH
    with open_video(url, render_node, certificate) as container:
        codec = container.streams.video[0].codec_context
        # Each thread that decodes whole frames would delay a camera by one frame.
        codec.thread_type, codec.thread_count = "SLICE" if is_live else "AUTO", threads
        scaler, lag, last_frame_s = VideoReformatter(), Lag(), time.monotonic()
        has_decoded = is_patched = False
        end_s = 0.0
        for packet, waited_s in _packets(container, kind):
            now = time.monotonic()
            if is_live and now > last_frame_s + NO_FRAME_S:
                raise Unreachable(f"the camera sends data, but no frame could be decoded in {NO_FRAME_S:g} s")
            stamp_s = float(packet.dts * packet.time_base) if is_live and packet.dts and packet.time_base else None
            if stamp_s is not None and lag.passes_over(stamp_s, now, waited_s, is_key=packet.is_keyframe):
                yield None
                continue
            try:
                decoded = codec.decode(packet)
            except av.error.FFmpegError as error:
                if codec.is_hwaccel and not has_decoded:
                    raise GpuFailed(f"VAAPI cannot decode it ({error.strerror}), so the CPU takes over") from None
                is_patched = True
                yield Damaged(f"a frame is damaged: {error.strerror}")
                continue
            for frame in decoded:
                last_frame_s, has_decoded = time.monotonic(), True
                name = f"{codec.name} (vaapi)" if codec.is_hwaccel else codec.name
                is_patched = frame.is_corrupt or (is_patched and not frame.key_frame)
                end_s = max(end_s, (frame.time or 0) + float((frame.duration or 0) * (frame.time_base or 0)))
                pixels = _plain(frame, scaler)
                yield Frame(pixels, name, None if is_live else frame.time, is_patched=is_patched)
        if end_s + CUT_OFF_S < (whole_s := _declared_s(container)):
            yield Damaged(f"the file is cut off after {end_s:.1f} of its {whole_s:.1f} s")
    if is_live:
        raise Unreachable("the camera ended the stream")


def _packets(container: InputContainer, kind: SourceKind) -> Iterator[tuple["av.Packet[av.VideoStream]", float]]:
    """Each with the time for which it was waited."""
    asked_s = time.monotonic()
    while True:
        try:
            for packet in container.demux(container.streams.video[0]):
                # After a read that timed out, FFmpeg hands over what its parser held as if nothing were wrong.
                if (waited_s := time.monotonic() - asked_s) >= STALL_S and kind is not SourceKind.PATH:
                    raise Unreachable("the camera sends nothing")
                yield packet, waited_s
                asked_s = time.monotonic()
            return
        except av.error.BlockingIOError:
            if time.monotonic() > asked_s + STALL_S:
                raise Unreachable("the camera sends nothing") from None
            time.sleep(POLL_S)
        except av.error.FFmpegError as error:
            raise explain(error, kind) from None


def _declared_s(container: InputContainer) -> float:
    """Of a Matroska file's video, which FFmpeg ends without a word where the file is cut off. Otherwise 0."""
    found = re.fullmatch(r"(\d{1,4}):(\d\d):(\d\d(?:\.\d+)?)", container.streams.video[0].metadata.get("DURATION", ""))
    return int(found[1]) * 3600 + int(found[2]) * 60 + float(found[3]) if found else 0


def _plain(frame: av.VideoFrame, scaler: VideoReformatter) -> av.VideoFrame | Image.Image:
    """What nearly every camera sends stays as it is. The rest, and a phone's turned video, go the way of pictures."""
    if frame.rotation or frame.width % 2 or frame.height % 2 or frame.format.is_rgb or frame.format.has_palette:
        return Frame(frame, "").picture().rotate(frame.rotation, expand=True)
    if frame.format.name not in ("yuv420p", "yuvj420p"):
        return scaler.reformat(frame, format="yuv420p", dst_color_range="JPEG", threads=1)
    return frame
