"""The sub-client that connects cameras, videos and folders to workloads."""

import os
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from edgeward.api import SubClient
from edgeward.cameras.settings import check_not_url, resolve_location
from edgeward.cameras.tuning import change_to, device_to_tune, run_tuning
from edgeward_protocol.api.capacity import Capacity
from edgeward_protocol.api.sources import (
    SettingsChange,
    SourceAddition,
    SourceAdditions,
    SourceChange,
    SourceSelection,
    SourceStatus,
)
from edgeward_protocol.names import check_word
from edgeward_protocol.serving.tuning import StartTuning, Tuning

Location = str | os.PathLike[str]
Statuses = list[SourceStatus]
Capacities = list[Capacity]


class Sources(SubClient):
    """`client.sources`: the cameras, videos and folders that feed workloads.

    Changes are stored as rules, so they also apply to devices that are offline or that match the selector later.
    Each method returns the status of the sources that it touched. After `add`, `import_csv` and `set`, each has
    the `capacity` of its device.
    """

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
        """Feed a workload from a source. Adding the same name or URL again keeps its settings.

        Args:
            url: An RTSP, RTMP or MJPEG URL, /dev/videoN, or a video file or picture folder on the device.
            name: The default is the file's name, or `camera`, `camera-2` and so on.
            later: Accept a selector that matches no device yet.
        """
        _check(selector, workload)
        if name is not None:
            check_word(check_not_url(name, "source name"), "source name")
        addition = SourceAddition(
            selector=selector,
            workload=workload,
            url=resolve_location(url),
            name=name,
            settings=settings or SettingsChange(),
        )
        return self._add((addition,), later)

    def import_csv(self, path: Location, *, later: bool = False) -> Statuses:
        """Add a source for every row of a CSV file, or none if a row is invalid."""
        from edgeward.csv_import import read_camera_list

        return self._add(read_camera_list(Path(path)), later)

    def set(
        self,
        selector: str,
        workload: str,
        source: str | None = None,
        *,
        url: Location | None = None,
        settings: SettingsChange | None = None,
    ) -> Statuses:
        """Change the URL or settings of `source`, which is a name or URL, or else of all the workload's sources."""
        _check(selector, workload)
        change = SourceChange(
            selector=selector,
            workload=workload,
            source=_source(source),
            url=None if url is None else resolve_location(url),
            settings=settings or SettingsChange(),
        )
        return self._api.post(Statuses, change, "sources", "changes")

    def remove(self, selector: str, workload: str, source: str | None = None) -> Statuses:
        """Remove `source`, which is a name or URL, or else all the workload's sources."""
        _check(selector, workload)
        selection = SourceSelection(selector=selector, workload=workload, source=_source(source))
        return self._api.post(Statuses, selection, "sources", "removals")

    def list(self, selector: str = "all", *, workload: str | None = None, seconds: float | None = None) -> Statuses:
        """List sources with their states and settings. Passwords are redacted.

        Args:
            seconds: Also count each source's frames over so long a time, as `recent`.
        """
        check_not_url(selector, "selector")
        return self._api.get(Statuses, "sources", selector=selector, workload=workload, seconds=seconds)

    def capacity(self, selector: str = "all") -> Capacities:
        """Estimate whether each device that has live cameras can carry them."""
        return self._api.get(Capacities, "sources", "capacity", selector=check_not_url(selector, "selector"))

    def tune(
        self,
        selector: str,
        workload: str,
        source: str | None = None,
        *,
        seconds: float | None = None,
        footage: Location | None = None,
        sub_stream: str | None = None,
        max_loss: float = 0.0,
        apply: bool = False,
        on_step: Callable[[str], object] = lambda step: None,
    ) -> Tuning:
        """Count footage of a source at full rate on its device, and find the cheapest settings that count the same.

        Args:
            selector: It must match one device that has the source.
            source: Its name, which may be left out if the workload has only one on the device.
            seconds: How long to record the camera (120), or how much of a file to use (up to an hour).
            footage: A video file on the device, in place of a recording.
            sub_stream: The path or URL of the camera's smaller stream, to try that too.
            max_loss: The share of the events that may be missed or extra.
            apply: Give the source the settings of `best`, if there is one and the source is a camera.
            on_step: Called with a line of progress.
        """
        _check(selector, workload)
        request = StartTuning(
            source=source and check_word(check_not_url(source, "source name"), "source name"),
            seconds=seconds,
            footage=None if footage is None else resolve_location(footage),
            sub_stream=sub_stream,
            max_loss=max_loss,
        )
        device = device_to_tune(self.list(selector, workload=workload), selector, workload, source)
        tuning = replace(run_tuning(self._api, device, workload, request, on_step), device=device)
        if apply and tuning.best and tuning.best != tuning.current and not tuning.is_file:
            self.set(device, workload, tuning.source, settings=change_to(tuning.best.settings, request))
        return tuning

    def _add(self, additions: tuple[SourceAddition, ...], later: bool) -> Statuses:
        return self._api.post(Statuses, SourceAdditions(sources=additions, later=later), "sources")


def _check(selector: str, workload: str) -> None:
    check_not_url(selector, "selector")
    check_word(check_not_url(workload, "workload"), "workload")


def _source(text: str | None) -> str | None:
    return resolve_location(text) if text and set(text) & set("/\\") and os.path.lexists(text) else text
