"""Where a deployment stands, or would stand."""

from collections.abc import Mapping

from msgspec import structs
from sqlalchemy import select
from sqlalchemy.orm import Session, joinedload

from edgeward_bundles.manifest import parse_manifest
from edgeward_controller.inventory.bundles import versions_of
from edgeward_controller.inventory.devices import find_device
from edgeward_controller.inventory.scopes import in_scope, within_scope
from edgeward_controller.inventory.tables import DeploymentRow, DeviceRow, WorkloadRow
from edgeward_controller.rollouts.deployments import deployment_devices, full_policy
from edgeward_controller.rollouts.fitting import candidate, prospect
from edgeward_controller.rollouts.health import complaint
from edgeward_controller.rollouts.targets import History
from edgeward_controller.rollouts.waves import plan_waves
from edgeward_protocol.api.deployments import (
    UNDONE_STATES,
    DeviceStatus,
    PreviewRequest,
    Rollout,
    RolloutState,
    Status,
)
from edgeward_protocol.errors import NotFound
from edgeward_protocol.mqtt.reported import ENDED_STATES, FAILED_STATES, State

Versions = Mapping[str | None, str]


def status(db: Session, name: str, deployment_id: int | None = None, device: str | None = None) -> Status:
    """Of all devices that have the workload, or of those for which one deployment counts, or of one."""
    history = History.required(db, name)
    deployment = next((one for one in reversed(history.deployments) if deployment_id in (None, one.id)), None)
    if deployment is None:
        raise NotFound(f'"{name}" has no deployment {deployment_id}: see `edgeward history {name}`')
    versions = versions_of(db, name)
    query = select(WorkloadRow).filter_by(name=name).options(joinedload(WorkloadRow.device))
    if device is not None:
        query = query.filter_by(device_id=find_device(db, device).id)
    workloads = [
        workload
        for workload in db.scalars(query if deployment_id is None else query.filter_by(deployment_id=deployment_id))
        if (workload.report or (workload.target and workload.deployment_id)) and in_scope(workload.device)
    ]
    targets = {workload.target for workload in workloads if workload.deployment_id == deployment.id}
    return Status(
        name=name,
        version=versions.get(targets.pop() if len(targets) == 1 else deployment.manifest),
        deployment=deployment.id,
        rollout=Rollout(
            state=RolloutState(deployment.state),
            wave=deployment.wave,
            waves=deployment.waves,
            reason=_reason(deployment),
            policy=deployment.policy,
        ),
        devices=tuple(sorted((_device_status(row, versions) for row in workloads), key=lambda device: device.name)),
    )


def _reason(deployment: DeploymentRow) -> str:
    """It may name a device outside the caller's scope."""
    return deployment.reason if within_scope(deployment.selector) else ""


def preview(db: Session, request: PreviewRequest, held: list[DeviceRow] | None = None) -> Status:
    """`held` are the chosen devices of the caller's lease, if it has one."""
    devices = held or deployment_devices(db, request.selector)
    manifest = parse_manifest(request.manifest) if request.manifest else None
    policy = full_policy(History(db, manifest.name if manifest else ""), request.policy, inherit=request.inherit)
    if manifest is None:
        return Status(
            name="",
            version=None,
            deployment=None,
            devices=tuple(device_row(one, None, State.PENDING, "") for one in devices),
        )
    waves = plan_waves([candidate(manifest, device) for device in devices], policy.waves)
    rows = []
    for device in devices:
        fit = prospect(manifest, device)
        reasons = [fit.why_not] if fit.why_not else []
        if len(fit.variants) > 1:
            reasons.insert(0, f"takes the fastest of {', '.join(fit.variants)} that passes")
        if (workload := device.workload(manifest.name)) and workload.pin:
            reasons.insert(0, "pinned")
        if device.set_aside and not held:
            reasons.insert(0, device.set_aside)
        state = State.PENDING if fit.variants or device.identity is None else State.INCOMPATIBLE
        row = device_row(device, workload, state, "; ".join(reasons if device.online else ["offline", *reasons]))
        variant = fit.variants[0] if fit.variants else None
        rows.append(structs.replace(row, variant=variant, target=manifest.version, wave=waves[device.id]))
    return Status(name=manifest.name, version=manifest.version, deployment=None, devices=tuple(rows))


def device_row(device: DeviceRow, workload: WorkloadRow | None, state: str, reason: str) -> DeviceStatus:
    serving = workload.report.serving if workload and workload.report else None
    return DeviceStatus(
        name=device.name,
        state=state.value if isinstance(state, State) else state,
        version=serving.version if serving else None,
        variant=serving.variant if serving else None,
        manifest=serving.manifest if serving else None,
        reason=reason,
        kind=device.capabilities.kind,
        online=device.online,
        simulated=device.capabilities.simulated,
    )


def _device_status(workload: WorkloadRow, versions: Versions) -> DeviceStatus:
    state, reason, settled = _standing(workload, versions)
    row = structs.replace(
        device_row(workload.device, workload, state, reason),
        target=versions.get(workload.target),
        wave=workload.wave,
        settled=settled,
    )
    report = workload.failure or workload.report
    if report is None:
        return row
    if report.manifest == workload.target or workload.deployment is None:
        row = structs.replace(row, bytes_downloaded=report.bytes_downloaded, bytes_total=report.bytes_total)
    return structs.replace(row, proofs=report.proofs, trials=report.trials)


def _standing(workload: WorkloadRow, versions: Versions) -> tuple[str, str, bool]:
    """The state, its reason, and whether it is settled."""
    device = workload.device
    if device.loan and workload.name in device.loan.changed:
        return State.PENDING, device.set_aside, device.quarantine is not None
    deployment = workload.deployment
    if deployment and device.set_aside and not workload.pin:
        undone = deployment.state in UNDONE_STATES
        if not workload.released or (undone and workload.serving != workload.fallback):
            return State.PENDING, device.set_aside, undone or device.quarantine is not None
    return _standing_in_rollout(workload, versions)


def _standing_in_rollout(workload: WorkloadRow, versions: Versions) -> tuple[str, str, bool]:
    deployment, report, answer = workload.deployment, workload.report, workload.answer
    if deployment is None:
        assert report is not None
        return report.state, report.reason or "no deployment matches it now", True
    if workload.pin and workload.pin != workload.target:
        return State.PENDING, f"pinned to {versions[workload.pin]}", True
    if workload.withheld and not answer:
        return State.PENDING, "it is ahead of the restored backup: deploy or roll back to decide", True
    if failure := workload.failure:
        return (
            failure.state,
            failure.reason,
            not workload.device.online or bool(answer and answer.state in ENDED_STATES),
        )
    if deployment.state in UNDONE_STATES and not (answer and answer.manifest == workload.target):
        return _undone(workload, f"the rollout was {deployment.state}: {_reason(deployment)}".removesuffix(": "))
    if answer and (workload.released or workload.pin):
        unhealthy = complaint(workload.health, deployment.policy) if answer.state == State.RUNNING else None
        reason = "; ".join(filter(None, ["" if workload.device.online else "offline", answer.reason, unhealthy]))
        return answer.state, reason, answer.state in ENDED_STATES
    if workload.replaced_on_device and workload.released:
        return State.PENDING, "another version was installed on the device: deploy again to replace it", True
    return State.PENDING, _why_pending(workload, deployment), False


def _undone(workload: WorkloadRow, why: str) -> tuple[str, str, bool]:
    answer = workload.answer
    if not workload.released:
        return State.PENDING, why, True
    if answer and answer.state in FAILED_STATES:
        return answer.state, f"{why}; it could not go back: {answer.reason}", True
    if workload.serving == workload.fallback and (answer or workload.fallback is None):
        return State.ROLLED_BACK, why, True
    held = answer is not None and answer.held
    return State.PENDING, f"{why}; {answer.reason}" if answer and held else why, held or not workload.device.online


def _why_pending(workload: WorkloadRow, deployment: DeploymentRow) -> str:
    if not workload.device.online:
        return "offline"
    if workload.released or workload.pin:
        return "sent" if workload.target else "being removed"
    if deployment.state == RolloutState.PAUSED:
        return "the rollout is paused"
    if workload.wave > deployment.wave:
        return f"a later wave ({workload.wave} of {deployment.waves})"
    return deployment.reason if "window" in deployment.reason else "waits for other downloads to end"
