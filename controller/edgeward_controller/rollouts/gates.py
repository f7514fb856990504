"""The next step of a rollout, as a pure function of where its devices stand."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from edgeward_protocol.api.deployments import UNDER_WAY_STATES, Policy, RolloutState

DEFAULT_FAILURE_SHARE = 0.1
DEFAULT_MAX_DOWNLOADS = 100
MAX_SILENT = 3
SILENT_SHARE = 0.25
"""Devices that took a release and say nothing of it. Beyond a few, the release may be the cause."""


class Phase(Enum):
    WAITING = auto()
    DOWNLOADING = auto()
    PROVING = auto()
    UNWATCHED = auto()
    """It runs, and no telemetry has come yet."""
    HEALTHY = auto()
    FAILED = auto()
    STALLED = auto()
    """Held, stuck, or in a state that this release does not know. It has the order, and may act on it any time."""
    ASIDE = auto()
    """Incompatible, pinned, leased or quarantined."""


_BUSY = (Phase.DOWNLOADING, Phase.PROVING)
_RUNNING = (Phase.UNWATCHED, Phase.HEALTHY)


@dataclass(frozen=True)
class Member:
    id: str
    hardware: str | None
    wave: int
    online: bool
    phase: Phase
    complaint: str = ""
    expected: bool = False
    """It was online when the controller last stopped, and has not had time to come back."""

    @property
    def is_active(self) -> bool:
        return self.online and self.phase in (*_BUSY, *_RUNNING)

    @property
    def is_silent(self) -> bool:
        return self.phase is Phase.STALLED or (not self.online and self.phase in (*_BUSY, *_RUNNING))


@dataclass(frozen=True)
class Progress:
    state: RolloutState
    wave: int
    waves: int
    soak_started: float | None = None
    reason: str = ""


@dataclass(frozen=True)
class Step:
    progress: Progress
    release: tuple[str, ...] = ()
    """These devices start now, as part of the current wave."""


def next_step(progress: Progress, members: Sequence[Member], policy: Policy, *, now: float, window_open: bool) -> Step:
    under_way = progress.state in UNDER_WAY_STATES
    if under_way and (reason := _overspent(progress, members, policy)):
        return Step(replace(progress, state=RolloutState.HALTED, reason=reason))
    if progress.state not in (RolloutState.ROLLING, RolloutState.DONE):
        return Step(progress)
    due = [
        member for member in members if member.online and member.phase is Phase.WAITING and member.wave <= progress.wave
    ]
    if progress.state is RolloutState.DONE:
        progress = replace(progress, reason="")
    elif any(member.expected for member in members):
        progress = replace(progress, reason="waits for devices to connect again")
    else:
        due += _stand_ins(progress, members, due)
        before, progress = progress, _at_gate(progress, members, due, policy, now)
        if progress.wave > before.wave:
            return next_step(progress, members, policy, now=now, window_open=window_open)
    if due and not window_open:
        return Step(replace(progress, reason=f"waits for the window {policy.window}"))
    downloading = sum(member.online and member.phase is Phase.DOWNLOADING for member in members)
    room = max(0, (policy.max_downloads or DEFAULT_MAX_DOWNLOADS) - downloading)
    return Step(progress, tuple(member.id for member in due[:room]))


def _overspent(progress: Progress, members: Sequence[Member], policy: Policy) -> str | None:
    failed = [member for member in members if member.phase is Phase.FAILED]
    budget = policy.max_failures
    if budget is None:
        if progress.waves == 1 and not policy.watches_health:
            return None
        budget = int(DEFAULT_FAILURE_SHARE * sum(member.wave <= progress.wave for member in members))
    if len(failed) <= budget:
        return None
    return f"{len(failed)} failed in wave {progress.wave}, and the budget is {budget}; {failed[0].complaint}"


def _stand_ins(progress: Progress, members: Sequence[Member], due: Sequence[Member]) -> list[Member]:
    """From later waves: one for each kind of hardware that has no witness, and one for a wave that has none."""
    witnesses = [*due, *(member for member in members if member.is_active)]
    covered = {member.hardware for member in witnesses}
    wave_is_covered = any(member.wave >= progress.wave and member.hardware for member in witnesses)
    silent = Counter(member.hardware for member in members if member.is_silent)
    silent_in_wave = sum(member.is_silent and member.wave == progress.wave for member in members)
    chosen = []
    for member in members:
        if member.online and member.phase is Phase.WAITING and member.wave > progress.wave and member.hardware:
            for_kind = member.hardware not in covered and silent[member.hardware] < MAX_SILENT
            if for_kind or (member.hardware in covered and not wave_is_covered and silent_in_wave < MAX_SILENT):
                chosen.append(member)
                covered.add(member.hardware)
                wave_is_covered = True
    return chosen


def _at_gate(
    progress: Progress, members: Sequence[Member], due: Sequence[Member], policy: Policy, now: float
) -> Progress:
    last = progress.wave >= progress.waves
    if last and all(member.phase in (Phase.FAILED, Phase.ASIDE) for member in members):
        return replace(progress, state=RolloutState.DONE, reason="")
    busy = len(due) + sum(member.online and member.phase in _BUSY for member in members)
    doubt = _doubt(progress, members)
    # Once a soak has begun, a reboot here and a late-comer there do not start it again.
    if doubt or (busy and progress.soak_started is None):
        return replace(progress, soak_started=None, reason=f"{busy} still updating" if busy else doubt or "")
    started, soak_s = now if progress.soak_started is None else progress.soak_started, policy.soak_s or 0
    if now < started + soak_s:
        return replace(progress, soak_started=started, reason=f"soaks for {soak_s:g} s")
    if policy.watches_health and any(member.online and member.phase is Phase.UNWATCHED for member in members):
        return replace(progress, soak_started=started, reason="waits for telemetry")
    if last:
        return replace(progress, state=RolloutState.DONE, reason="")
    return Progress(progress.state, progress.wave + 1, progress.waves)


def _doubt(progress: Progress, members: Sequence[Member]) -> str | None:
    """Why what the devices say so far is no evidence for going on."""
    in_wave = [
        member
        for member in members
        if member.wave == progress.wave and member.phase not in (Phase.WAITING, Phase.ASIDE)
    ]
    silent = sum(member.is_silent for member in in_wave)
    if silent >= MAX_SILENT and silent > SILENT_SHARE * len(in_wave):
        return f"{silent} devices of this wave took it, and are offline, held or stuck"
    # A device that has run it and is only restarting still counts, so that one canary's reboot ends no soak.
    counted = _RUNNING if progress.soak_started is None else (*_RUNNING, Phase.PROVING)
    running = [member for member in members if member.online and member.phase in counted]
    if not running:
        return "no device that is online runs it yet"
    waiting = {
        member.hardware
        for member in members
        if member.online and member.phase is Phase.WAITING and member.wave > progress.wave
    } - {None}
    if waiting - {member.hardware for member in running}:
        return "the devices of one kind that took it are offline, held or stuck"
    if waiting and not any(member.wave == progress.wave for member in running):
        return "no device of this wave runs it yet"
    return None
