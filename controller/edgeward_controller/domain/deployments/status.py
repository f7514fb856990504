"""The status of a deployment on each device, and its preview for a dry run."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import structs
from sqlalchemy.orm import Session

from edgeward_controller.domain.benches.gate import BenchGate, bench_gate_of
from edgeward_controller.domain.bundles.compatibility import variant_matcher
from edgeward_controller.domain.bundles.service import versions_of
from edgeward_controller.domain.deployments.assignment import lacks, matched_by
from edgeward_controller.domain.deployments.service import deployment_entries, full_policy
from edgeward_controller.domain.deployments.targets import History
from edgeward_controller.domain.rollouts.engine import analyse_wave, has_source
from edgeward_controller.domain.rollouts.gates import INCONCLUSIVE, complaint
from edgeward_controller.domain.rollouts.schedule import plan_waves
from edgeward_controller.store.device_cache import CachedDevice, view_of
from edgeward_controller.store.devices import find_device
from edgeward_controller.store.scopes import DeviceSelector, entries_in_scope, within_scope
from edgeward_controller.store.tables import DeploymentRow, DeviceRow, WorkloadRow
from edgeward_protocol.api.deployments import (
    UNDONE_STATES,
    DeviceStatus,
    Policy,
    PreviewRequest,
    Rollout,
    RolloutState,
    Status,
)
from edgeward_protocol.errors import NotFound
from edgeward_protocol.mqtt.reported import ENDED_STATES, FAILED_STATES, State

Versions = Mapping[str | None, str]


class _RolloutContext(NamedTuple):
    """What a device's line shows of its deployment."""

    state: str
    wave: int
    waves: int
    policy: Policy
    why_undone: str
    window: str
    bench: BenchGate | None


class _StatusContext(NamedTuple):
    name: str
    versions: Versions
    stage: _RolloutContext | None


def status(db: Session, name: str, deployment_id: int | None = None, device: str | None = None) -> Status:
    """Return the status on all devices that have the workload, on those of one deployment, or on one device."""
    history = History.required(db, name)
    deployment = next((one for one in reversed(history.deployments) if deployment_id in (None, one.id)), None)
    if deployment is None:
        raise NotFound(f'"{name}" has no deployment {deployment_id}: see `edgeward history {name}`')
    versions, newest = versions_of(db, name), deployment.id
    view = view_of(db)
    if device is not None:
        entries = [view.entries[find_device(db, device).id]]
    else:
        entries = entries_in_scope(view.entries.values())
    settings = {None: _StatusContext(name, versions, None)} | {
        one.id: _StatusContext(name, versions, _stage(db, one)) for one in history.deployments if one.id in view.members
    }
    slot, lines, members = (DeviceStatus, name), [], []
    coming = {
        entry.id: one
        for one in history.deployments
        if not one.is_assigned
        for entry in matched_by(db, one)
        if lacks(entry.workloads.get(name), one)
    }
    for entry in entries:
        workload = entry.workloads.get(name)
        if unassigned := coming.get(entry.id):
            if deployment_id in (None, unassigned.id):
                row = device_row(entry.row, workload, State.PENDING, "its wave is being planned")
                lines.append(structs.replace(row, target=versions[unassigned.manifest]))
        elif workload:
            counting = workload.deployment_id
            if deployment_id in (None, counting) and (line := entry.derive(slot, _device_status, settings[counting])):
                lines.append(line)
                if counting == newest:
                    members.append(workload)
    targets = {workload.target for workload in members}
    return Status(
        name=name,
        version=versions.get(targets.pop() if len(targets) == 1 else deployment.manifest),
        deployment=deployment.id,
        rollout=_rollout(deployment, members),
        devices=tuple(lines),
    )


def _rollout(deployment: DeploymentRow, members: Sequence[WorkloadRow]) -> Rollout:
    """Describe a rollout. `members` are those that the caller may see."""
    is_rolling = deployment.state == RolloutState.ROLLING
    return Rollout(
        state=RolloutState(deployment.state),
        wave=deployment.wave,
        waves=deployment.waves,
        reason=_reason(deployment),
        policy=deployment.policy,
        watched=is_rolling and (deployment.policy.watches_health or any(map(has_source, members))),
        inconclusive=is_rolling and deployment.reason.startswith(INCONCLUSIVE),
        cameras=analyse_wave(deployment, members).comparison,
    )


def _reason(deployment: DeploymentRow) -> str:
    """Return the rollout's reason, unless it may name a device outside the caller's scope."""
    return deployment.reason if within_scope(deployment.selector) else ""


def _stage(db: Session, deployment: DeploymentRow) -> _RolloutContext:
    why_undone = f"the rollout was {deployment.state}: {_reason(deployment)}".removesuffix(": ")
    return _RolloutContext(
        deployment.state,
        deployment.wave,
        deployment.waves,
        deployment.policy,
        why_undone if deployment.state in UNDONE_STATES else "",
        deployment.reason if "window" in deployment.reason else "",
        bench_gate_of(db, deployment.manifest, deployment.policy),
    )


def preview(db: Session, request: PreviewRequest, held: list[DeviceRow] | None = None) -> Status:
    """Return what a deployment would do. `held` are the chosen devices of the caller's lease, if it has one."""
    devices = held or [one.row for one in deployment_entries(db, DeviceSelector(request.selector))]
    fitting = variant_matcher(request.manifest, request.policy.variant) if request.manifest else None
    history = History(db, fitting.manifest.name if fitting else "")
    policy = full_policy(history, request.policy, devices, inherit=request.inherit)
    if fitting is None:
        return Status(
            name="",
            version=None,
            deployment=None,
            devices=tuple(device_row(one, None, State.PENDING, "") for one in devices),
        )
    manifest, waves = fitting.manifest, plan_waves(list(map(fitting.candidate, devices)), policy.waves)
    rows, bench = [], None if held else bench_gate_of(db, request.manifest, policy)
    for device in devices:
        fit = fitting.fit(device)
        reasons = [f"it cannot take {fit.why_not}" if fit.variants else fit.why_not] if fit.why_not else []
        if len(fit.variants) > 1:
            reasons.insert(0, f"takes the fastest of {', '.join(fit.variants)} that passes")
        elif fit.variants and reasons:
            reasons.insert(0, f"takes {fit.variants[0]}")
        if (workload := device.workload(manifest.name)) and workload.pin:
            reasons.insert(0, "pinned")
        if bench and (why_held := bench.why_held(device)):
            reasons.insert(0, why_held)
        if device.set_aside and not held:
            reasons.insert(0, device.set_aside)
        state = State.PENDING if fit.variants or device.identity is None else State.INCOMPATIBLE
        row = device_row(device, workload, state, "; ".join(reasons if device.online else ["offline", *reasons]))
        variant = fit.variants[0] if fit.variants else None
        rows.append(structs.replace(row, variant=variant, target=manifest.version, wave=waves[device.id]))
    refusal = bench.refusal(devices) if bench else None
    return Status(name=manifest.name, version=manifest.version, deployment=None, devices=tuple(rows), refusal=refusal)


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


def _device_status(entry: CachedDevice, setting: _StatusContext) -> DeviceStatus | None:
    workload, versions = entry.workloads[setting.name], setting.versions
    if not (workload.report or (workload.target and workload.deployment_id)):
        return None
    state, reason, settled = _device_state(workload, setting.stage, versions)
    row = structs.replace(
        device_row(workload.device, workload, state, reason),
        target=versions.get(workload.target),
        wave=workload.wave,
        settled=settled,
    )
    report = workload.failure or workload.report
    if report is None:
        return row
    if report.manifest == workload.target or workload.deployment_id is None:
        row = structs.replace(row, bytes_downloaded=report.bytes_downloaded, bytes_total=report.bytes_total)
    return structs.replace(
        row, proofs=report.proofs, proofs_version=versions.get(report.manifest), trials=report.trials
    )


def _device_state(
    workload: WorkloadRow, deployment: _RolloutContext | None, versions: Versions
) -> tuple[str, str, bool]:
    """Return the device's state, its reason, and whether it is settled."""
    device = workload.device
    if device.loan and workload.name in device.loan.changed:
        return State.PENDING, device.set_aside, device.quarantine is not None
    if deployment and device.set_aside and not workload.pin:
        undone = deployment.state in UNDONE_STATES
        if not workload.released or (undone and workload.serving != workload.fallback):
            return State.PENDING, device.set_aside, undone or device.quarantine is not None
    return _state_in_rollout(workload, deployment, versions)


def _state_in_rollout(
    workload: WorkloadRow, deployment: _RolloutContext | None, versions: Versions
) -> tuple[str, str, bool]:
    report, answer = workload.report, workload.answer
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
        return _undone(workload, deployment.why_undone)
    if answer and (workload.released or workload.pin):
        unhealthy = complaint(workload.health, deployment.policy) if answer.state == State.RUNNING else None
        reason = "; ".join(filter(None, ["" if workload.device.online else "offline", answer.reason, unhealthy]))
        return answer.state, reason, answer.state in ENDED_STATES
    if workload.replaced_on_device and workload.released:
        return State.PENDING, "another version was installed on the device: deploy again to replace it", True
    if (
        deployment.bench
        and not (workload.released or workload.pin)
        and (why := deployment.bench.why_held(workload.device))
    ):
        return State.PENDING, why, True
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


def _why_pending(workload: WorkloadRow, deployment: _RolloutContext) -> str:
    if not workload.device.online:
        return "offline"
    if workload.released or workload.pin:
        return "sent" if workload.target else "being removed"
    if deployment.state == RolloutState.PAUSED:
        return "the rollout is paused"
    if workload.wave > deployment.wave:
        return f"a later wave ({workload.wave} of {deployment.waves})"
    is_first_turn = deployment.wave == 1 and deployment.policy.starts_with_one
    return deployment.window or ("waits for the first device" if is_first_turn else "waits for other downloads to end")
