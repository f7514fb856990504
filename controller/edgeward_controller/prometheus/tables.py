"""Counts that only rise. They are stored, so every replica gives the same and a restart loses none."""

from msgspec import Struct
from sqlalchemy.orm import Mapped, mapped_column

from edgeward_controller.inventory.columns import Json
from edgeward_controller.inventory.tables import Row
from edgeward_protocol.histogram import Histogram


class Totals(Struct, frozen=True):
    latency: Histogram = Histogram()
    errors: int = 0
    frames: int = 0
    dropped: int = 0


class TotalsRow(Row):
    __tablename__ = "totals"

    workload: Mapped[str] = mapped_column(primary_key=True)
    version: Mapped[str] = mapped_column(primary_key=True)
    simulated: Mapped[bool] = mapped_column(primary_key=True)
    time: Mapped[float]
    """When it was last added to."""
    totals: Mapped[Totals] = mapped_column(Json(Totals))
