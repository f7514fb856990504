"""A folder of files named by their SHA-256."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from edgeward_protocol.errors import BadInput, EdgewardError, NotFound
from edgeward_protocol.names import check_digest
from edgeward_system.digests import CHUNK_BYTES, Hasher, digest_of_file, hexadecimal
from edgeward_system.durable import durable_file, move_durably


class BlobStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.incoming = folder / "incoming"

    def clear_incoming(self) -> None:
        shutil.rmtree(self.incoming, ignore_errors=True)

    def path(self, digest: str) -> Path:
        name = hexadecimal(check_digest(digest))
        return self._folder / name[:2] / name

    def size(self, digest: str) -> int:
        try:
            return self.path(digest).stat().st_size
        except FileNotFoundError:
            raise NotFound(f"the controller has no blob {digest}: push the bundle again") from None

    def is_whole(self, digest: str) -> bool:
        """Reads the blob, so that pushing a bundle again mends one that rotted on this disk."""
        return self.path(digest).exists() and digest_of_file(self.path(digest)) == digest

    def put(self, digest: str, chunks: Iterable[bytes], upload: str) -> None:
        target, hasher = self.path(digest), Hasher()
        try:
            with durable_file(self.incoming / upload) as file:
                for chunk in chunks:
                    hasher.add([chunk])
                    file.write(chunk)
                if hasher.digest != digest:
                    raise BadInput(
                        f"the upload has digest {hasher.digest}, not {digest}: did the file change meanwhile?"
                    )
            move_durably(self.incoming / upload, target)
        except OSError as error:
            raise EdgewardError(f"the controller cannot store the file in {self._folder}: {error.strerror}") from None

    def read(self, digest: str, span: range) -> Iterator[bytes]:
        with self.path(digest).open("rb") as file:
            file.seek(span.start)
            for start in span[::CHUNK_BYTES]:
                yield file.read(min(CHUNK_BYTES, span.stop - start))
