"""One way in which a device falls short."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from edgeward_protocol.quantities import format_bytes


class Mismatch(Struct, frozen=True):
    field: str
    needed: str
    found: str

    def __str__(self) -> str:
        return f"{self.field}: needs {self.needed}, found {self.found}"


def check_size(field: str, needed: int, found: int | None) -> Iterator[Mismatch]:
    """A size that the probe could not read is left for the proof to judge."""
    if found is not None and needed > found:
        if format_bytes(needed) == format_bytes(found):
            yield Mismatch(field, f"{needed} bytes", f"{found} bytes")
        else:
            yield Mismatch(field, format_bytes(needed), format_bytes(found))


def listed(names: Iterable[str]) -> str:
    return " and ".join(names) or "none"
