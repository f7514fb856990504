"""Each device's latest figures, for the live feed, alerts and Prometheus."""

from collections.abc import Collection

from msgspec.structs import replace
from sqlalchemy import select
from sqlalchemy.orm import Session

from edgeward_controller.inventory.tables import DeviceRow
from edgeward_controller.telemetry.tables import FiguresRow
from edgeward_protocol.api.telemetry import Figures
from edgeward_protocol.mqtt.sources import SourceState

_NONE = Figures()


def latest_figures(db: Session, ids: Collection[str] | None = None) -> dict[str, Figures]:
    """By id, of these devices or of all, in one query."""
    query = select(DeviceRow.id, DeviceRow.source_reports, FiguresRow.figures).outerjoin(FiguresRow)
    found = {}
    for device_id, reports, figures in db.execute(query if ids is None else query.where(DeviceRow.id.in_(ids))):
        stalled = tuple(f"{one.workload}/{one.name}" for one in reports or () if one.state == SourceState.DOWN)
        found[device_id] = replace(figures or _NONE, stalled=stalled) if stalled else figures or _NONE
    return found
