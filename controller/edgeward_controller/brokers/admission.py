"""Who may use the broker, read from the inventory."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from edgeward_controller.access.consumers import grants_of
from edgeward_controller.brokers.seam import Admission
from edgeward_controller.inventory.tables import DeviceRow


def read_admission(db: Session) -> Admission:
    revoked = db.scalars(select(DeviceRow.id).where(DeviceRow.revoked_at.is_not(None)))
    return Admission(grants_of(db), frozenset(revoked))
