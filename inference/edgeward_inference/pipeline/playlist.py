"""The order in which a folder's pictures are played."""

import hashlib
import logging
import time
from contextlib import suppress
from pathlib import Path

from edgeward_inference.sources.frames import list_pictures
from edgeward_system.durable import sync_so_far, write_durably

log = logging.getLogger(__name__)

SETTLE_S = 0.5
"""A new picture must stay unchanged for this long, or it may still be being written."""
SCAN_SHARE = 0.02
"""Of a core, the most that is spent on listing a large folder again."""
SPARE_LINES = 1000


class Playlist:
    """Gives each picture a place: at first in the order of their names, and later ones in the order of their arrival.

    A picture is known by its name, size and time of change, so one that is overwritten is a new picture. The journal
    has a line for each, with its place and a digest of those three.
    """

    def __init__(self, folder: Path, journal: Path) -> None:
        self._folder, self._journal = folder, journal
        self._places: dict[str, int] = {}
        self._is_saved = False
        self._unsettled: set[str] = set()
        self._scan_at_s = 0.0
        self.files: dict[int, Path] = {}
        """By place, in order: the pictures that were there at the last scan."""
        with suppress(OSError):
            for line in journal.read_text("ascii", "replace").split("\n")[:-1]:
                place, _, key = line.partition(" ")
                if place.isdigit():
                    self._places[key] = int(place)

    @property
    def is_scan_due(self) -> bool:
        return time.monotonic() >= self._scan_at_s

    def restart(self) -> None:
        """Forget the order, for another pass through the whole folder."""
        self._places, self._is_saved = {}, False
        self._journal.unlink(missing_ok=True)

    def scan(self, *, save: bool) -> None:
        """List the folder, and give new pictures their places. With `save`, those outlast a restart."""
        started_s = time.monotonic()
        found = {}
        for file in list_pictures(self._folder):
            with suppress(FileNotFoundError):
                status = file.stat()
                identity = ascii((file.name, status.st_size, status.st_mtime_ns)).encode()
                found[hashlib.blake2b(identity, digest_size=10).hexdigest()] = file
        self._scan_at_s = time.monotonic() + max(SETTLE_S, (time.monotonic() - started_s) / SCAN_SHARE)
        fresh = [key for key in found if key not in self._places]
        settled = [key for key in fresh if key in self._unsettled or not self._places]
        added = {key: place for place, key in enumerate(settled, max(self._places.values(), default=-1) + 1)}
        self._unsettled = set(fresh)
        self._places |= added
        if added and len(self._places) > 2 * len(found) + SPARE_LINES:
            self._places = {key: place for key, place in self._places.items() if key in found}
            self._is_saved = False
        self.files = {place: found[key] for key, place in self._places.items() if key in found}
        if save and (added or not self._is_saved):
            self._save(added)

    def _save(self, added: dict[str, int]) -> None:
        try:
            if not self._is_saved:
                write_durably(self._journal, _as_lines(self._places))
            else:
                with self._journal.open("ab") as file:
                    file.write(_as_lines(added))
                    sync_so_far(self._journal, file)
            self._is_saved = True
        except OSError as error:
            self._is_saved = False
            log.warning("cannot save %s: %s", self._journal, error.strerror)


def _as_lines(places: dict[str, int]) -> bytes:
    return "".join(f"{place} {key}\n" for key, place in places.items()).encode()
