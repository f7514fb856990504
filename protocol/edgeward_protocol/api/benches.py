"""What runs of a bench suite found, as the controller keeps it for `deploy --require-bench`."""

from datetime import datetime
from typing import Annotated

from msgspec import Meta, Struct

from edgeward_protocol.names import Digest, Line, Word

MAX_BENCHED = 1000


class Benched(Struct, frozen=True, kw_only=True):
    """One variant on one device. Whether that is real hardware is for the inventory to say."""

    device: Line
    """Its id."""
    manifest: Digest
    variant: Word


class BenchRun(Struct, frozen=True, kw_only=True):
    suite: Annotated[str, Meta(min_length=1, max_length=256)]
    passed: bool
    summary: Line = ""
    benched: Annotated[tuple[Benched, ...], Meta(min_length=1, max_length=MAX_BENCHED)]


class BenchResult(Struct, frozen=True, kw_only=True):
    suite: str
    name: str
    version: str
    manifest: str
    variant: str
    device: str
    kind: str
    simulated: bool
    passed: bool
    summary: str
    by: str
    time: datetime
