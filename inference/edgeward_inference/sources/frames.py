"""The frame that every kind of source yields, and the reader of picture files and folders."""

import re
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, cast

import av
from av.video.reformatter import VideoReformatter
from PIL import Image

from edgeward_inference.sources.clips import ClipSource
from edgeward_inference.sources.scaling import scale
from edgeward_inference.tasks.pictures import PICTURE_SUFFIXES, decode_picture
from edgeward_protocol.errors import BadInput
from edgeward_protocol.quantities import format_bytes
from edgeward_protocol.serving.calls import MAX_CALL_BYTES

T = TypeVar("T")


class FrameCache:
    """What has been computed from one frame's pixels, so that the workloads on a camera do that work once."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._values: dict[Hashable, Any] = {}

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        with self._lock:
            if key not in self._values:
                self._values[key] = compute()
            return cast("T", self._values[key])


@dataclass(frozen=True)
class Frame:
    """A decoded video frame or picture, with its timestamps."""

    pixels: av.VideoFrame | Image.Image
    """Video is planar YUV 4:2:0 of an even size, and a picture is RGB."""
    decoder: str
    position_s: float | None = None
    file: str | None = None
    is_patched: bool = False
    """The decoder made up a damaged part of it, or of a frame that it builds on."""
    time: float = field(default_factory=time.time)
    uptime_s: float = field(default_factory=lambda: time.monotonic())
    clips: ClipSource | None = None
    """The packets around it, if they are being held."""
    stream_time_s: float = 0.0
    """Its place among those."""
    late_s: float = 0.0
    """How long its packet waited to be decoded. `time` is when the packet came, and `uptime_s` when it was decoded."""
    pause_s: float = 0.0
    """Of a still scene's key frame: how long it will be until the next frame, unless something moves."""
    is_sub_stream: bool = False
    """`clips` is of the camera's main stream, which has a larger picture of the same moment."""
    cache: FrameCache = field(default_factory=FrameCache, compare=False, repr=False)

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.width, self.pixels.height

    def picture(self) -> Image.Image:
        if isinstance(self.pixels, Image.Image):
            return self.pixels
        # A frame's own converter is not safe to share between threads.
        return Image.fromarray(scale(VideoReformatter(), self.pixels, self.size, "rgb24").to_ndarray())


@dataclass(frozen=True)
class DamagedFrame:
    """Stands for a frame that could not be read. The source goes on."""

    reason: str


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in PICTURE_SUFFIXES and not path.name.startswith(".") and path.is_file()


def list_pictures(path: Path) -> list[Path]:
    """Return a folder's pictures in the order of their names, or else the one picture that `path` is."""
    return sorted(filter(is_picture, path.iterdir()), key=_natural_sort_key) if path.is_dir() else [path]


def read_picture(file: Path) -> Frame | DamagedFrame:
    name = file.name.encode(errors="replace").decode()
    try:
        if file.stat().st_size > MAX_CALL_BYTES:
            raise BadInput(f"{name} is over {format_bytes(MAX_CALL_BYTES)}: scale it down")
        return Frame(decode_picture(file.read_bytes(), name), "pictures", file=name)
    except BadInput as error:
        return DamagedFrame(str(error))
    except OSError as error:
        return DamagedFrame(f"{name}: {error.strerror}")


def _natural_sort_key(path: Path) -> tuple[str, str]:
    """Sort 2.jpg before 10.jpg."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(24), path.name.lower()), path.name
