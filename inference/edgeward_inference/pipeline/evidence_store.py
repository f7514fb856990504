"""Keeps a picture, and perhaps a clip, of each scene event, within a quota for each source."""

import logging
import shutil
import threading
import time
from collections import Counter
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from weakref import WeakSet

import av
from msgspec.structs import replace
from PIL import Image

from edgeward_bundles.reference_frames.files import SUFFIX, encode_frame
from edgeward_inference.pipeline.frame_store import QuotaFolders, jpeg_of
from edgeward_inference.sources.clips import ClipSource
from edgeward_inference.sources.frames import Frame
from edgeward_inference.sources.main_stream import main_picture
from edgeward_inference.sources.packet_buffer import HeldPacket, PacketBuffer
from edgeward_inference.tasks.placement import transformed
from edgeward_protocol.errors import EdgewardError
from edgeward_protocol.mqtt.results import FrameResults
from edgeward_protocol.mqtt.scenes import EvidenceKind

log = logging.getLogger(__name__)

CLIP_BEFORE_S, CLIP_AFTER_S = 3.0, 3.0
MAX_WAITING_FRAMES = 16
WAIT_S = 10.0
"""For evidence that is asked for while it is still being made."""
ORPHANS_KEPT_S = 30 * 86400
"""After its last event, for a source that has been removed."""

_SUFFIXES: dict[EvidenceKind, str] = {"picture": SUFFIX, "clip": ".mp4"}


class EvidenceStore:
    """Encodes and writes evidence on a thread of its own. Files are stored unmasked, and masked when they leave."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._files = folder, QuotaFolders()
        self._jobs: SimpleQueue[tuple[Sequence[Path], Callable[[], bytes], int]] = SimpleQueue()
        self._room = threading.Semaphore(MAX_WAITING_FRAMES)
        self._changed = threading.Condition()
        self._unfinished = Counter[str]()
        """By event, the files that are yet to be written."""
        self._buffers: WeakSet[PacketBuffer] = WeakSet()
        threading.Thread(target=self._write_files, name="evidence", daemon=True).start()

    def keep(
        self, events: Sequence[str], frame: Frame, results: FrameResults, kind: EvidenceKind, quota_bytes: int
    ) -> EvidenceKind | None:
        """Start to store the evidence of one frame's events, and return what it will be.

        A clip comes with a picture, which is all that remains where there are no packets. A file waits for the disk;
        a camera does not, and its events then have no evidence.
        """
        if not self._room.acquire(blocking=frame.position_s is not None or frame.file is not None):
            return None
        folder = self._folder / results.workload / results.source
        pictures, clips = ([folder / f"{event}{suffix}" for event in events] for suffix in _SUFFIXES.values())
        wants_clip = kind == "clip" and frame.clips is not None
        with self._changed:
            self._unfinished.update([*events] * (1 + wants_clip))
        if frame.clips:
            self._buffers.add(frame.clips.buffer)

        def queue_picture(packets: Sequence[HeldPacket] = ()) -> None:
            self._jobs.put((pictures, partial(self._picture_file, frame, results, packets), quota_bytes))

        moment = frame.stream_time_s, frame.stream_time_s
        if not (frame.is_sub_stream and frame.clips and frame.clips.buffer.cut(*moment, queue_picture)):
            queue_picture()
        if not (wants_clip and frame.clips):
            return "picture"
        span = frame.stream_time_s - CLIP_BEFORE_S, frame.stream_time_s + CLIP_AFTER_S
        if frame.clips.buffer.cut(*span, partial(self._queue_clip, frame.clips, clips, quota_bytes)):
            return "clip"
        self._finish(clips)
        return "picture"

    def find(self, workload: str, event: str) -> dict[EvidenceKind, Path]:
        """Return an event's files. The folder of each has the name of its source."""
        with self._changed:
            self._changed.wait_for(lambda: event not in self._unfinished, WAIT_S)
        folder = self._folder / workload
        return {kind: path for kind, suffix in _SUFFIXES.items() for path in folder.glob(f"*/{event}{suffix}")}

    def delete_orphans(self, sources: Container[tuple[str, str]]) -> None:
        """Delete the old evidence of sources that the device no longer has. Each is named by its workload and name."""
        for folder in self._folder.glob("*/*"):
            with suppress(OSError):
                is_old = time.time() > folder.stat().st_mtime + ORPHANS_KEPT_S
                if is_old and (folder.parent.name, folder.name) not in sources:
                    for path in folder.iterdir():
                        self._files.delete(path)
                    shutil.rmtree(folder)

    def close(self, seconds: float) -> None:
        """End the clips that are being recorded, and wait for their files."""
        for buffer in list(self._buffers):
            buffer.end()
        with self._changed:
            self._changed.wait_for(lambda: not self._unfinished, seconds)

    def _picture_file(self, frame: Frame, results: FrameResults, main_packets: Sequence[HeldPacket]) -> bytes:
        try:
            picture = _best_picture(frame, main_packets)
            return encode_frame(_fitted(results, picture.size), jpeg_of(picture), "evidence")[1]
        finally:
            self._room.release()

    def _queue_clip(self, source: ClipSource, paths: list[Path], quota: int, packets: Sequence[HeldPacket]) -> None:
        self._jobs.put((paths, partial(source.mp4_of, packets), quota))

    def _write_files(self) -> None:
        while True:
            self._write(*self._jobs.get())

    def _write(self, paths: Sequence[Path], make: Callable[[], bytes], quota_bytes: int) -> None:
        try:
            content = make()
            for path in paths:
                self._files.write(path, content, quota_bytes)
        except (OSError, ValueError, EdgewardError, av.error.FFmpegError) as error:
            log.warning("could not keep the evidence of an event: %s", error)
        self._finish(paths)

    def _finish(self, paths: Sequence[Path]) -> None:
        with self._changed:
            self._unfinished -= Counter(path.stem for path in paths)
            self._changed.notify_all()


def _best_picture(frame: Frame, main_packets: Sequence[HeldPacket]) -> Image.Image:
    with suppress(av.error.FFmpegError):
        if main_packets:
            return main_picture(frame, main_packets)
    return frame.picture()


def _fitted(results: FrameResults, size: tuple[int, int]) -> FrameResults:
    """Return a frame's results in the pixels of a picture of another size."""
    if size == results.size:
        return results
    zoom = size[0] / results.size[0], size[1] / results.size[1]
    found = (
        replace(transformed(one, zoom=zoom), within=one.within and transformed(one.within, zoom=zoom))
        for one in results.results
    )
    return replace(results, size=size, results=tuple(found))
