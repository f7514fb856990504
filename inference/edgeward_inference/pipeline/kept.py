"""Frames kept for retraining: one file each, which holds the results and the JPEG."""

import io
import secrets
import threading
from collections.abc import Iterable
from pathlib import Path

from PIL import Image

from edgeward_protocol.errors import BadInput
from edgeward_protocol.mqtt.pictures import MAX_COLLECTED_BYTES, Collect, Collected, KeptFrame
from edgeward_protocol.mqtt.results import FrameResults
from edgeward_protocol.serving.frames import MAX_HEADER_BYTES, pack_frame, unpack_frame
from edgeward_protocol.wire import decode
from edgeward_system.durable import write_durably

SUFFIX = ".kept"


def jpeg_of(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=90)
    return file.getvalue()


class Kept:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._sizes: dict[Path, dict[Path, int]] = {}
        """For each source's folder, its files, oldest first."""

    def add(self, picture: Image.Image, results: FrameResults, why: str, quota_bytes: int) -> None:
        folder, jpeg = self._folder / results.workload / results.source, jpeg_of(picture)
        name = f"{int(results.time * 1000):013d}-{secrets.token_hex(4)}"
        content = pack_frame(KeptFrame(id=name, why=why, frame=results, size=len(jpeg)), jpeg)
        if len(content) > quota_bytes:
            return
        with self._lock:
            if folder not in self._sizes:
                self._sizes[folder] = {path: path.stat().st_size for path in sorted(folder.glob(f"*{SUFFIX}"))}
            sizes = self._sizes[folder]
            used = sum(sizes.values())
            while used + len(content) > quota_bytes:
                oldest = next(iter(sizes))
                used -= sizes.pop(oldest)
                oldest.unlink(missing_ok=True)
            write_durably(folder / f"{name}{SUFFIX}", content, private=True)
            sizes[folder / f"{name}{SUFFIX}"] = len(content)

    def collect(self, workload: str, request: Collect) -> tuple[Collected, bytes]:
        with self._lock:
            files = {path.stem: path for path in (self._folder / workload).glob(f"*/*{SUFFIX}")}
            self._forget(files.pop(name) for name in set(request.forget) if name in files)
            frames, pictures, size, header_size = [], [], 0, 0
            for name in sorted(name for name in files if name > request.after):
                try:
                    header, jpeg = unpack_frame(files[name].read_bytes())
                    frames.append(decode(header, KeptFrame, name))
                except BadInput:
                    self._forget([files[name]])
                    continue
                pictures.append(jpeg)
                size, header_size = size + len(jpeg), header_size + len(header)
                if size >= MAX_COLLECTED_BYTES or header_size >= MAX_HEADER_BYTES // 2:
                    break
        return Collected(frames=tuple(frames)), b"".join(pictures)

    def _forget(self, paths: Iterable[Path]) -> None:
        for path in paths:
            path.unlink(missing_ok=True)
            self._sizes.get(path.parent, {}).pop(path, None)
