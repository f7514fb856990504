"""Who may read results, as the controller tells the broker's process: a file of topic filters by certificate name."""

import re
import secrets
from pathlib import Path

from edgeward_protocol.wire import decode, encode
from edgeward_system.durable import write_durably

Grants = dict[str, str]


def new_consumer_id() -> str:
    """A name that is given again gets another id, so the old certificate stays cut off."""
    return f"consumer-{secrets.token_hex(10)}"


def is_consumer_id(text: str) -> bool:
    return re.fullmatch("consumer-[0-9a-f]{20}", text) is not None


def write_grants(path: Path, grants: Grants) -> None:
    write_durably(path, encode(grants))


def read_grants(path: Path) -> Grants:
    return decode(path.read_bytes(), Grants, str(path))
