"""Finding devices, and showing them."""

from collections.abc import Sequence
from itertools import count

from sqlalchemy import select
from sqlalchemy.orm import Session

from edgeward_controller.inventory.database import moment
from edgeward_controller.inventory.tables import DeviceRow
from edgeward_controller.sources.listing import describe_sources
from edgeward_protocol.api.devices import Device
from edgeward_protocol.errors import NotFound, suggest
from edgeward_protocol.names import MAX_NAME_CHARACTERS
from edgeward_protocol.selectors import Selector, parse_selector

CLONE_WARNING_S = 3600


def all_devices(db: Session) -> Sequence[DeviceRow]:
    return db.scalars(select(DeviceRow).order_by(DeviceRow.name)).all()


def select_devices(db: Session, text: str) -> list[DeviceRow]:
    selector = parse_selector(text)
    return [device for device in all_devices(db) if selector == Selector() or selector.matches(device.facts)]


def require_devices(db: Session, text: str) -> list[DeviceRow]:
    if devices := select_devices(db, text):
        return devices
    raise NotFound(f'selector "{text}" matches no device{_hint(parse_selector(text), all_devices(db))}')


def find_device(db: Session, name: str) -> DeviceRow:
    """By name or id."""
    if device := db.scalar(select(DeviceRow).filter_by(name=name)) or db.get(DeviceRow, name):
        return device
    raise NotFound(f'there is no device "{name}"{suggest(name, db.scalars(select(DeviceRow.name)))}')


def name_is_taken(db: Session, name: str) -> bool:
    return db.scalar(select(DeviceRow.id).filter_by(name=name)) is not None


def free_name(db: Session, wanted: str) -> str:
    stem = wanted[: MAX_NAME_CHARACTERS - 8]
    taken = set(db.scalars(select(DeviceRow.name).where(DeviceRow.name.startswith(stem, autoescape=True))))
    return wanted if wanted not in taken else next(name for n in count(2) if (name := f"{stem}-{n}") not in taken)


def describe_device(device: DeviceRow, now: float) -> Device:
    warnings = []
    if device.cloned_at and now - device.cloned_at < CLONE_WARNING_S:
        warnings.append("two machines use this identity: empty the state folder of the copy, and enrol it afresh")
    if any(workload.withheld and not workload.answer for workload in device.workloads):
        warnings.append("it is ahead of the restored backup, and keeps what it runs until you deploy to it")
    return Device(
        id=device.id,
        name=device.name,
        kind=device.capabilities.kind,
        online=device.online,
        simulated=device.capabilities.simulated,
        labels=device.labels,
        capabilities=device.capabilities,
        agent_version=device.identity.agent_version if device.identity else None,
        last_seen=moment(device.last_seen) if device.last_seen else None,
        readings=device.readings,
        workloads={
            row.name: row.report.serving.version for row in device.workloads if row.report and row.report.serving
        },
        intervals=device.intervals,
        warnings=tuple(warnings),
        sources=tuple(describe_sources(device)),
    )


def _hint(selector: Selector, devices: Sequence[DeviceRow]) -> str:
    if not devices:
        return ": none has enrolled yet. Start some with `edgeward sim up ryzen=3`, or see `edgeward token create`"
    known = [device.facts for device in devices]
    for term in (*selector.names, *selector.terms):
        values = {value for facts in known for value in facts.get(term.key, ())}
        if not values:
            return f': none has "{term.key}"{suggest(term.key, {key for facts in known for key in facts})}'
        if term.relation == "=" and not any(term.holds(facts) for facts in known):
            return f': none has {term.key} "{term.values[0]}"{suggest(term.values[0], values)}'
    return ": see `edgeward devices`"
