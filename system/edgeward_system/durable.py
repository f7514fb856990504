"""The one durable write: after a power cut a file is the old one or the new one, whole."""

import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PARTIAL_SUFFIX = ".partial"


@contextmanager
def durable_file(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """What the block writes appears at `path` when it ends, and not at all if it raises."""
    make_folder(path.parent)
    partial = path.with_name(f".{secrets.token_hex(8)}{PARTIAL_SUFFIX}")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if private else 0o666)) as file:
            yield file
        move_durably(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_durably(path: Path, data: bytes, *, private: bool = False) -> None:
    with durable_file(path, private=private) as file:
        file.write(data)


def move_durably(source: Path, target: Path) -> None:
    """Syncs a file's content, renames it, and syncs the new name. A folder's files must be synced already."""
    make_folder(target.parent)
    if source.is_file():
        with source.open("r+b") as file:
            os.fsync(file.fileno())
    source.replace(target)
    _sync_folder(target.parent)


def sync_so_far(path: Path, file: BinaryIO) -> None:
    """For a file that grows at `path`: after a power cut it holds at least what was written up to here."""
    file.flush()
    os.fsync(file.fileno())
    _sync_folder(path.parent)


def make_folder(path: Path, *, private: bool = False) -> None:
    """A new folder is an entry in its parent, which needs a sync like any other."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(mode=0o700 if private else 0o777, exist_ok=True)
        _sync_folder(path.parent)


def _sync_folder(path: Path) -> None:
    # Windows cannot open a folder; NTFS journals the rename itself.
    if sys.platform != "win32":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
