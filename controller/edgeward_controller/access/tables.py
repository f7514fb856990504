"""Devices that are awaited, and the audit log."""

from sqlalchemy import BigInteger, Integer
from sqlalchemy.orm import Mapped, mapped_column

from edgeward_controller.inventory.columns import Json
from edgeward_controller.inventory.tables import Row


class AwaitedRow(Row):
    """It becomes a device when that enrols. Until then no deployment, alert or lease knows of it."""

    __tablename__ = "awaited_devices"

    hardware_id: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)
    labels: Mapped[dict[str, str]] = mapped_column(Json(dict[str, str]))


class AuditRow(Row):
    __tablename__ = "audit"

    id: Mapped[int] = mapped_column(BigInteger().with_variant(Integer, "sqlite"), primary_key=True)
    time: Mapped[float] = mapped_column(index=True)
    caller: Mapped[str | None]
    role: Mapped[str | None]
    address: Mapped[str]
    action: Mapped[str]
    details: Mapped[str]
    outcome: Mapped[str] = mapped_column(index=True)
    reason: Mapped[str]
    count: Mapped[int]
