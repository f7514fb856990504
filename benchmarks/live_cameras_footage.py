"""Footage as a surveillance camera encodes it: an empty room, a door with visitors, and a busy road."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from fractions import Fraction
from itertools import islice
from pathlib import Path

import av
import numpy as np

from edgeward_protocol.mqtt.sources import CountingLine

RATE, GROUP = 25, 50
MAIN_SIZE, SUB_SIZE = (1920, 1080), (640, 360)
NOISE = 2.0
"""The standard deviation of the sensor's noise, in levels of 255."""
ENCODER = {
    "preset": "veryfast",
    "tune": "zerolatency",
    "profile": "main",
    "crf": "23",
    "x264-params": f"keyint={GROUP}:scenecut=0:bframes=0:repeat-headers=1:sliced-threads=0",
}

ROOM_PARTS_S = {"empty": (-2, 4), "door": (4, 46)}
"""With 2 s that are not sent. At the door, two people come in, stand and leave over the line."""
DOOR = CountingLine(name="door", start=(0.75, 1), end=(0.75, 0))

ROAD_PARTS = {"road-tuning": (50, 700), "road": (700, 1550)}
"""In frames. They share no vehicle that crosses the line, and none is on it at a cut."""
ROAD_COLUMNS = slice(70, 284)
"""The carriageway, which fills half of a 16:9 picture undistorted."""
ROAD = CountingLine(name="road", start=(0, 0.45), end=(1, 0.45))
VEHICLES = "car", "truck", "bus"

Streams = Sequence[Path]
"""A camera's main stream, and then any sub-stream. The first group of pictures of each is a lead-in."""


def room(video: Path, folder: Path, part: str) -> Streams:
    """Return a part of Intel's video, with frames repeated to reach `RATE`. Times before 0 play it backwards."""
    from_s, until_s = ROOM_PARTS_S[part]

    def pictures() -> Iterator[av.VideoFrame]:
        with av.open(str(video)) as source:
            rate = int(source.streams.video[0].average_rate)
            frames = list(islice(source.decode(video=0), until_s * rate))
        return (frames[abs(from_s * rate + number * rate // RATE)] for number in range((until_s - from_s) * RATE))

    return _encode(pictures, [folder / f"{part}.mp4"])


def road(video: Path, folder: Path, part: str) -> Streams:
    """Return a road with two carriageways: a part of the video, beside its mirror image played backwards.

    The part `road-empty` is the median of the video, in which no vehicle is left.
    """

    def pictures() -> Iterator[av.VideoFrame]:
        with av.open(str(video)) as source:
            frames = [frame.to_ndarray(format="rgb24")[:, ROAD_COLUMNS] for frame in source.decode(video=0)]
        empty = [np.median(frames[::20], axis=0).astype(np.uint8)] * GROUP
        shown = frames[slice(*ROAD_PARTS[part])] if part in ROAD_PARTS else empty * 2
        for left, right in zip(empty + shown, empty + shown[::-1], strict=True):
            yield av.VideoFrame.from_ndarray(np.hstack([left, right[:, ::-1]]), "rgb24")

    return _encode(pictures, [folder / f"{part}.mp4", folder / f"{part}-sub.mp4"])


def _encode(pictures: Callable[[], Iterator[av.VideoFrame]], targets: Streams) -> Streams:
    """Scale pictures up, add noise, and encode each stream from that. Existing targets are kept."""
    if all(target.exists() for target in targets):
        return targets
    chance, (width, height) = np.random.default_rng(0), MAIN_SIZE
    noise = chance.normal(0, NOISE, 2 * width * height).round().astype(np.int16)
    with ExitStack() as files:
        outputs = [files.enter_context(av.open(str(one.with_suffix(".partial")), "w", "mp4")) for one in targets]
        streams = [output.add_stream("libx264", RATE, ENCODER) for output in outputs]
        for stream, size in zip(streams, (MAIN_SIZE, SUB_SIZE), strict=False):
            stream.width, stream.height = size
        for number, picture in enumerate(pictures()):
            pixels, start = picture.reformat(width, height, "yuv420p").to_ndarray(), chance.integers(width * height)
            pixels[:height] = (pixels[:height] + noise[start:][: width * height].reshape(height, width)).clip(0, 255)
            noisy = av.VideoFrame.from_numpy_buffer(pixels, "yuv420p")
            noisy.pts, noisy.time_base = number, Fraction(1, RATE)
            for stream in streams:
                stream.container.mux(stream.encode(noisy.reformat(stream.width, stream.height)))
        for stream in streams:
            stream.container.mux(stream.encode())
    return [target.with_suffix(".partial").rename(target) for target in targets]
