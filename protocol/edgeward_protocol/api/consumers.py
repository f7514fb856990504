"""Applications that may read results from the broker."""

from datetime import datetime

from msgspec import Struct

from edgeward_protocol.names import Word


class ConsumerRequest(Struct, frozen=True, kw_only=True):
    name: Word
    workload: Word | None = None
    """None lets it read every workload's results."""
    request: str
    """A certificate signing request in PEM, of which only the key counts."""


class Consumer(Struct, frozen=True, kw_only=True):
    name: str
    workload: str | None
    topic: str
    """The filter for all that it may read."""
    created_by: str
    created_at: datetime
    expires: datetime


class IssuedConsumer(Consumer, frozen=True, kw_only=True):
    certificate: str
    cas: tuple[str, ...]
    brokers: tuple[str, ...]
    """Each is `host:port`."""
