"""Makes each delta once, when the first device asks for it, and keeps it with the blobs."""

import logging
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from edgeward_controller.blobs.store import BlobStore
from edgeward_protocol.api.bundles import Delta
from edgeward_protocol.wire import decode, encode
from edgeward_system.digests import digest_of_file, hexadecimal
from edgeward_system.durable import make_folder, move_durably, write_durably

log = logging.getLogger(__name__)

WORTHWHILE_SHARE = 0.9
MAKING_S = 600.0
MAX_QUEUED = 64

Models = tuple[tuple[Path, str], tuple[Path, str]]


class Deltas:
    def __init__(self, blobs: BlobStore, folder: Path) -> None:
        self._blobs, self._folder = blobs, folder
        self._lock = threading.Lock()
        self._making: set[Path] = set()
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="delta")

    def find(self, base: str, target: str, models: Models | None = None) -> Delta:
        """`models` are the two ONNX files, and the names by which they know these blobs as external data."""
        note = self._folder / f"{hexadecimal(base)}-{hexadecimal(target)}.json"
        with self._lock:
            if note.exists():
                delta = decode(note.read_bytes(), Delta, str(note))
                if delta.digest is None or self._blobs.path(delta.digest).exists():
                    return delta
            if note not in self._making:
                if len(self._making) >= MAX_QUEUED:
                    return Delta(ready=True)
                self._making.add(note)
                self._pool.submit(self._make, base, target, models, note)
        return Delta(ready=False)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        for process in multiprocessing.active_children():
            if process.name == "delta":
                process.kill()

    def _make(self, base: str, target: str, models: Models | None, note: Path) -> None:
        """In a process, since it is heavy and reads files that users made."""
        out, delta = self._blobs.incoming / note.stem, Delta(ready=True)
        try:
            make_folder(out.parent)
            arguments = self._blobs.path(base), self._blobs.path(target), out, models
            process = multiprocessing.get_context("spawn").Process(
                target=_run, args=arguments, name="delta", daemon=True
            )
            process.start()
            process.join(MAKING_S + 60)
            process.kill()
            if out.exists() and (size := out.stat().st_size) < WORTHWHILE_SHARE * self._blobs.size(target):
                delta = Delta(ready=True, digest=digest_of_file(out), size=size)
                move_durably(out, self._blobs.path(str(delta.digest)))
            out.unlink(missing_ok=True)
            write_durably(note, encode(delta))
        except Exception:
            log.exception("could not make the delta from %s to %s", base, target)
        finally:
            with self._lock:
                self._making.discard(note)


def _run(base: Path, target: Path, out: Path, models: Models | None) -> None:
    from edgeward_bundles.deltas.making import make_delta
    from edgeward_bundles.deltas.planning.tensors import External

    make_delta(base, target, out, external=models and (External(*models[0]), External(*models[1])), seconds=MAKING_S)
