"""Follows the tuning of a source on its device, and turns its result into a change of settings."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from edgeward.api import Api
from edgeward_protocol.api.sources import SettingsChange, SourceStatus
from edgeward_protocol.errors import BadInput, EdgewardError, NotFound, Unreachable, suggest
from edgeward_protocol.serving.tuning import (
    ABANDONED_AFTER_S,
    PollTuning,
    Shortcuts,
    StartTuning,
    Tuning,
    TuningProgress,
)

POLL_EVERY_S = 0.5


def device_to_tune(sources: Sequence[SourceStatus], selector: str, workload: str, name: str | None) -> str:
    """Return the one device that has the source, given the workload's sources on all that the selector matches."""
    placed = [one for one in sources if one.device]
    devices = sorted({one.device for one in placed if one.device and name in (None, one.name)})
    if not placed:
        raise NotFound(f'no device that matches "{selector}" has a source for "{workload}": see `edgeward source list`')
    if not devices:
        hint = suggest(name or "", {one.name for one in placed})
        raise NotFound(f'"{workload}" has no source "{name}" on "{selector}"{hint}')
    if len(devices) > 1:
        raise BadInput(
            f'"{selector}" matches {len(devices)} devices, and each camera needs its own tuning: '
            f"name one, such as {devices[0]}"
        )
    return devices[0]


def run_tuning(api: Api, device: str, workload: str, request: StartTuning, on_step: Callable[[str], object]) -> Tuning:
    """Start a tuning and wait for its result, across short outages. An interruption cancels it."""

    def poll(*, cancel: bool = False) -> TuningProgress:
        request = PollTuning(id=tuning_id, cancel=cancel)
        return api.post(TuningProgress, request, "workloads", workload, "tunings", "polls", device=device)

    progress = api.post(TuningProgress, request, "workloads", workload, "tunings", device=device)
    tuning_id, heard_s = progress.id, time.monotonic()
    try:
        while not (progress.result or progress.failure):
            time.sleep(POLL_EVERY_S)
            try:
                before, progress, heard_s = progress, poll(), time.monotonic()
            except Unreachable:
                if time.monotonic() > heard_s + ABANDONED_AFTER_S:
                    raise
            else:
                if progress.step and progress.step != before.step:
                    on_step(progress.step)
    except KeyboardInterrupt:
        with suppress(EdgewardError):
            poll(cancel=True)
        raise
    if progress.failure:
        raise progress.failure.error()
    assert progress.result
    return progress.result


def change_to(chosen: Shortcuts, request: StartTuning) -> SettingsChange:
    """Return the change that gives a source these shortcuts and no others. Footage leaves its stream as it is."""
    unset = [name for name in ("max_fps", "motion", "detect_every") if getattr(chosen, name) is None]
    return SettingsChange(
        max_fps=chosen.max_fps,
        motion=chosen.motion,
        detect_every=chosen.detect_every,
        sub_stream=request.sub_stream if chosen.sub_stream else None,
        unset=tuple(unset if chosen.sub_stream or request.footage else [*unset, "sub_stream"]),
    )
