"""Sources, from Python."""

import os
from pathlib import Path

from edgeward.api import Api
from edgeward.cameras.locations import check_not_url, locate
from edgeward_protocol.api.sources import (
    SettingsChange,
    SourceAddition,
    SourceAdditions,
    SourceChange,
    SourceSelection,
    SourceStatus,
)
from edgeward_protocol.errors import EdgewardError
from edgeward_protocol.names import check_word

Location = str | os.PathLike[str]
Statuses = list[SourceStatus]


class Sources:
    """A change lasts: it also holds for devices that are down, or that come to match its selector later."""

    def __init__(self, api: Api) -> None:
        self._api = api

    def add(
        self,
        selector: str,
        workload: str,
        url: Location,
        *,
        name: str | None = None,
        settings: SettingsChange | None = None,
        later: bool = False,
    ) -> Statuses:
        """Adding a name or URL again keeps its settings. With `later`, the selector may match no device yet."""
        _check(selector, workload)
        if name is not None:
            check_word(check_not_url(name, "source name"), "source name")
        addition = SourceAddition(
            selector=selector, workload=workload, url=locate(url), name=name, settings=settings or SettingsChange()
        )
        return self._add((addition,), later)

    def import_csv(self, path: Location, *, later: bool = False) -> Statuses:
        """Adds every row, or none."""
        from edgeward.cameras.sheets import read_sheet

        return self._add(read_sheet(Path(path)), later)

    def set(
        self,
        selector: str,
        workload: str,
        source: str | None = None,
        *,
        url: Location | None = None,
        settings: SettingsChange | None = None,
    ) -> Statuses:
        """`source` is a name or URL; without it, every source of the workload changes."""
        _check(selector, workload)
        change = SourceChange(
            selector=selector,
            workload=workload,
            source=_source(source),
            url=None if url is None else locate(url),
            settings=settings or SettingsChange(),
        )
        return _took_certificate(self._api.post(Statuses, change, "sources", "changes"), [change.settings])

    def remove(self, selector: str, workload: str, source: str | None = None) -> Statuses:
        _check(selector, workload)
        selection = SourceSelection(selector=selector, workload=workload, source=_source(source))
        return self._api.post(Statuses, selection, "sources", "removals")

    def list(self, selector: str = "all", *, workload: str | None = None) -> Statuses:
        return self._api.get(Statuses, "sources", selector=check_not_url(selector, "selector"), workload=workload)

    def _add(self, additions: tuple[SourceAddition, ...], later: bool) -> Statuses:
        added = self._api.post(Statuses, SourceAdditions(sources=additions, later=later), "sources")
        return _took_certificate(added, [each.settings for each in additions])


def _took_certificate(found: Statuses, changes: list[SettingsChange]) -> Statuses:
    """An older controller passes over the field, and the operator would believe the camera to be checked."""
    if found and any(each.certificate for each in changes) and not any(each.settings.certificate for each in found):
        raise EdgewardError("the controller is too old to take a certificate, and took only the rest: update it")
    return found


def _check(selector: str, workload: str) -> None:
    check_not_url(selector, "selector")
    check_word(check_not_url(workload, "workload"), "workload")


def _source(text: str | None) -> str | None:
    return locate(text) if text and set(text) & set("/\\") and os.path.lexists(text) else text
