"""Advances rollouts: gathers their devices' state and telemetry, and carries out what `gates.next_step` decides."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from sqlalchemy import exists, select
from sqlalchemy.orm import Session

from edgeward_controller.domain.benches.gate import BenchGate, bench_gate_of
from edgeward_controller.domain.bundles.compatibility import VariantMatcher, variant_matcher
from edgeward_controller.domain.rollouts.assignments import release, undo
from edgeward_controller.domain.rollouts.canary_analysis import Analysis, Observation, analyse
from edgeward_controller.domain.rollouts.gates import Evidence, Member, Phase, Progress, complaint, next_step
from edgeward_controller.domain.rollouts.schedule import parse_window
from edgeward_controller.store.device_cache import CachedDevice, view_of
from edgeward_controller.store.devices import rows_of, workloads_of
from edgeward_controller.store.locks import Lock, lock, takes_locks
from edgeward_controller.store.tables import BundleRow, DeploymentRow, WorkloadRow
from edgeward_controller.store.unit_of_work import UnitOfWork
from edgeward_controller.store.workload_health import WorkloadHealth
from edgeward_protocol.api.benches import BenchResult
from edgeward_protocol.api.deployments import UNDER_WAY_STATES, UNDONE_STATES, Action, Policy, RolloutState
from edgeward_protocol.mqtt.reported import State
from edgeward_protocol.mqtt.sources import SourceState
from edgeward_protocol.serving.proofs import REFERENCE_FRAMES

MAX_CONTROL_DEVICES = 100
"""Each is written to at every sample, and more would add little."""


def workloads_in(db: Session, deployment: DeploymentRow) -> list[WorkloadRow]:
    """Return the rows for which a deployment counts. They are for reading only."""
    return [entry.workloads[deployment.name] for entry in view_of(db).members.get(deployment.id, ())]


def lock_deployments(db: Session, deployments: Iterable[DeploymentRow]) -> None:
    """Lock deployments and read them again. Only the holder may change a rollout's state, or start its devices."""
    held = db.info.setdefault(DeploymentRow, set())
    if takes_locks(db) and (ids := {one.id for one in deployments} - held):
        query = select(DeploymentRow).where(DeploymentRow.id.in_(ids)).order_by(DeploymentRow.id)
        db.scalars(query.with_for_update(key_share=True).execution_options(populate_existing=True)).all()
        held |= ids


def _lock_members(
    uow: UnitOfWork, deployment: DeploymentRow, ids: Sequence[str], *, skip_locked: bool = False
) -> list[WorkloadRow]:
    """Load the workloads of these devices, without those that another deployment has taken since the view."""
    workloads = workloads_of(rows_of(uow.db, ids, skip_locked=skip_locked), deployment.name)
    return [one for one in workloads if one.deployment_id == deployment.id]


def has_source(workload: WorkloadRow) -> bool:
    return any(one.workload == workload.name for one in workload.device.source_reports or ())


def analyse_wave(deployment: DeploymentRow, workloads: Sequence[WorkloadRow]) -> Analysis:
    wave, policy = deployment.wave, deployment.policy
    started = [one for one in workloads if one.released and one.wave == wave]
    if not (policy.watches_health or any(map(has_source, started))):
        return Analysis()
    # A device that a halt has sent back keeps the figures that led to it.
    updated = [_observe(one) for one in started if one.health.samples or _is_running_or_starting(one)]
    control = [Observation(one.device.name, one.health) for one in workloads if one.health.is_control]
    return analyse(updated, control, policy)


def choose_control_group(uow: UnitOfWork, deployment: DeploymentRow, workloads: Sequence[WorkloadRow]) -> None:
    """Watch some cameras of the last waves afresh, so that they cover the same time as the wave that begins."""
    waiting = [one for one in workloads if one.wave > deployment.wave and one.serving and has_source(one)]
    waiting.sort(key=lambda one: (not one.health.is_control, not one.device.online, -one.wave))
    ids = [one.device_id for one in waiting[:MAX_CONTROL_DEVICES]]
    for workload in _lock_members(uow, deployment, ids):
        if not workload.released:
            workload.health = WorkloadHealth(is_control=True)


def _is_running_or_starting(workload: WorkloadRow) -> bool:
    """Return whether a device runs the version or is starting it. One whose worker has crashed is starting it again."""
    state = workload.verdict.state if workload.verdict else None
    return state == State.RUNNING or (state == State.PROVING and workload.device.online)


def _observe(workload: WorkloadRow) -> Observation:
    report, device = workload.verdict, workload.device
    proofs = (
        [one for one in report.proofs if one.variant == report.serving.variant] if report and report.serving else []
    )
    checks = [proof.check(REFERENCE_FRAMES) for proof in proofs]
    idle = (SourceState.DOWN, SourceState.ENDED)
    return Observation(
        device.name,
        workload.health,
        has_live_source=any(
            one.workload == workload.name and (one.state not in idle or one.is_model_failing)
            for one in device.source_reports or ()
        ),
        passed_reference_frames=any(check and check.passed for check in checks),
        more_accurate=frozenset(one.source for proof in proofs for one in proof.labelled_frames if one.is_better),
    )


log = logging.getLogger(__name__)

STUCK_S = 1800.0
"""A device that gets no further in this time stops blocking its wave."""

_PHASES: dict[str, Phase] = {
    State.PENDING: Phase.DOWNLOADING,
    State.DOWNLOADING: Phase.DOWNLOADING,
    State.PROVING: Phase.PROVING,
    State.INCOMPATIBLE: Phase.INCOMPATIBLE,
    State.REJECTED: Phase.FAILED,
    State.ROLLED_BACK: Phase.FAILED,
}


class _MemberContext(NamedTuple):
    """All that a member depends on, besides its device and the time."""

    name: str
    fitting: VariantMatcher
    policy: Policy
    bench: BenchGate | None


class _TimedMember(NamedTuple):
    member: Member
    stuck_at: float
    expected_until: float
    has_source: bool


def advance_rollouts(uow: UnitOfWork) -> None:
    """Advance the rollouts under way, ended ones that a device has come back to, and failed ones that may revive."""
    view = view_of(uow.db)
    under_way = DeploymentRow.state.in_([state.value for state in UNDER_WAY_STATES])
    ended = DeploymentRow.state.in_([RolloutState.DONE.value, RolloutState.SUPERSEDED.value])
    failed = (DeploymentRow.state == RolloutState.FAILED.value) & DeploymentRow.id.in_(view.members)
    due = under_way | (ended & DeploymentRow.id.in_(view.awaited)) | failed
    deployments = uow.db.scalars(select(DeploymentRow).filter_by(action=Action.DEPLOY.value).where(due)).all()
    lock_deployments(uow.db, deployments)
    for deployment in deployments:
        advance(uow, deployment)


def advance(uow: UnitOfWork, deployment: DeploymentRow, *, is_new: bool = False) -> None:
    """Advance one rollout, unless it or a newer one of its name is still being assigned to devices."""
    lock_deployments(uow.db, [deployment])
    newer = (DeploymentRow.name == deployment.name) & (DeploymentRow.id >= deployment.id)
    if uow.db.scalar(select(exists().where(newer, ~DeploymentRow.is_assigned))):
        return
    policy, fitting = (
        deployment.policy,
        variant_matcher(uow.db.get_one(BundleRow, deployment.manifest).envelope.payload, deployment.policy.variant),
    )
    terms = _MemberContext(deployment.name, fitting, policy, bench_gate_of(uow.db, deployment.manifest, policy))
    entries, slot = view_of(uow.db).members.get(deployment.id, ()), (Member, terms.name)
    if not entries:
        if deployment.state in UNDER_WAY_STATES:
            deployment.state, deployment.reason = RolloutState.SUPERSEDED.value, "newer deployments took its devices"
        return
    if deployment.state == RolloutState.SUPERSEDED:
        # It counts for a device again, so it takes up its rollout where it was left.
        deployment.state, deployment.reason = RolloutState.ROLLING.value, ""
    standings = [entry.derive(slot, _cached_member, terms) for entry in entries]
    # A step runs for every few devices that finish, so it looks at the rows of all only where there is a gate.
    is_watched = policy.watches_health or any(map(attrgetter("has_source"), standings))
    workloads = [entry.workloads[deployment.name] for entry in entries] if is_watched else []
    before = Progress(
        RolloutState(deployment.state), deployment.wave, deployment.waves, deployment.soak_started, deployment.reason
    )
    analysis = analyse_wave(deployment, workloads)
    step = next_step(
        before,
        _members(uow, standings),
        policy,
        now=soak_time(uow, before, policy),
        window_open=not policy.window or parse_window(policy.window).is_open(uow.now),
        evidence=Evidence(analysis.failure, analysis.doubt),
    )
    after = step.progress
    deployment.wave, deployment.soak_started, deployment.reason = after.wave, after.soak_started, after.reason
    if is_new or after.wave > before.wave:
        choose_control_group(uow, deployment, workloads)
    # A device whose row is locked starts in the next step, so a rollout never waits for ingest.
    starting = _lock_members(uow, deployment, step.release, skip_locked=True)
    uow.wakes_scheduler |= len(starting) < len(step.release)
    for workload in starting:
        if _phase(workload, policy)[0] is Phase.WAITING:
            workload.wave = min(workload.wave, after.wave)
            release(uow, workload, policy)
    if after.wave > before.wave:
        uow.record(
            "wave", f"{fitting.manifest.version}: wave {after.wave} of {after.waves} starts", workload=deployment.name
        )
    if after.state is not before.state:
        set_state(uow, deployment, after.state, after.reason)


def soak_time(uow: UnitOfWork, progress: Progress, policy: Policy) -> float:
    """Return the time by which to judge a gate. A jump of the clock, or a stop of the controller, is no soak."""
    if progress.soak_started is None or not policy.soak_s:
        return uow.now
    return max(progress.soak_started, uow.expiry_time(policy.soak_s))


def promote(uow: UnitOfWork, deployment: DeploymentRow, by: str) -> None:
    """Pass the gate of the current wave on an operator's word."""
    reason, deployment.soak_started = f"wave {deployment.wave} was promoted by {by}", None
    if deployment.wave >= deployment.waves:
        set_state(uow, deployment, RolloutState.DONE, reason)
    else:
        deployment.wave += 1
        uow.record("wave", f"{reason}: wave {deployment.wave} of {deployment.waves} starts", workload=deployment.name)
        choose_control_group(uow, deployment, workloads_in(uow.db, deployment))
    advance(uow, deployment)


def set_state(uow: UnitOfWork, deployment: DeploymentRow, state: RolloutState, reason: str) -> None:
    deployment.state, deployment.reason = state.value, reason
    message = f"deployment {deployment.id} {'has' if state is RolloutState.FAILED else 'is'} {state.value}" + (
        f": {reason}" if reason else ""
    )
    uow.record("rollout", message, workload=deployment.name)
    log.info("%s: %s", deployment.name, message)
    if state in UNDONE_STATES:
        # No device joins meanwhile that would be sent neither forward nor back.
        lock(uow.db, Lock.RULES)
        members = workloads_in(uow.db, deployment)
        ids = [one.device_id for one in members if (one.released or not one.serving) and not one.device.set_aside]
        for workload in _lock_members(uow, deployment, ids):
            if not workload.device.set_aside:
                undo(uow, workload)


def _members(uow: UnitOfWork, standings: Sequence[_TimedMember]) -> list[Member]:
    now, steady_now = uow.now, uow.expiry_time(STUCK_S)
    members = list(map(attrgetter("member"), standings))
    if (
        min(map(attrgetter("stuck_at"), standings)) < steady_now
        or max(map(attrgetter("expected_until"), standings)) > now
    ):
        for place, one in enumerate(standings):
            if steady_now > one.stuck_at or one.expected_until > now:
                phase = Phase.STALLED if steady_now > one.stuck_at else one.member.phase
                members[place] = replace(one.member, phase=phase, expected=one.expected_until > now)
    return members


def _cached_member(entry: CachedDevice, terms: _MemberContext) -> _TimedMember:
    return _timed_member(entry.workloads[terms.name], terms)


def _timed_member(workload: WorkloadRow, terms: _MemberContext) -> _TimedMember:
    device, (phase, reason) = workload.device, _phase(workload, terms.policy)
    if phase is Phase.WAITING and terms.bench and terms.bench.why_held(device):
        phase = Phase.ASIDE
    hardware = terms.fitting.fit(device).hardware
    member = Member(device.id, hardware, workload.wave, device.online, phase, f"{device.name}: {reason}")
    is_busy = phase in (Phase.DOWNLOADING, Phase.PROVING)
    patience_s = max(STUCK_S, terms.fitting.manifest.proof.warm_up_s) if is_busy else math.inf
    return _TimedMember(member, workload.progressed + patience_s, device.expected_until or 0, has_source(workload))


def _phase(workload: WorkloadRow, policy: Policy) -> tuple[Phase, str]:
    if workload.pin or workload.withheld or workload.device.set_aside:
        return Phase.ASIDE, ""
    if not workload.released:
        return Phase.WAITING, ""
    if (verdict := workload.verdict) is None:
        return Phase.ASIDE if workload.replaced_on_device else Phase.DOWNLOADING, ""
    if verdict.state != State.RUNNING:
        return Phase.STALLED if verdict.held else _PHASES.get(verdict.state, Phase.STALLED), verdict.reason
    if reason := complaint(workload.health, policy):
        return Phase.UNHEALTHY, reason
    is_watched = policy.watches_health or has_source(workload)
    return Phase.UNWATCHED if is_watched and not workload.health.samples else Phase.HEALTHY, ""


def pause_after_failed_bench(uow: UnitOfWork, suite: str, results: Sequence[BenchResult]) -> None:
    """Pause rollouts that need the suite, or a later pass would send the version to all the rest at once."""
    failed = {result.manifest for result in results if not (result.passed or result.simulated)}
    query = select(DeploymentRow).filter_by(state=RolloutState.ROLLING.value)
    lock_deployments(uow.db, rolling := uow.db.scalars(query.where(DeploymentRow.manifest.in_(failed))).all())
    for deployment in rolling:
        if deployment.state == RolloutState.ROLLING and deployment.policy.require_bench == suite:
            set_state(uow, deployment, RolloutState.PAUSED, f'it failed a later run of the bench "{suite}"')
