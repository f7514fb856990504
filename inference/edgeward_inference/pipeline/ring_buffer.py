"""The shared memory in which whole frames reach workers.

On Linux a slot is a memory file with no name, which a worker opens through /proc. So nothing outlives a kill, and the
size of /dev/shm does not matter. On Windows it is named memory, which also ends with its last user. Elsewhere it is a
file in a folder that the pipeline empties when it starts.
"""

import mmap
import os
import secrets
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import av
import numpy as np
from PIL import Image

from edgeward_inference.sources.scaling import plane_pixels
from edgeward_inference.tensors import Array
from edgeward_protocol.errors import BadInput, TooLarge
from edgeward_protocol.quantities import format_bytes
from edgeward_protocol.serving.worker import RingFrame
from edgeward_system.memory_files import memory_file
from edgeward_system.resources import free_bytes
from edgeward_system.windows.files import open_shared_memory

Pixels = av.VideoFrame | Image.Image

MAPPED_S = 2.0
_FULL_RANGE = 2
_mappings: dict[tuple[int | str, int], Array] = {}


class Slot:
    """A block of shared memory that holds one frame."""

    def __init__(self, size: int, folder: Path) -> None:
        self.size = size
        self._bytes: Array
        self._path: str
        if sys.platform == "win32":
            self._path = f"edgeward-ring-{secrets.token_hex(16)}"
            self._bytes = np.frombuffer(mmap.mmap(-1, size, tagname=self._path), np.uint8)
            return
        if sys.platform == "linux":
            self._descriptor = memory_file("edgeward-ring")
            self._path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        else:
            self._descriptor, self._path = tempfile.mkstemp(dir=folder)
        try:
            # A page that is only promised would be a bus error on the day that memory is short.
            if sys.platform == "linux":
                os.posix_fallocate(self._descriptor, 0, size)
            else:
                os.write(self._descriptor, bytes(size))
            self._bytes = np.frombuffer(mmap.mmap(self._descriptor, size), np.uint8)
        except OSError:
            self.close()
            raise

    def put(self, pixels: Pixels) -> RingFrame:
        size = pixels.width, pixels.height
        if isinstance(pixels, Image.Image):
            self._bytes[: bytes_of(size, yuv=False)] = np.asarray(pixels).ravel()
            return RingFrame(path=self._path, size=size, yuv=False)
        for target, plane in zip(yuv_planes(self._bytes, size), pixels.planes, strict=True):
            target[:] = plane_pixels(plane)
        colour_range = _FULL_RANGE if pixels.format.name == "yuvj420p" else int(pixels.color_range)
        return RingFrame(
            path=self._path, size=size, yuv=True, colour_space=int(pixels.colorspace), colour_range=colour_range
        )

    def close(self) -> None:
        self._bytes = np.empty(0, np.uint8)
        if sys.platform == "win32":
            return
        os.close(self._descriptor)
        if sys.platform != "linux":
            with suppress(OSError):
                Path(self._path).unlink()


class RingBuffer:
    """A pool of slots: `count` from the first video frame of each size on, and more as they are needed."""

    def __init__(self, count: int, folder: Path) -> None:
        self._count, self._folder = count, folder
        self._lock = threading.Lock()
        self._slots: list[Slot] = []
        self._free: list[Slot] = []

    @contextmanager
    def holding(self, pixels: Pixels) -> Iterator[RingFrame]:
        """Copy a frame into a slot. A picture gets a slot of its own size."""
        is_video = isinstance(pixels, av.VideoFrame)
        size = bytes_of((pixels.width, pixels.height), yuv=is_video)
        slot = self._take(size) if is_video else reserve(1, size, self._folder)[0]
        try:
            yield slot.put(pixels)
        finally:
            with self._lock:
                if slot in self._slots:
                    self._free.append(slot)
                else:
                    slot.close()

    def release(self) -> None:
        """Free the slots. One that is in use is freed when it comes back."""
        with self._lock:
            self._release()

    def _take(self, size: int) -> Slot:
        with self._lock:
            if not self._slots or self._slots[0].size != size:
                self._release()
                self._slots = reserve(self._count, size, self._folder)
                self._free = list(self._slots)
            if not self._free:
                self._free = reserve(1, size, self._folder)
                self._slots += self._free
            return self._free.pop()

    def _release(self) -> None:
        for slot in self._free:
            slot.close()
        self._slots, self._free = [], []


@contextmanager
def shared_memory(rings: Mapping[str, RingBuffer]) -> Iterator[Callable[[str, Pixels], RingFrame]]:
    """Yield a function that copies a camera's frame into the ring of its name, once, until the block ends.

    If the block needs none, the rings are released.
    """
    held: dict[str, RingFrame] = {}
    with ExitStack() as slots:

        def share(name: str, pixels: Pixels) -> RingFrame:
            if name not in held:
                held[name] = slots.enter_context(rings[name].holding(pixels))
            return held[name]

        yield share
    for ring in () if held else list(rings.values()):
        ring.release()


def reserve(count: int, size: int, folder: Path) -> list[Slot]:
    """Allocate all `count` slots, or none and raise TooLarge."""
    slots: list[Slot] = []
    try:
        if (free := free_bytes()) is not None and count * size > free:
            raise OSError(0, f"only {format_bytes(free)} is free")
        slots.extend(Slot(size, folder) for _ in range(count))
    except OSError as error:
        for slot in slots:
            slot.close()
        raise TooLarge(
            f"its frames need {format_bytes(count * size)} of shared memory ({error.strerror}): "
            "free some, or use a smaller stream"
        ) from None
    return slots


def map_frame(frame: RingFrame) -> Array:
    """Map a frame's pixels in a worker.

    Mapping takes 0.4 ms at 1080p, so a slot stays mapped; but briefly, or a released ring would live on.
    """
    size = bytes_of(frame.size, yuv=frame.yuv)
    try:
        # A name on Windows is never used again. Making a `Path` would cost more than the call.
        identity = frame.path if sys.platform == "win32" else os.stat(frame.path).st_ino  # noqa: PTH116
        if (pixels := _mappings.get((identity, size))) is not None:
            return pixels
        identity, memory = _map(frame.path, size)
        key, pixels = (identity, size), np.frombuffer(memory, np.uint8)
    except (OSError, ValueError) as error:
        raise BadInput(f"the frame is no longer in shared memory: {error}") from None
    if frame.yuv:
        _mappings[key] = pixels
        threading.Timer(MAPPED_S, _mappings.pop, (key, None)).start()
    return pixels


def _map(path: str, size: int) -> tuple[int | str, mmap.mmap]:
    """Map a slot, and return it with what tells it from every other."""
    if sys.platform == "win32":
        return path, open_shared_memory(path, size)
    with Path(path).open("rb", buffering=0) as file:
        return os.fstat(file.fileno()).st_ino, mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)


def bytes_of(size: tuple[int, int], *, yuv: bool) -> int:
    return size[0] * size[1] * 3 // (2 if yuv else 1)


def yuv_planes(data: Array, size: tuple[int, int]) -> tuple[Array, Array, Array]:
    (width, height), area = size, size[0] * size[1]
    blue, red = data[area : area * 3 // 2].reshape(2, height // 2, width // 2)
    return data[:area].reshape(height, width), blue, red
