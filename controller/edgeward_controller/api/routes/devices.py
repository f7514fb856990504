"""Routes for the inventory and its telemetry."""

import time
from typing import Annotated

from litestar import get, post
from litestar.params import Parameter
from sqlalchemy import select

from edgeward_controller.api.callers import OPERATOR, VIEWER, AnyRequest, caller_name
from edgeward_controller.api.parts import TheController
from edgeward_controller.fleet.changes import change_devices
from edgeward_controller.inventory.database import moment
from edgeward_controller.inventory.devices import describe_device, find_device, select_devices
from edgeward_controller.inventory.tables import EventRow
from edgeward_controller.telemetry.metrics import metrics_of
from edgeward_protocol.api.devices import Device, DeviceChange, Event, Metrics

MAX_EVENTS = 10_000


@get("/devices", opt=VIEWER, sync_to_thread=True)
def list_devices(controller: TheController, selector: str = "all") -> list[Device]:
    with controller.inventory.read() as db:
        return [describe_device(device, time.time()) for device in select_devices(db, selector)]


@post("/devices/changes", opt=OPERATOR, status_code=200, sync_to_thread=True)
def change(controller: TheController, request: AnyRequest, data: DeviceChange) -> list[Device]:
    with controller.change() as change:
        return [describe_device(device, change.now) for device in change_devices(change, data, caller_name(request))]


@get("/metrics", opt=VIEWER, sync_to_thread=True)
def metrics(
    controller: TheController, selector: str = "all", seconds: Annotated[float, Parameter(gt=0, le=7 * 86400)] = 300
) -> list[Metrics]:
    with controller.inventory.read() as db:
        return [metrics_of(db, device, time.time() - seconds) for device in select_devices(db, selector)]


@get("/events", opt=VIEWER, sync_to_thread=True)
def events(
    controller: TheController,
    device: str | None = None,
    workload: str | None = None,
    after: Annotated[int, Parameter(ge=-1, le=2**53)] = -1,
    limit: Annotated[int, Parameter(ge=1, le=MAX_EVENTS)] = 100,
) -> list[Event]:
    """In the order in which they were stored: the newest ones, or the first whose ids follow `after`."""
    with controller.inventory.read() as db:
        query = select(EventRow).where(EventRow.id > after).order_by(EventRow.id.desc() if after < 0 else EventRow.id)
        if device is not None:
            query = query.filter_by(device_id=find_device(db, device).id)
        if workload is not None:
            query = query.filter_by(workload=workload)
        return [
            Event(
                id=row.id,
                time=moment(row.time),
                device=row.device.name if row.device else None,
                workload=row.workload,
                kind=row.kind,
                message=row.message,
            )
            for row in sorted(db.scalars(query.limit(limit)), key=lambda row: row.id)
        ]


ROUTES = [list_devices, change, metrics, events]
