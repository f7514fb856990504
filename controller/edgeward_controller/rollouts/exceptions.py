"""Single devices that are to be treated apart: pins, overridden holds, and those that were set aside."""

from collections.abc import Iterable

from msgspec import structs

from edgeward_controller.inventory.bundles import find_bundle
from edgeward_controller.inventory.change import Change
from edgeward_controller.inventory.devices import require_devices, workloads_of
from edgeward_controller.inventory.tables import BundleRow, DeviceRow, WorkloadRow
from edgeward_controller.rollouts.engine import advance
from edgeward_controller.rollouts.orders import order, undo
from edgeward_controller.rollouts.targets import History, point, start
from edgeward_protocol.api.deployments import UNDONE_STATES, Action, PinRequest
from edgeward_protocol.errors import Conflict, NotFound


def pin(change: Change, name: str, request: PinRequest, by: str) -> None:
    history = History.required(change.db, name)
    workloads = _workloads(change, name, request.selector)
    named = find_bundle(change.db, name, request.version) if request.pinned and request.version is not None else None
    aims = {} if request.pinned else history.aims_of([workload.device for workload in workloads])
    for workload in workloads:
        device = workload.device
        if request.pinned:
            bundle = named or _served_bundle(change, workload)
            workload.pin, workload.released, workload.failure = bundle.digest, False, None
            order(change, workload, bundle.digest)
            change.record("pin", f"{by}: pinned to {bundle.version}", device=device, workload=name)
        elif workload.pin:
            workload.pin = None
            if (aim := aims[device]).deployment:
                point(change, device, aim, workload.wave)
            change.record("pin", f"{by}: unpinned", device=device, workload=name)
    change.moves_rollouts = True


def override_holds(change: Change, name: str, selector: str, by: str) -> None:
    """For the update under way only: the next one is held again."""
    History.required(change.db, name)
    held = [workload for workload in _workloads(change, name, selector) if workload.answer and workload.answer.held]
    if not held:
        raise Conflict(f'no device that "{selector}" matches is holding back "{name}": see `edgeward status {name}`')
    for workload in held:
        assert workload.desired is not None
        workload.desired = structs.replace(workload.desired, override_hold=True)
        change.new_generation(workload.device)
        change.record("hold", f"{by}: overrode the hold", device=workload.device, workload=name)


def catch_up(change: Change, devices: Iterable[DeviceRow]) -> None:
    """For devices that were set aside: what rollbacks, removals, halts and rollouts would have done meanwhile."""
    rollouts = set()
    for workload in (workload for device in devices if not device.set_aside for workload in device.workloads):
        if (deployment := workload.deployment) is None or workload.pin or workload.withheld:
            continue
        if not workload.released:
            start(change, workload, deployment)
            if deployment.action == Action.DEPLOY:
                rollouts.add(deployment)
        elif deployment.state in UNDONE_STATES and workload.desired and workload.desired.manifest != workload.fallback:
            undo(change, workload)
    for deployment in rollouts:
        advance(change, deployment)
    change.moves_rollouts = True


def _workloads(change: Change, name: str, selector: str) -> list[WorkloadRow]:
    workloads = workloads_of(require_devices(change.db, selector), name)
    if not workloads:
        raise NotFound(f'"{name}" is deployed to no device that "{selector}" matches')
    if leased := next((workload.device for workload in workloads if workload.device.loan), None):
        raise Conflict(f'device "{leased.name}" is leased: leave it out of the selector, or wait for the lease to end')
    return workloads


def _served_bundle(change: Change, workload: WorkloadRow) -> BundleRow:
    if workload.serving and (bundle := change.bundle(workload.serving)):
        return bundle
    raise Conflict(f'device "{workload.device.name}" serves no pushed version of "{workload.name}": give --version')
