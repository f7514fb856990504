"""What the blob store asks of a folder or a bucket. A key is a relative path."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol


class Entry(NamedTuple):
    key: str
    size: int
    modified: float


class Objects(Protocol):
    name: str
    """Safe to show."""

    def check(self) -> None:
        """Raises if it cannot be used now."""

    def size(self, key: str) -> int | None: ...

    def read(self, key: str, span: range) -> Iterator[bytes]: ...

    def as_file(self, key: str, scratch: Path) -> Path:
        """To be read only. A copy, if one is needed, is made in `scratch`."""

    def put(self, key: str, file: Path) -> None:
        """Whole or not at all. The file may be gone afterwards."""

    def delete(self, key: str) -> None: ...

    def entries(self) -> Iterator[Entry]: ...
