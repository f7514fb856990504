"""Devices that are awaited, and the audit log."""

from sqlalchemy import BigInteger, Index, Integer
from sqlalchemy.orm import Mapped, mapped_column

from edgeward_controller.inventory.columns import Json
from edgeward_controller.inventory.tables import Row


class AwaitedRow(Row):
    """It becomes a device when that enrols. Until then no deployment, alert or lease knows of it."""

    __tablename__ = "awaited_devices"

    name: Mapped[str] = mapped_column(primary_key=True)
    serial: Mapped[str | None] = mapped_column(unique=True)
    mac: Mapped[str | None] = mapped_column(unique=True)
    labels: Mapped[dict[str, str]] = mapped_column(Json(dict[str, str]))

    @property
    def hardware_ids(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.serial, self.mac)))


class AuditRow(Row):
    __tablename__ = "audit"
    __table_args__ = (Index("ix_audit_is_change_id", "is_change", "id"),)

    id: Mapped[int] = mapped_column(BigInteger().with_variant(Integer, "sqlite"), primary_key=True)
    time: Mapped[float] = mapped_column(index=True)
    caller: Mapped[str | None]
    token: Mapped[str | None]
    role: Mapped[str | None]
    address: Mapped[str]
    action: Mapped[str]
    details: Mapped[str]
    outcome: Mapped[str]
    reason: Mapped[str]
    count: Mapped[int]
    is_change: Mapped[bool]
    """Asked for with a token. These are kept apart from the rest, which strangers can cause."""
