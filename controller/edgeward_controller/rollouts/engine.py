"""Carries out the steps that `gates.next_step` decides."""

import logging
from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session, joinedload

from edgeward_bundles.manifest import Manifest
from edgeward_controller.inventory.bundles import manifest_of
from edgeward_controller.inventory.change import Change
from edgeward_controller.inventory.tables import BundleRow, DeploymentRow, DeviceRow, WorkloadRow
from edgeward_controller.rollouts.fitting import candidate
from edgeward_controller.rollouts.gates import Member, Phase, Progress, next_step
from edgeward_controller.rollouts.health import complaint
from edgeward_controller.rollouts.orders import release, undo
from edgeward_controller.rollouts.windows import parse_window
from edgeward_protocol.api.deployments import UNDER_WAY_STATES, UNDONE_STATES, Action, Policy, RolloutState
from edgeward_protocol.mqtt.reported import State

log = logging.getLogger(__name__)

STUCK_S = 1800.0
"""A device that gets no further in this time stops blocking its wave."""

_PHASES: dict[str, Phase] = {
    State.PENDING: Phase.DOWNLOADING,
    State.DOWNLOADING: Phase.DOWNLOADING,
    State.PROVING: Phase.PROVING,
    State.INCOMPATIBLE: Phase.ASIDE,
    State.REJECTED: Phase.FAILED,
    State.ROLLED_BACK: Phase.FAILED,
}


def members_of(db: Session, deployment: DeploymentRow) -> Sequence[WorkloadRow]:
    query = select(WorkloadRow).filter_by(deployment_id=deployment.id).options(joinedload(WorkloadRow.device))
    return db.scalars(query).all()


def advance_all(change: Change) -> None:
    """Rollouts under way, and finished ones that a device has come back to."""
    catching_up = (
        select(WorkloadRow.deployment_id)
        .join(DeviceRow)
        .where(DeviceRow.online, ~WorkloadRow.released, WorkloadRow.pin.is_(None))
        .where(DeviceRow.quarantine.is_(None), DeviceRow.loan.is_(None))
    )
    under_way = DeploymentRow.state.in_([state.value for state in UNDER_WAY_STATES])
    finished = (DeploymentRow.state == RolloutState.DONE.value) & DeploymentRow.id.in_(catching_up)
    for deployment in change.db.scalars(
        select(DeploymentRow).filter_by(action=Action.DEPLOY.value).where(under_way | finished)
    ).all():
        advance(change, deployment)


def advance(change: Change, deployment: DeploymentRow) -> None:
    workloads = {workload.device_id: workload for workload in members_of(change.db, deployment)}
    if not workloads:
        deployment.state, deployment.reason = RolloutState.SUPERSEDED.value, "newer deployments took its devices"
        return
    policy = deployment.policy
    manifest = manifest_of(change.db.get_one(BundleRow, deployment.manifest))
    before = Progress(
        RolloutState(deployment.state), deployment.wave, deployment.waves, deployment.soak_started, deployment.reason
    )
    step = next_step(
        before,
        [_member(change, workload, manifest, policy) for workload in workloads.values()],
        policy,
        now=change.now,
        window_open=not policy.window or parse_window(policy.window).is_open(change.now),
    )
    after = step.progress
    deployment.wave, deployment.soak_started, deployment.reason = after.wave, after.soak_started, after.reason
    for device_id in step.release:
        workloads[device_id].wave = min(workloads[device_id].wave, after.wave)
        release(change, workloads[device_id], policy)
    if after.wave > before.wave:
        change.record(
            "wave", f"{manifest.version}: wave {after.wave} of {after.waves} starts", workload=deployment.name
        )
    if after.state is not before.state:
        set_state(change, deployment, after.state, after.reason)


def set_state(change: Change, deployment: DeploymentRow, state: RolloutState, reason: str) -> None:
    deployment.state, deployment.reason = state.value, reason
    message = f"deployment {deployment.id} is {state.value}" + (f": {reason}" if reason else "")
    change.record("rollout", message, workload=deployment.name)
    log.info("%s: %s", deployment.name, message)
    if state in UNDONE_STATES:
        for workload in members_of(change.db, deployment):
            if not workload.device.set_aside:
                undo(change, workload)


def _member(change: Change, workload: WorkloadRow, manifest: Manifest, policy: Policy) -> Member:
    device = workload.device
    phase, reason = _phase(workload, policy)
    if phase in (Phase.DOWNLOADING, Phase.PROVING) and change.now - workload.progressed > max(
        STUCK_S, manifest.proof.warm_up_s
    ):
        phase = Phase.STALLED
    hardware, expected = candidate(manifest, device).hardware, change.expected.get(device.id, 0) > change.now
    return Member(device.id, hardware, workload.wave, device.online, phase, f"{device.name}: {reason}", expected)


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
        return Phase.FAILED, reason
    return Phase.HEALTHY if workload.health.samples else Phase.UNWATCHED, ""
