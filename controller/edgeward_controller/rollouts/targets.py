"""Keeps each device's target in step with the deployments, also when it joins or changes later."""

from collections.abc import Sequence
from functools import cached_property, lru_cache

from sqlalchemy import select
from sqlalchemy.orm import Session

from edgeward_controller.inventory.change import Change
from edgeward_controller.inventory.tables import DeploymentRow, DeviceRow, WorkloadRow
from edgeward_controller.rollouts.history import earlier, lineage
from edgeward_controller.rollouts.orders import order, release
from edgeward_protocol.api.deployments import UNDONE_STATES, Action
from edgeward_protocol.errors import NotFound, suggest
from edgeward_protocol.selectors import parse_selector

_parse = lru_cache(maxsize=1024)(parse_selector)


class History:
    """The deployments of one name, oldest first."""

    def __init__(self, db: Session, name: str) -> None:
        self._db = db
        self.name = name
        self.deployments = list(db.scalars(select(DeploymentRow).filter_by(name=name).order_by(DeploymentRow.id)))

    @classmethod
    def required(cls, db: Session, name: str) -> "History":
        history = cls(db, name)
        if not history.deployments:
            raise NotFound(f'nothing called "{name}" was ever deployed{suggest(name, deployed_names(db))}')
        return history

    def of(self, device: DeviceRow) -> list[DeploymentRow]:
        facts = device.facts
        return [deployment for deployment in self.deployments if _parse(deployment.selector).matches(facts)]

    def targets(self, device: DeviceRow) -> tuple[str | None, str | None]:
        """The manifest to run, and the one that a rollback would return to."""
        workload = device.workload(self.name)
        outcomes = workload.outcomes if workload else {}
        unfit = self._unfit | {manifest for manifest, served in outcomes.items() if not served}
        line = lineage([(Action(one.action), one.manifest) for one in self.of(device)], unfit)
        return (line or [None])[-1], (earlier(line, unfit) or [None])[-1]  # type: ignore[list-item]

    @cached_property
    def _unfit(self) -> set[str]:
        """Manifests that never served anywhere, and those whose last rollout was halted."""
        all_outcomes = self._db.scalars(select(WorkloadRow.outcomes).filter_by(name=self.name).distinct())
        served = {manifest for outcomes in all_outcomes for manifest, did in outcomes.items() if did}
        states = {one.manifest: one.state for one in self.deployments if one.manifest}
        return {manifest for manifest, state in states.items() if manifest not in served or state in UNDONE_STATES}


def deployed_names(db: Session) -> Sequence[str]:
    return db.scalars(select(DeploymentRow.name).distinct().order_by(DeploymentRow.name)).all()


def workload_of(change: Change, device: DeviceRow, name: str) -> WorkloadRow:
    if (workload := device.workload(name)) is None:
        workload = WorkloadRow(device=device, name=name)
        change.db.add(workload)
        change.db.flush()
    return workload


def aim(change: Change, history: History, device: DeviceRow, deployment: DeploymentRow, wave: int) -> WorkloadRow:
    """Makes `deployment` the one that counts for the device. Rollbacks and removals skip waves and windows."""
    workload = workload_of(change, device, history.name)
    workload.target, workload.fallback = history.targets(device)
    workload.deployment, workload.deployment_id = deployment, deployment.id
    workload.wave, workload.released = wave, False
    change.moves_rollouts = True
    if deployment.action == Action.REMOVE:
        workload.pin = None
    if workload.pin or workload.withheld:
        return workload
    if deployment.action != Action.DEPLOY:
        release(change, workload, deployment.policy)
    elif deployment.state in UNDONE_STATES and workload.fallback and not workload.serving:
        order(change, workload, workload.fallback, deployment.policy)
    return workload


def converge(change: Change, devices: Sequence[DeviceRow]) -> None:
    """For devices that are new, or whose names, labels or capabilities changed. One that no deployment matches any
    more keeps what it runs."""
    for name in deployed_names(change.db):
        history = History(change.db, name)
        for device in devices:
            workload = device.workload(name)
            matching = history.of(device) if device.identity else []
            if not any(deployment.action == Action.DEPLOY for deployment in matching):
                if workload:
                    workload.deployment, workload.deployment_id = None, None
            elif workload is None or workload.deployment_id != matching[-1].id:
                aim(change, history, device, matching[-1], matching[-1].waves)
