"""Where a support archive may be saved."""

import zipfile
from contextlib import suppress
from pathlib import Path

from edgeward_protocol.errors import Conflict

EVENTS = "controller-events.json"
_MARKS = frozenset({EVENTS, "logs.txt"})


def check_replaceable(path: Path) -> None:
    """An earlier archive gives way, and no other file does."""
    if path.exists() and not (path.is_file() and _is_spare(path)):
        raise Conflict(f"{path} exists and is not a support archive, so it is not replaced: choose another name")


def _is_spare(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as earlier:
        return not _MARKS.isdisjoint(earlier.namelist())
    return path.stat().st_size == 0
