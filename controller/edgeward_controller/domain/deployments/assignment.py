"""Assigns a new deployment to its devices. That takes time in a large fleet, so the scheduler does it in batches.

Meanwhile neither its rollout nor an older one of that name moves.
"""

from collections.abc import Mapping, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from edgeward_controller.domain.bundles.compatibility import Candidate, VariantMatcher, variant_matcher
from edgeward_controller.domain.deployments.targets import History, assign_target
from edgeward_controller.domain.rollouts.assignments import cancel_older_work
from edgeward_controller.domain.rollouts.engine import advance, lock_deployments
from edgeward_controller.domain.rollouts.schedule import plan_waves
from edgeward_controller.store.device_cache import CachedDevice
from edgeward_controller.store.devices import enrolment_state, rows_of, select_entries
from edgeward_controller.store.locks import Lock, lock
from edgeward_controller.store.scopes import DeviceSelector, scoped
from edgeward_controller.store.tables import BundleRow, DeploymentRow, WorkloadRow
from edgeward_controller.store.unit_of_work import UnitOfWork
from edgeward_protocol.api.deployments import Policy

ASSIGNED_AT_ONCE = 250


def unassigned_deployments(db: Session) -> Sequence[DeploymentRow]:
    """Return the deployments that wait to be assigned. The newest comes first, and leaves the others less to do."""
    return db.scalars(select(DeploymentRow).where(~DeploymentRow.is_assigned).order_by(DeploymentRow.id.desc())).all()


def waves_of(entries: Sequence[CachedDevice], bundle: BundleRow, policy: Policy) -> dict[str, int]:
    fitting = variant_matcher(bundle.envelope.payload, policy.variant)
    return plan_waves([entry.derive(Candidate, _candidate, fitting) for entry in entries], policy.waves)


def _candidate(entry: CachedDevice, fitting: VariantMatcher) -> Candidate:
    return fitting.candidate(entry.row)


def matched_by(db: Session, deployment: DeploymentRow) -> list[CachedDevice]:
    with scoped(None):
        return select_entries(db, DeviceSelector(deployment.selector))


def lacks(workload: WorkloadRow | None, deployment: DeploymentRow) -> bool:
    """Return whether a device that the deployment matches has neither it nor a newer one yet."""
    return workload is None or (workload.deployment_id or 0) < deployment.id


def remaining_waves(db: Session, deployment: DeploymentRow) -> dict[str, int]:
    """Return the wave of each device that has yet to be assigned."""
    entries = matched_by(db, deployment)
    waiting = [one.id for one in entries if lacks(one.workloads.get(deployment.name), deployment)]
    waves = waves_of(entries, db.get_one(BundleRow, deployment.manifest), deployment.policy) if waiting else {}
    return {device_id: min(waves[device_id], deployment.waves) for device_id in waiting}


def assign_devices(uow: UnitOfWork, deployment: DeploymentRow, waves: Mapping[str, int], *, is_last: bool) -> None:
    """Assign those of the devices for which the deployment still counts. The last batch starts the rollout."""
    lock(uow.db, Lock.RULES, shared=True)
    rows = rows_of(uow.db, list(waves))
    devices = [
        one for one in rows if enrolment_state(one) == "enrolled" and lacks(one.workload(deployment.name), deployment)
    ]
    workloads = [
        assign_target(uow, device, aim, waves[device.id])
        for device, aim in History(uow.db, deployment.name).targets_of(devices).items()
        if aim.deployment is deployment
    ]
    if is_last:
        lock_deployments(uow.db, [deployment])
        is_new, deployment.is_assigned = not deployment.is_assigned, True
        advance(uow, deployment, is_new=is_new)
    for workload in workloads:
        if not (workload.released or workload.pin or workload.device.set_aside):
            cancel_older_work(uow, workload)


def finish_assignment(uow: UnitOfWork, deployment: DeploymentRow) -> None:
    """Assign all devices that are left, and start the rollout."""
    lock(uow.db, Lock.RULES, shared=True)
    assign_devices(uow, deployment, remaining_waves(uow.db, deployment), is_last=True)
