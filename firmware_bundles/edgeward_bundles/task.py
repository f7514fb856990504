"""How pictures become tensors, and outputs become labelled results."""

from msgspec import Struct


class Task(Struct, frozen=True, kw_only=True):
    kind: str
    labels: tuple[str, ...] = ()
