"""The tables of telemetry, in the data plane's database. Samples wait until they are rolled up. Totals are stored, so
replicas agree on them and a restart loses none.
"""

from msgspec import Struct
from sqlalchemy import BigInteger, Index
from sqlalchemy.orm import Mapped, mapped_column

from edgeward_controller.store.columns import Json
from edgeward_controller.store.data_database import DataRow
from edgeward_protocol.api.telemetry import Figures
from edgeward_protocol.capabilities import Readings
from edgeward_protocol.histogram import Histogram
from edgeward_protocol.mqtt.records import Sample

FLEET = ""
"""In place of a device's id, on the roll-ups of all devices together."""


class FiguresRow(DataRow):
    """A device's latest figures. Read them through `latest_figures`."""

    __tablename__ = "figures"

    device_id: Mapped[str] = mapped_column(primary_key=True)
    changed: Mapped[float]
    figures: Mapped[Figures] = mapped_column(Json(Figures))
    paced_until: Mapped[float]
    """See `validation.pace`."""
    readings: Mapped[Readings] = mapped_column(Json(Readings), default=Readings())


class RollUpRow(DataRow):
    """The aggregate of one version on one device over one period."""

    __tablename__ = "roll_ups"

    step: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    start: Mapped[int] = mapped_column(BigInteger, primary_key=True, autoincrement=False)
    device_id: Mapped[str] = mapped_column(primary_key=True)
    workload: Mapped[str] = mapped_column(primary_key=True)
    """Empty while the device ran none."""
    version: Mapped[str] = mapped_column(primary_key=True)
    variant: Mapped[str] = mapped_column(primary_key=True)
    numbers: Mapped[bytes]
    latency: Mapped[bytes]
    details: Mapped[bytes]


class BaselineRow(DataRow):
    __tablename__ = "drift_baselines"

    device_id: Mapped[str] = mapped_column(primary_key=True)
    workload: Mapped[str] = mapped_column(primary_key=True)
    source: Mapped[str] = mapped_column(primary_key=True)
    time: Mapped[float]
    """Of the newest sample in it."""
    drift: Mapped[float | None]
    baseline: Mapped[bytes]
    """A `drift.Baseline`, as MessagePack."""


class SampleRow(DataRow):
    __tablename__ = "samples"
    __table_args__ = (Index("ix_samples_device_time", "device_id", "time"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    device_id: Mapped[str]
    time: Mapped[float] = mapped_column(index=True)
    sample: Mapped[Sample] = mapped_column(Json(Sample))


class Totals(Struct, frozen=True):
    latency: Histogram = Histogram()
    errors: int = 0
    frames: int = 0
    dropped: int = 0
    skipped: int = 0
    still: int = 0
    reused: int = 0


class TotalsRow(DataRow):
    __tablename__ = "totals"

    workload: Mapped[str] = mapped_column(primary_key=True)
    version: Mapped[str] = mapped_column(primary_key=True)
    simulated: Mapped[bool] = mapped_column(primary_key=True)
    writer: Mapped[int] = mapped_column(primary_key=True, autoincrement=False, default=0)
    """The slot of the replica that adds to this row, so that no two wait for each other."""
    time: Mapped[float]
    """When it was last added to."""
    totals: Mapped[Totals] = mapped_column(Json(Totals))
