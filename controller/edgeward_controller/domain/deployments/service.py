"""Deploys, rolls back, removes, pins and steers workloads, and catches up devices that were leased or quarantined."""

from collections.abc import Collection, Iterable, Sequence

from msgspec import structs
from sqlalchemy.orm import Session

from edgeward_controller.domain.benches.gate import bench_gate_of
from edgeward_controller.domain.bundles.service import find_bundle, require_files
from edgeward_controller.domain.deployments import assignment
from edgeward_controller.domain.deployments.rules import inherit_policy
from edgeward_controller.domain.deployments.targets import History, assign_target, start
from edgeward_controller.domain.rollouts.assignments import order, undo
from edgeward_controller.domain.rollouts.engine import advance, lock_deployments, promote, set_state
from edgeward_controller.store.device_cache import CachedDevice, view_of
from edgeward_controller.store.devices import require_devices, require_entries, workloads_of
from edgeward_controller.store.locks import Lock, lock
from edgeward_controller.store.scopes import SCOPE, DeviceSelector, narrowed, within_scope
from edgeward_controller.store.tables import BundleRow, DeploymentRow, DeviceRow, WorkloadRow
from edgeward_controller.store.unit_of_work import UnitOfWork
from edgeward_protocol.api.deployments import (
    UNDER_WAY_STATES,
    UNDONE_STATES,
    Action,
    DeployRequest,
    PinRequest,
    Policy,
    RollbackRequest,
    RolloutState,
)
from edgeward_protocol.errors import BadInput, Conflict, EdgewardError, Forbidden, NotFound, TooLarge
from edgeward_protocol.mqtt.reported import MAX_WORKLOADS
from edgeward_protocol.selectors import brief

_STEERING = {
    "pause": (RolloutState.PAUSED, (RolloutState.ROLLING,)),
    "resume": (RolloutState.ROLLING, (RolloutState.PAUSED,)),
    "promote": (RolloutState.ROLLING, (RolloutState.ROLLING,)),
    "abort": (RolloutState.ABORTED, UNDER_WAY_STATES),
}


def full_policy(history: History, given: Policy, devices: Sequence[DeviceRow], *, inherit: bool) -> Policy:
    """Return the policy of a deployment to `devices`, with what it inherits from the deployments that they had."""
    replaced = history.last_deploys(devices) if inherit else []
    return inherit_policy(given, [one.policy for one in replaced if one.scope in (None, SCOPE.get())], len(devices))


def deployment_entries(db: Session, selector: DeviceSelector) -> list[CachedDevice]:
    return require_entries(db, _lasting(selector))


def deployment_devices(db: Session, selector: DeviceSelector) -> list[DeviceRow]:
    return require_devices(db, _lasting(selector))


def _lasting(selector: DeviceSelector) -> DeviceSelector:
    if any(term.key == "online" for term in selector.parsed.terms):
        raise BadInput(
            f'selector "{selector}": a deployment lasts, so it cannot depend on "online". '
            "Leave that out: offline devices catch up"
        )
    return selector


def check_room(device: DeviceRow, name: str, coming: Collection[str] = ()) -> None:
    """Refuse a workload that the device has no room for, beside its own and those that are `coming`."""
    others = {*coming, *(row.name for row in device.workloads if row.target or row.report)} - {name}
    if len(others) >= MAX_WORKLOADS:
        raise TooLarge(f'device "{device.name}" has {MAX_WORKLOADS} workloads, which is the limit: remove one')


def deploy(uow: UnitOfWork, request: DeployRequest, by: str) -> DeploymentRow:
    """Check a deployment against the cached fleet, and record it in one row for the scheduler to assign.

    A deployment that is no more than one batch starts at once.
    """
    lock(uow.db, Lock.RULES)
    bundle = find_bundle(uow.db, request.name, request.version)
    entries = deployment_entries(uow.db, selector := DeviceSelector(request.selector))
    devices, coming = [entry.row for entry in entries], {one.name for one in assignment.unassigned_deployments(uow.db)}
    for device in devices:
        check_room(device, request.name, coming)
    history = History(uow.db, request.name)
    policy = full_policy(history, request.policy, devices, inherit=request.inherit)
    if (bench := bench_gate_of(uow.db, bundle.digest, policy)) and (refusal := bench.refusal(devices)):
        raise EdgewardError(refusal)
    waves = assignment.waves_of(entries, bundle, policy)
    deployment = _append(uow, history, Action.DEPLOY, bundle, selector, by, policy)
    deployment.waves, deployment.is_assigned, uow.wakes_scheduler = max(waves.values()), False, True
    if len(waves) <= assignment.ASSIGNED_AT_ONCE:
        assignment.assign_devices(uow, deployment, waves, is_last=True)
    return deployment


def _settled_history(uow: UnitOfWork, name: str) -> History:
    """Lock a name's history for a command that acts on its devices, and first assign what the scheduler has not yet."""
    lock(uow.db, Lock.RULES)
    history = History.required(uow.db, name)
    lock_deployments(uow.db, history.deployments)
    for deployment in reversed(history.deployments):
        if not deployment.is_assigned:
            assignment.finish_assignment(uow, deployment)
    return history


def roll_back(uow: UnitOfWork, name: str, request: RollbackRequest, by: str) -> DeploymentRow:
    """Return the selected devices to a version, by default each one's previous one that served."""
    history = _settled_history(uow, name)
    bundle = None if request.version is None else find_bundle(uow.db, name, request.version)
    aims = history.targets_of(deployment_devices(uow.db, selector := DeviceSelector(request.selector)))
    targets = {aim.target for aim in aims.values()} - {None}
    if not targets:
        raise NotFound(f'"{name}" is deployed to no device that "{request.selector}" matches')
    # Devices that never had the newest version are left alone.
    leaving = None if bundle else next(one.manifest for one in reversed(history.deployments) if one.manifest in targets)
    devices = [
        device for device, aim in aims.items() if (aim.target if bundle else aim.target == leaving and aim.fallback)
    ]
    if not devices:
        raise Conflict(f'"{name}" has no earlier version that served, so there is nothing to roll back to')
    kept = [Policy(autotune=one.policy.autotune, max_rate=one.policy.max_rate) for one in history.last_deploys(devices)]
    policy = inherit_policy(Policy(), kept, len(devices))
    deployment = _append(uow, history, Action.ROLLBACK, bundle, selector, by, policy)
    deployment.leaving = leaving
    aims = history.targets_of(devices)
    for target in {aim.target for aim in aims.values() if aim.target}:
        require_files(uow.db, target)
    for device, aim in aims.items():
        assign_target(uow, device, aim, 1)
    return deployment


def remove(uow: UnitOfWork, name: str, text: str, by: str) -> DeploymentRow:
    history, selector = _settled_history(uow, name), DeviceSelector(text)
    devices = [device for device in deployment_devices(uow.db, selector) if device.workload(name)]
    if not devices:
        raise NotFound(f'no device that "{selector}" matches has "{name}"')
    deployment = _append(uow, history, Action.REMOVE, None, selector, by, Policy())
    for device, aim in history.targets_of(devices).items():
        assign_target(uow, device, aim, 1)
    return deployment


def steer(uow: UnitOfWork, name: str, action: str, by: str) -> None:
    """Pause, resume, promote or abort every rollout of the name that still has devices."""
    state, allowed = _STEERING[action]
    history = _settled_history(uow, name)
    members = view_of(uow.db).members
    live = [one for one in history.deployments if one.id in members]
    if live and not (live := [one for one in live if within_scope(one.scope)]):
        raise Forbidden(f'the rollout of "{name}" reaches beyond the token\'s scope: use a token with a wider one')
    if not any(one.state in (state, *allowed) for one in live):
        raise Conflict(
            f'the rollout of "{name}" is {history.deployments[-1].state}, so there is nothing to {action}: '
            f"deploy again, or use `edgeward rollback {name}`"
        )
    at_gate = [one for one in live if one.state in allowed and one.soak_started is not None]
    if action == "promote" and not at_gate:
        raise Conflict(f'the rollout of "{name}" waits at no gate, so there is nothing to promote: see its status')
    for deployment in at_gate if action == "promote" else live:
        if action == "promote":
            promote(uow, deployment, by)
        elif deployment.state in allowed:
            bench = bench_gate_of(uow.db, deployment.manifest, deployment.policy)
            if action == "resume" and bench and bench.has_failure:
                raise Conflict(f'"{name}" failed a later run of the bench "{bench.suite}": run it again, or abort')
            set_state(uow, deployment, state, f"by {by}")
            advance(uow, deployment)


def _append(
    uow: UnitOfWork,
    history: History,
    action: Action,
    bundle: BundleRow | None,
    selector: DeviceSelector,
    by: str,
    policy: Policy,
) -> DeploymentRow:
    # A rollout that has only just finished must count as done, not as superseded.
    lock_deployments(uow.db, [one for one in history.deployments if one.state in UNDER_WAY_STATES])
    for earlier in history.deployments:
        if earlier.state == RolloutState.ROLLING:
            advance(uow, earlier)
    deployment = DeploymentRow(
        name=history.name,
        action=action.value,
        manifest=bundle.digest if bundle else None,
        selector=narrowed(selector),
        scope=SCOPE.get(),
        policy=policy,
        by=by,
        time=uow.now,
        state=(RolloutState.ROLLING if action is Action.DEPLOY else RolloutState.DONE).value,
    )
    uow.db.add(deployment)
    uow.db.flush()
    history.deployments.append(deployment)
    what = f"{history.name}:{bundle.version}" if bundle else history.name
    uow.record(action.value, f"{by}: {action.value} {what} on {brief(selector.text)}", workload=history.name)
    return deployment


def pin(uow: UnitOfWork, name: str, request: PinRequest, by: str) -> None:
    """Pin the selected devices to a version, or unpin them."""
    history = _settled_history(uow, name)
    workloads = _workloads(uow, name, request.selector)
    named = find_bundle(uow.db, name, request.version) if request.pinned and request.version is not None else None
    aims = {} if request.pinned else history.targets_of([workload.device for workload in workloads])
    for workload in workloads:
        device = workload.device
        if request.pinned:
            bundle = named or _served_bundle(uow, workload)
            workload.pin, workload.failure = bundle.digest, None
            order(uow, workload, bundle.digest)
            workload.released = False
            uow.record("pin", f"{by}: pinned to {bundle.version}", device=device, workload=name)
        elif workload.pin:
            workload.pin = None
            if (aim := aims[device]).deployment:
                assign_target(uow, device, aim, workload.wave)
            uow.record("pin", f"{by}: unpinned", device=device, workload=name)
    uow.wakes_scheduler = True


def override_holds(uow: UnitOfWork, name: str, selector: str, by: str) -> None:
    """Override the devices' holds, for the update under way only: the next one is held again."""
    History.required(uow.db, name)
    held = [workload for workload in _workloads(uow, name, selector) if workload.answer and workload.answer.held]
    if not held:
        raise Conflict(f'no device that "{selector}" matches is holding back "{name}": see `edgeward status {name}`')
    for workload in held:
        assert workload.desired is not None
        workload.desired = structs.replace(workload.desired, override_hold=True)
        uow.new_generation(workload.device)
        uow.record("hold", f"{by}: overrode the hold", device=workload.device, workload=name)


def catch_up(uow: UnitOfWork, devices: Iterable[DeviceRow]) -> None:
    """Apply the rollbacks, removals, halts and rollouts that leased or quarantined devices have missed."""
    rollouts, workloads = set(), [one for device in devices if not device.set_aside for one in device.workloads]
    lock_deployments(uow.db, [one.deployment for one in workloads if one.deployment])
    for workload in workloads:
        if (deployment := workload.deployment) is None or workload.pin or workload.withheld:
            continue
        if not workload.released:
            start(uow, workload, deployment)
            if deployment.action == Action.DEPLOY:
                rollouts.add(deployment)
        elif deployment.state in UNDONE_STATES and workload.desired and workload.desired.manifest != workload.fallback:
            undo(uow, workload)
    for deployment in rollouts:
        advance(uow, deployment)
    uow.wakes_scheduler = True


def _workloads(uow: UnitOfWork, name: str, selector: str) -> list[WorkloadRow]:
    workloads = workloads_of(require_devices(uow.db, DeviceSelector(selector)), name)
    if not workloads:
        raise NotFound(f'"{name}" is deployed to no device that "{selector}" matches')
    if leased := next((workload.device for workload in workloads if workload.device.loan), None):
        raise Conflict(f'device "{leased.name}" is leased: leave it out of the selector, or wait for the lease to end')
    return workloads


def _served_bundle(uow: UnitOfWork, workload: WorkloadRow) -> BundleRow:
    if workload.serving and (bundle := uow.bundle(workload.serving)):
        return bundle
    raise Conflict(f'device "{workload.device.name}" serves no pushed version of "{workload.name}": give --version')
