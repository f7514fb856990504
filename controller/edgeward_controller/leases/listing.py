"""Shows leases."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from edgeward_controller.inventory.database import moment
from edgeward_controller.inventory.tables import DeviceRow
from edgeward_controller.leases.tables import LeaseRow
from edgeward_protocol.api.leases import Lease, LeaseState


def describe_leases(db: Session, leases: Sequence[LeaseRow]) -> list[Lease]:
    ids = [device for lease in leases for device in lease.devices]
    names = {row.id: row.name for row in db.execute(select(DeviceRow.id, DeviceRow.name).where(DeviceRow.id.in_(ids)))}
    return [
        Lease(
            id=lease.id,
            state=LeaseState(lease.state),
            holder=lease.holder,
            note=lease.request.note,
            needs=lease.request.needs,
            devices=tuple(names.get(device, device) for device in lease.devices),
            reason=lease.reason,
            for_s=lease.request.for_s,
            asked=moment(lease.asked),
            expires=moment(lease.expires),
        )
        for lease in leases
    ]
