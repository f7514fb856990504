"""The next step of a rollout, as a pure function of where its devices stand."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from edgeward_protocol.api.deployments import Policy, RolloutState

DEFAULT_FAILURE_SHARE = 0.1
DEFAULT_MAX_DOWNLOADS = 100
MAX_SILENT_CANARIES = 3
"""A release that takes devices off the network must not be fed one stand-in after another."""


class Phase(Enum):
    WAITING = auto()
    DOWNLOADING = auto()
    PROVING = auto()
    UNWATCHED = auto()
    """It runs, and no telemetry has come yet."""
    HEALTHY = auto()
    FAILED = auto()
    ASIDE = auto()
    """Incompatible, pinned, held, or in a state that this release does not know: it neither blocks nor passes."""


@dataclass(frozen=True)
class Member:
    id: str
    hardware: str | None
    wave: int
    online: bool
    phase: Phase
    complaint: str = ""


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
    if progress.state in (RolloutState.ROLLING, RolloutState.PAUSED) and (
        reason := _overspent(progress, members, policy)
    ):
        return Step(replace(progress, state=RolloutState.HALTED, reason=reason))
    if progress.state not in (RolloutState.ROLLING, RolloutState.DONE):
        return Step(progress)
    due = _due(progress, members)
    if progress.state is RolloutState.ROLLING:
        before, progress = progress, _at_gate(progress, members, due, policy.soak_s or 0, now)
        if progress.wave > before.wave:
            return next_step(progress, members, policy, now=now, window_open=window_open)
    else:
        progress = replace(progress, reason="")
    if due and not window_open:
        return Step(replace(progress, reason=f"waits for the window {policy.window}"))
    downloading = sum(member.online and member.phase is Phase.DOWNLOADING for member in members)
    room = max(0, (policy.max_downloads or DEFAULT_MAX_DOWNLOADS) - downloading)
    return Step(progress, tuple(member.id for member in due[:room]))


def _overspent(progress: Progress, members: Sequence[Member], policy: Policy) -> str | None:
    failed = [member for member in members if member.phase is Phase.FAILED]
    budget = policy.max_failures
    if budget is None:
        gated = any(
            limit is not None for limit in (policy.max_error_percent, policy.max_p99_ms, policy.max_temperature_c)
        )
        if progress.waves == 1 and not (policy.soak_s or gated):
            return None
        budget = int(DEFAULT_FAILURE_SHARE * sum(member.wave <= progress.wave for member in members))
    if len(failed) <= budget:
        return None
    return f"{len(failed)} failed in wave {progress.wave}, and the budget is {budget}; {failed[0].complaint}"


def _due(progress: Progress, members: Sequence[Member]) -> list[Member]:
    """Who should start: the open waves, and a stand-in for each kind of hardware that has no witness in them."""
    ready = [member for member in members if member.online and member.phase is Phase.WAITING]
    due = [member for member in ready if member.wave <= progress.wave]
    active = (Phase.DOWNLOADING, Phase.PROVING, Phase.UNWATCHED, Phase.HEALTHY)
    covered = {member.hardware for member in (*due, *(m for m in members if m.online and m.phase in active))}
    for member in ready:
        if member.hardware is not None and member.hardware not in covered:
            covered.add(member.hardware)
            silent = sum(m.hardware == member.hardware and not m.online and m.phase in active for m in members)
            if silent < MAX_SILENT_CANARIES:
                due.append(member)
    return due


def _at_gate(
    progress: Progress, members: Sequence[Member], due: Sequence[Member], soak_s: float, now: float
) -> Progress:
    def shut(reason: str) -> Progress:
        return replace(progress, soak_started=None, reason=reason)

    online = [member for member in members if member.online]
    if busy := len(due) + sum(member.phase in (Phase.DOWNLOADING, Phase.PROVING) for member in online):
        return shut(f"{busy} still updating")
    running = [member for member in online if member.phase in (Phase.UNWATCHED, Phase.HEALTHY)]
    last = progress.wave >= progress.waves
    if not running:
        if last and all(member.phase in (Phase.FAILED, Phase.ASIDE) for member in members):
            return replace(progress, state=RolloutState.DONE, reason="")
        return shut("no device that is online runs it yet")
    witnessed = {member.hardware for member in running} | {None}
    if any(member.phase is Phase.WAITING and member.hardware not in witnessed for member in online):
        return shut(f"{MAX_SILENT_CANARIES} devices of one kind went offline after taking it")
    started = now if progress.soak_started is None else progress.soak_started
    if soak_s and (now < started + soak_s or any(member.phase is Phase.UNWATCHED for member in running)):
        reason = f"soaks for {soak_s:g} s" if now < started + soak_s else "waits for telemetry"
        return replace(progress, soak_started=started, reason=reason)
    if last:
        return replace(progress, state=RolloutState.DONE, reason="")
    return Progress(progress.state, progress.wave + 1, progress.waves)
