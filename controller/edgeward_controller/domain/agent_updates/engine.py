"""Advances agent rollouts through the same gates as workloads, sends the orders, and records the devices' answers."""

import secrets
from typing import Any

from msgspec.structs import replace
from sqlalchemy import ColumnElement, select

from edgeward_controller.domain.agent_updates.tables import AgentRolloutRow, AgentUpdateRow, UpdateStage
from edgeward_controller.domain.rollouts.engine import soak_time
from edgeward_controller.domain.rollouts.gates import Member, Phase, Progress, next_step
from edgeward_controller.domain.rollouts.schedule import parse_window
from edgeward_controller.store.bulk import in_lists
from edgeward_controller.store.devices import IN_SERVICE
from edgeward_controller.store.locks import Lock, lock
from edgeward_controller.store.tables import DeviceRow
from edgeward_controller.store.unit_of_work import UnitOfWork
from edgeward_protocol.api.agents import AgentUpdate
from edgeward_protocol.api.deployments import UNDER_WAY_STATES, UNDONE_STATES, RolloutState
from edgeward_protocol.kits import AgentOrder
from edgeward_protocol.mqtt.reported import ENDED_STATES, FAILED_STATES, Identity, State


def order_update(uow: UnitOfWork, device: DeviceRow, kit: str, request: AgentUpdate) -> None:
    device.agent_order = AgentOrder(
        kit=kit,
        # Random, so that an inventory restored from a backup cannot repeat an attempt.
        attempt=secrets.randbits(48),
        connect_s=request.connect_s,
        settle_s=request.settle_s,
        max_rate=request.policy.max_rate,
    )
    uow.new_generation(device)


def withdraw_update(uow: UnitOfWork, device: DeviceRow) -> None:
    """Cancel an update. A download stops, an agent on trial gives way to the old one, and one that passed stays."""
    if device.agent_order:
        device.agent_order = None
        uow.new_generation(device)


def record_installation(uow: UnitOfWork, device: DeviceRow, identity: Identity) -> None:
    """Record how a device's agent update stands. Call it before the new identity is stored."""
    told, said = device.agent_order, identity.installation
    before = device.identity.installation if device.identity else None
    if told is None or said is None or said.attempt != told.attempt:
        return
    if said.kit == told.kit and said.state == State.PROVING and not told.heard:
        device.agent_order = replace(told, heard=True)
        uow.new_generation(device)
    if said.state in ENDED_STATES and (before is None or (before.attempt, before.state) != (said.attempt, said.state)):
        outcome = f"{said.state}: {said.reason}" if said.reason else f"{said.state}, version {identity.agent_version}"
        uow.record("agent", f"the agent's update is {outcome}", device=device)
    update = uow.db.get(AgentUpdateRow, device.id)
    if update and update.stage == UpdateStage.ORDERED:
        if update.state != said.state:
            update.progressed = uow.now
        update.state, update.reason, update.held = said.state, said.reason, said.held


STUCK_S = 3600.0
"""A Zynq-7000 compiles parts of its kit."""
RETURN_S = 120.0
"""For the old agent to start again and connect."""

_FREE = DeviceRow.quarantine.is_(None) & DeviceRow.loan.is_(None)
_ENDED = (RolloutState.DONE.value, RolloutState.FAILED.value)
_BEFORE_THE_SWITCH = (State.PENDING.value, State.DOWNLOADING.value)
_PHASES: dict[str, Phase] = {
    **dict.fromkeys(_BEFORE_THE_SWITCH, Phase.DOWNLOADING),
    **dict.fromkeys(FAILED_STATES, Phase.FAILED),
    State.PROVING: Phase.PROVING,
    State.RUNNING: Phase.HEALTHY,
}


def advance_agent_rollouts(uow: UnitOfWork) -> None:
    """Advance the agent rollouts under way, and ended ones that a device has come back to."""
    db, update, rollout = uow.db, AgentUpdateRow, AgentRolloutRow
    lock(db, Lock.AGENT_ROLLOUTS)
    ordered = update.stage == UpdateStage.ORDERED
    for row, device in _lock_updates(uow, ordered, ~_FREE, update.state.in_(_BEFORE_THE_SWITCH)):
        row.stage, row.state, row.reason, row.held = UpdateStage.WAITING, State.PENDING.value, "", False
        withdraw_update(uow, device)
    late = select(update.rollout_id).join(DeviceRow).where(update.stage == UpdateStage.WAITING, DeviceRow.online, _FREE)
    under_way = rollout.state.in_([state.value for state in UNDER_WAY_STATES])
    for one in db.scalars(select(rollout).where(under_way | rollout.state.in_(_ENDED) & rollout.id.in_(late))).all():
        _advance(uow, one)
    undone = rollout.state.in_([state.value for state in UNDONE_STATES])
    due = (ordered & _FREE) | (update.stage == UpdateStage.WAITING)
    for row, device in _lock_updates(uow, undone, due):
        _undo(uow, row, device)


def _lock_updates(uow: UnitOfWork, *conditions: ColumnElement[bool]) -> list[tuple[AgentUpdateRow, DeviceRow]]:
    """Load the updates that meet the conditions once their devices are locked, so that no report is overwritten."""
    joined = select(AgentUpdateRow, DeviceRow).select_from(AgentUpdateRow).join(DeviceRow).join(AgentRolloutRow)
    query = joined.where(IN_SERVICE, *conditions)
    ids = uow.db.scalars(query.with_only_columns(DeviceRow.id)).all()
    uow.lock_devices(ids)
    return [
        (one, other) for some in in_lists(ids) for one, other in uow.db.execute(query.where(DeviceRow.id.in_(some)))
    ]


def may_return(last_seen: float | None, request: AgentUpdate, now: float) -> bool:
    """Return whether an offline device may still be switching agents, which ends with its trial."""
    return now - (last_seen or 0) < request.connect_s + RETURN_S


def set_state(uow: UnitOfWork, rollout: AgentRolloutRow, state: RolloutState, reason: str) -> None:
    rollout.state, rollout.reason = state.value, reason
    uow.record("rollout", f"agent rollout {rollout.id} is {state.value}: {reason}".removesuffix(": "))


def _advance(uow: UnitOfWork, rollout: AgentRolloutRow) -> None:
    query = (
        select(*AgentUpdateRow.__table__.c, DeviceRow.name, DeviceRow.online, DeviceRow.last_seen, _FREE.label("free"))
        .add_columns(DeviceRow.expected_until)
        .join(DeviceRow)
        .where(AgentUpdateRow.rollout_id == rollout.id, IN_SERVICE)
    )
    request, policy = rollout.request, rollout.request.policy
    members = [_member(uow, row, request) for row in uow.db.execute(query)]
    if not members:
        set_state(uow, rollout, RolloutState.SUPERSEDED, "newer rollouts took its devices")
        return
    before = Progress(RolloutState(rollout.state), rollout.wave, rollout.waves, rollout.soak_started, rollout.reason)
    is_open = not policy.window or parse_window(policy.window).is_open(uow.now)
    step = next_step(before, members, policy, now=soak_time(uow, before, policy), window_open=is_open)
    after = step.progress
    rollout.wave, rollout.soak_started, rollout.reason = after.wave, after.soak_started, after.reason
    if step.release:
        waits = AgentUpdateRow.stage == UpdateStage.WAITING
        for update, device in _lock_updates(uow, DeviceRow.id.in_(step.release), waits, _FREE):
            installation = device.identity.installation if device.identity else None
            update.stage, update.wave, update.progressed = UpdateStage.ORDERED, min(update.wave, after.wave), uow.now
            update.fallback = installation.kit if installation else None
            order_update(uow, device, rollout.kit, request)
    if after.state is not before.state:
        set_state(uow, rollout, after.state, after.reason)


def _member(uow: UnitOfWork, row: Any, request: AgentUpdate) -> Member:
    online = row.online
    if row.stage != UpdateStage.ORDERED:
        phase = Phase.WAITING if row.stage == UpdateStage.WAITING and row.free else Phase.ASIDE
    else:
        phase = Phase.STALLED if row.held else _PHASES.get(row.state, Phase.STALLED)
    if phase in (Phase.DOWNLOADING, Phase.PROVING):
        online = online or may_return(row.last_seen, request, uow.now)
        if uow.now - row.progressed > STUCK_S + request.connect_s + request.settle_s:
            phase = Phase.STALLED
    expected = (row.expected_until or 0) > uow.now
    return Member(row.device_id, row.hardware, row.wave, online, phase, f"{row.name}: {row.reason}", expected)


def _undo(uow: UnitOfWork, update: AgentUpdateRow, device: DeviceRow) -> None:
    """Order a device back to its previous kit, which it still has, so no download is needed."""
    if update.stage == UpdateStage.ORDERED and update.state not in FAILED_STATES and update.fallback:
        order_update(uow, device, update.fallback, uow.db.get_one(AgentRolloutRow, update.rollout_id).request)
    update.stage = UpdateStage.UNDONE
