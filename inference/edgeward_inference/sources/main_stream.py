"""Holds a camera's main stream undecoded while the model sees its sub-stream, and finds the same moment in it."""

import io
import math
import time
from collections.abc import Generator, Sequence
from dataclasses import replace

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image

from edgeward_inference.sources.clips import ClipSource
from edgeward_inference.sources.display import as_displayed
from edgeward_inference.sources.frames import Frame
from edgeward_inference.sources.packet_buffer import HeldPacket
from edgeward_inference.sources.video import CLOCK_DRIFT, MAX_LAG_S, read_packets
from edgeward_protocol.errors import BadInput

MAX_DIFFERENCE = 12
"""Of 255. Two streams show the same view if their thumbnails differ by less on average."""
MAX_EDGE_DIFFERENCE, EDGE_NOISE = 0.3, 0.1
"""Their edges must agree too, since all views are alike at night: up to this share of their strength, plus noise."""
_THUMBNAIL = 64, 36


class MainStream:
    """The latest packets of a main stream. The streams have clocks of their own, so they are matched by arrival."""

    def __init__(self) -> None:
        self._clips: ClipSource | None = None
        self._delay_s = math.inf
        """From a packet's time in the stream to its arrival. It is the least of late, which leaves out jitter."""

    def record(self, url: str, certificate: str | None) -> Generator[None, None, None]:
        """Hold the stream's packets, and yield after each. It ends only in an EdgewardError."""
        clips, self._delay_s, last_s = None, math.inf, time.monotonic()
        try:
            for packet in read_packets(url, certificate):
                try:
                    clips = clips or ClipSource(packet.stream)
                except (ValueError, av.error.FFmpegError):
                    raise BadInput("its video cannot be held undecoded: set it to H.264 or H.265") from None
                clips.add(packet)
                now_s = time.monotonic()
                if (stream_s := clips.buffer.latest_s) is not None:
                    least_s = min(now_s - stream_s, self._delay_s + CLOCK_DRIFT * (now_s - last_s))
                    self._delay_s = least_s if now_s - stream_s < least_s + MAX_LAG_S else now_s - stream_s
                    self._clips, last_s = clips, now_s
                yield
        finally:
            self._clips = None
            if clips:
                clips.buffer.end()

    def attach(self, frame: Frame) -> Frame:
        """Return a frame of the sub-stream with the main stream's packets, if those are arriving."""
        if (clips := self._clips) is None:
            return frame
        moment_s = frame.uptime_s - frame.late_s - self._delay_s
        return replace(frame, clips=clips, stream_time_s=moment_s, is_sub_stream=True)


def main_picture(frame: Frame, packets: Sequence[HeldPacket]) -> Image.Image:
    """Return the main stream's picture of a frame, from its packets between a key frame and that moment.

    The frame's own is returned if the other is damaged or shows another view, since boxes and masks would not fit it.
    """
    assert frame.clips
    own, wanted_s, nearest = frame.picture(), frame.stream_time_s - packets[0].time_s, None
    with av.open(io.BytesIO(frame.clips.mp4_of(packets)), "r") as clip:
        for decoded in clip.decode(video=0):
            if nearest is None or abs((decoded.time or 0) - wanted_s) < abs((nearest.time or 0) - wanted_s):
                nearest = decoded
        if nearest is None or nearest.is_corrupt:
            return own
        pixels = as_displayed(nearest, clip.streams.video[0].sample_aspect_ratio, VideoReformatter())
    large = Frame(pixels, "").picture()
    return large if is_same_view(own, large) else own


def is_same_view(first: Image.Image, second: Image.Image) -> bool:
    """Say whether two pictures of any sizes show the same things at the same shares of their width and height."""
    pictures = first, second
    one, other = (np.asarray(each.resize(_THUMBNAIL, Image.Resampling.BOX), np.int16) for each in pictures)
    greys = (np.asarray(each.convert("F").resize(_THUMBNAIL, Image.Resampling.BOX)) for each in pictures)
    edges, other_edges = (np.stack(np.gradient(grey)) for grey in greys)
    allowed = MAX_EDGE_DIFFERENCE * (np.abs(edges) + np.abs(other_edges)).mean() + EDGE_NOISE
    return bool(np.abs(one - other).mean() < MAX_DIFFERENCE and np.abs(edges - other_edges).mean() < allowed)
