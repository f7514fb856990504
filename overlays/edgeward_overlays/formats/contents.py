"""Opens a file for a reader, so that whatever is wrong with it becomes one message that names it."""

import mmap
import re
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from edgeward_protocol.errors import BadInput

Contents = bytes | mmap.mmap

HEAD_BYTES = 4096

# What people get in place of the file that they wanted.
_IMPOSTORS = (
    (rb"version https://git-lfs", "a Git LFS pointer", "run `git lfs pull` to get the file itself"),
    (rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html)", "an HTML page", "download the raw file, not the page about it"),
    (rb"(?s)PK\x03\x04.*(data\.pkl|archive_format)", "a PyTorch zip archive", "convert it with `edgeward compile`"),
    (rb"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46", "a PyTorch checkpoint", "convert it with `edgeward compile`"),
    (rb"\x89HDF\r\n", "a Keras HDF5 file", "convert it with `edgeward compile`"),
    (rb"(?s).{4}TFL3", "a TensorFlow Lite model", "export the model to ONNX"),
    (rb"PK\x03\x04", "a zip archive", "unpack it first"),
    (rb"\x1f\x8b\x08", "a gzip archive", "unpack it first"),
    (rb"\x00\x05\x16\x07", "a macOS resource fork", "use the file whose name does not start with `._`"),
)


class Malformed(Exception):
    """What is wrong with the bytes. `opened` adds the file's name and the fix."""


@contextmanager
def opened(path: Path, kind: str) -> Iterator[Contents]:
    """Maps the file, so that what a reader skips is never read. `kind` completes "not ...": `an ONNX model`."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            found = "a folder" if stat.S_ISDIR(status.st_mode) else "a device or pipe"
            raise BadInput(f"{path}: is {found}, not {kind}; name the file itself")
        if not status.st_size:
            raise BadInput(f"{path}: is empty, not {kind}; copy or export it again")
        with path.open("rb") as file:
            contents = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from error
    with contents:
        head = contents[:HEAD_BYTES]
        for pattern, found, fix in _IMPOSTORS:
            if re.match(pattern, head):
                raise BadInput(f"{path}: is {found}, not {kind}; {fix}")
        try:
            yield contents
        except Malformed as error:
            raise BadInput(f"{path}: cannot be read as {kind}: {error}; copy or export it again") from error


def require(contents: Contents, offset: int, size: int, what: str) -> None:
    if offset + size > len(contents):
        raise Malformed(f"it is cut short: {what} ends at byte {offset + size:,}, and the file has {len(contents):,}")


def unpack(layout: str, contents: Contents, offset: int, what: str) -> tuple[Any, ...]:
    require(contents, offset, struct.calcsize(layout), what)
    return struct.unpack_from(layout, contents, offset)


def c_text(raw: bytes) -> str:
    return raw.partition(b"\0")[0].decode(errors="replace")
