"""Every device's row and facts, read again only when it has changed.

Changes are found by comparing a few short columns. That needs no help from whoever writes, on whichever replica,
and cannot miss a transaction that commits late, as a counter can.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import ColumnElement
from sqlalchemy.orm import Session

from edgeward_controller.inventory.scopes import SCOPE, facts_in_scope, scoped
from edgeward_controller.inventory.tables import DeviceRow
from edgeward_controller.live.rows import Hardware, fingerprints, read_rows
from edgeward_controller.telemetry.statements import in_lists
from edgeward_protocol.api.live import LiveDevice
from edgeward_protocol.selectors import Facts, Selector, parse_selector

Fingerprint = tuple[object, ...]

MAX_NAMES_LOOKED_UP = 100


class Entry(NamedTuple):
    fingerprint: Fingerprint
    row: LiveDevice


class Directory:
    """Threads share it with no lock: an entry is replaced whole, and is used only while its fingerprint holds."""

    def __init__(self) -> None:
        self.hardware: Hardware = {}
        self._entries: dict[str, Entry] = {}

    def load(self, db: Session, prints: Mapping[str, Fingerprint], now: float) -> list[Entry]:
        """At least as new as `prints`, and in their order."""
        entries = self._entries
        stale = [key for key, one in prints.items() if key not in entries or entries[key].fingerprint != one]
        with scoped(None):
            for some in in_lists(stale):
                current = fingerprints(db, now, DeviceRow.id.in_(some))
                for row in read_rows(db, some, self.hardware, now):
                    entries[row.id] = Entry(current.get(row.id, ()), row)
        return [entries[key] for key in prints if key in entries]

    def facts(self, row: LiveDevice) -> Facts:
        """Made when asked for: kept for each device, they would be much of the controller's memory."""
        return row.facts(self.hardware)

    def in_scope(self, row: LiveDevice) -> bool:
        return SCOPE.get() is None or facts_in_scope(self.facts(row))

    def select(self, db: Session, text: str, now: float) -> list[LiveDevice]:
        """Those in the caller's scope, in the order of names."""
        selector, everything = parse_selector(text), Selector()
        rows = [entry.row for entry in self.load(db, fingerprints(db, now, *_narrowing(selector)), now)]
        return [
            row for row in rows if (selector == everything or selector.matches(self.facts(row))) and self.in_scope(row)
        ]


def _narrowing(selector: Selector) -> Sequence[ColumnElement[bool]]:
    """So that one device's chart does not cost a look at the whole fleet."""
    wanted = [(DeviceRow.name, [value for term in selector.names for value in term.values])]
    columns = {"id": DeviceRow.id, "name": DeviceRow.name}
    wanted += [(columns[t.key], list(t.values)) for t in selector.terms if t.key in columns and t.relation == "="]
    return [
        column.in_(values)
        for column, values in wanted
        if 0 < len(values) <= MAX_NAMES_LOOKED_UP and all("*" not in one and one.isprintable() for one in values)
    ]
