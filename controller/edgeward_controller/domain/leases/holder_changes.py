"""A lease holder's deployments and source changes. They reach its devices at once, and leave no trace in the fleet's
history or rules.
"""

import secrets

from msgspec import structs
from msgspec.structs import replace
from sqlalchemy.orm import Session

from edgeward_controller.domain.bundles.compatibility import variant_matcher
from edgeward_controller.domain.bundles.service import find_bundle, versions_of
from edgeward_controller.domain.deployments.service import check_room
from edgeward_controller.domain.deployments.status import device_row
from edgeward_controller.domain.deployments.targets import workload_of
from edgeward_controller.domain.leases.service import LEASE, devices_of, has_settled, held_lease
from edgeward_controller.domain.rollouts.assignments import order
from edgeward_controller.domain.sources.rules import SourceRules, apply_settings
from edgeward_controller.domain.sources.service import RuleTarget, SourceEditor, check_fit, replace_sources
from edgeward_controller.domain.sources.tables import SourceAction, SourceRuleRow
from edgeward_controller.store.locks import Lock, lock
from edgeward_controller.store.tables import DeviceRow, WorkloadRow
from edgeward_controller.store.unit_of_work import UnitOfWork
from edgeward_protocol.api.deployments import DeployRequest, DeviceStatus, Policy, Status
from edgeward_protocol.api.sources import SettingsChange
from edgeward_protocol.errors import Conflict, NotFound
from edgeward_protocol.mqtt.reported import FAILED_STATES, State
from edgeward_protocol.mqtt.sources import Source
from edgeward_protocol.selectors import brief, parse_selector


def held_devices(db: Session, lease_id: str, selector: str = "all") -> list[DeviceRow]:
    """Return the lease's devices that a selector matches."""
    held, parsed = devices_of(db, held_lease(db, lease_id)), parse_selector(selector)
    if chosen := [device for device in held if parsed.matches(device.facts)]:
        return chosen
    names = ", ".join(device.name for device in held)
    raise Conflict(f'selector "{brief(selector)}" matches no device of lease {lease_id}, which holds {names}')


def deploy(uow: UnitOfWork, lease_id: str, request: DeployRequest) -> Status:
    bundle = find_bundle(uow.db, request.name, request.version)
    devices = held_devices(uow.db, lease_id, request.selector)
    variant_matcher(bundle.envelope.payload, request.policy.variant)  # It refuses an unknown variant.
    step = _new_step()
    for device in devices:
        check_room(device, request.name)
        workload = workload_of(uow, device, request.name)
        _order(uow, workload, bundle.digest, request.policy, step)
        uow.record("lease", f"lease {lease_id}: deploy {bundle.version}", device=device, workload=request.name)
    return _status(uow.db, request.name, devices, step)


def remove(uow: UnitOfWork, lease_id: str, name: str, selector: str) -> Status:
    devices = held_devices(uow.db, lease_id, selector)
    step = _new_step()
    for workload in _workloads(devices, lease_id, name):
        _order(uow, workload, None, Policy(), step)
        uow.record("lease", f"lease {lease_id}: remove", device=workload.device, workload=name)
    return _status(uow.db, name, devices, step)


def status(db: Session, lease_id: str, name: str, step: int | None) -> Status:
    """Return the status on the lease's devices that have the workload, or whose last order came from `step`."""
    devices = held_devices(db, lease_id)
    _workloads(devices, lease_id, name)
    return _status(db, name, devices, step)


def _workloads(devices: list[DeviceRow], lease_id: str, name: str) -> list[WorkloadRow]:
    if workloads := [workload for device in devices if (workload := device.workload(name))]:
        return workloads
    raise NotFound(f'no such device of lease {lease_id} has "{name}"')


def _new_step() -> int:
    """Return a number that stands where a deployment's id would, for the client to follow."""
    return secrets.randbits(31)


def _order(uow: UnitOfWork, workload: WorkloadRow, manifest: str | None, policy: Policy, step: int) -> None:
    device = workload.device
    assert device.loan is not None
    if workload.withheld:
        raise Conflict(f'device "{device.name}" is ahead of the restored backup: deploy "{workload.name}" to it first')
    # The device is about to forget how the fleet's target failed there.
    verdict = workload.verdict if workload.released and workload.name not in device.loan.changed else None
    if verdict and verdict.state in FAILED_STATES:
        workload.failure = verdict
    device.loan = structs.replace(device.loan, changed={**device.loan.changed, workload.name: step})
    order(uow, workload, manifest, policy)


def _status(db: Session, name: str, devices: list[DeviceRow], step: int | None) -> Status:
    versions = versions_of(db, name)
    rows = [
        _device_status(workload, versions.get(told))
        for device in devices
        if (workload := device.workload(name))
        and device.loan
        and step in (None, device.loan.changed.get(name))
        and ((told := workload.desired.manifest if workload.desired else None) or workload.report)
    ]
    targets = {row.target for row in rows}
    return Status(
        name=name, version=targets.pop() if len(targets) == 1 else None, deployment=step or 0, devices=tuple(rows)
    )


def _device_status(workload: WorkloadRow, target: str | None) -> DeviceStatus:
    """Describe one device. An offline one is settled: a holder must hear of it, where a rollout would wait."""
    device, obeyed = workload.device, has_settled(workload)
    report = workload.report if obeyed else workload.answer
    state, reason = (report.state, report.reason) if report else (State.PENDING, "sent" if target else "being removed")
    row = device_row(device, workload, state, reason if device.online else "offline")
    row = structs.replace(row, target=target, settled=obeyed or not device.online)
    if report is None:
        return row
    copied = ("bytes_downloaded", "bytes_total", "proofs", "trials")
    return structs.replace(row, **{key: getattr(report, key) for key in copied})


def editor_for(uow: UnitOfWork, by: str, selector: str) -> SourceEditor:
    """Return the source editor for the fleet, or for the caller's lease if it has one."""
    lease_id = LEASE.get()
    return _HoldersEditor(uow, by, lease_id) if lease_id else SourceEditor(uow, by, selector)


class _PresentSources(SourceRules):
    """Stands in for the fleet's rules, so that a new source is named apart from those the devices have."""

    def __init__(self, devices: list[DeviceRow]) -> None:
        self._devices = devices

    def all(self) -> list[SourceRuleRow]:
        return []

    def near(self, device: str | None, workload: str) -> list[SourceRuleRow]:
        present = (source for one in self._devices for source in one.sources or ())
        return [SourceRuleRow(name=source.name, url=source.url) for source in present if source.workload == workload]


class _HoldersEditor(SourceEditor):
    def __init__(self, uow: UnitOfWork, by: str, lease_id: str) -> None:
        lock(uow.db, Lock.LEASES)
        lock(uow.db, Lock.RULES)
        held = held_devices(uow.db, lease_id)
        super().__init__(uow, by, held[0].name)
        self._lease_id, self._rules = lease_id, _PresentSources(held)
        self._edited: dict[DeviceRow, dict[tuple[str, str], Source]] = {}

    def _subjects(self, text: str) -> list[RuleTarget]:
        return [RuleTarget(None, text, held_devices(self._uow.db, self._lease_id, text))]

    def _append(
        self, subject: RuleTarget, action: str, workload: str, name: str, url: str | None, settings: SettingsChange
    ) -> None:
        key = workload, name
        for device in subject.matched:
            sources = self._edited.setdefault(device, {(one.workload, one.name): one for one in device.sources or ()})
            self._touched.setdefault(device, set()).add(key)
            device.source_runs = tuple(run for run in device.source_runs or () if (run.workload, run.source) != key)
            if action == SourceAction.REMOVE:
                sources.pop(key, None)
            elif action == SourceAction.ADD or key in sources:
                old = sources.get(key) or Source(workload=workload, name=name, url="")
                sources[key] = replace(old, url=url or old.url, settings=apply_settings(old.settings, settings))
                replace_sources(device, tuple(sources.values()))

    def _assign(self) -> None:
        for device, sources in self._edited.items():
            replace_sources(device, tuple(sources.values()))
            check_fit(device, device.sources or ())
            self._uow.new_generation(device)
