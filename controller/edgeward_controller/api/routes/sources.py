"""Routes for sources, their results and their pictures. A URL travels only in a body, never in a path or query."""

import time
from typing import Annotated

import anyio
from litestar import Response, get, post
from litestar.params import Parameter
from msgspec.structs import replace
from sqlalchemy import select

from edgeward_controller.api.auth import SCOPED_OPERATOR, SCOPED_VIEWER, AnyRequest, caller_name
from edgeward_controller.api.dependencies import CallsDependency, ControllerDependency
from edgeward_controller.api.device_calls import DeviceCalls
from edgeward_controller.api.limits.route_classes import CALL
from edgeward_controller.api.routes.workloads import ask_device, serving_device
from edgeward_controller.controller import Controller
from edgeward_controller.domain.capacity.service import CapacityEstimator, with_capacity
from edgeward_controller.domain.leases.holder_changes import editor_for
from edgeward_controller.domain.sources.serializers import (
    check_may_send_pictures,
    describe_sources,
    describe_unmatched,
    require_known_workload,
    unmatched_rules,
)
from edgeward_controller.domain.sources.service import confine_to_scope
from edgeward_controller.results.reader import read_results
from edgeward_controller.store.devices import find_device, select_entries
from edgeward_controller.store.scopes import SCOPE, DeviceSelector
from edgeward_controller.store.tables import FleetRow
from edgeward_controller.timeseries.metrics import frame_counts
from edgeward_protocol.api.capacity import Capacity
from edgeward_protocol.api.sources import ResultsPage, SourceAdditions, SourceChange, SourceSelection, SourceStatus
from edgeward_protocol.features import GROUND_TRUTH, SCENE_EVENTS, SOURCES, TUNING
from edgeward_protocol.mqtt.desired import Position
from edgeward_protocol.mqtt.pictures import Collect, FetchEvidence, PictureRequest, Snapshot
from edgeward_protocol.serving.calls import FRAME_MEDIA_TYPE
from edgeward_protocol.serving.frames import pack_frame
from edgeward_protocol.serving.tuning import PollTuning, StartTuning, TuningProgress
from edgeward_protocol.wire import encode


@get("/sources", opt=SCOPED_VIEWER, sync_to_thread=True)
def list_sources(
    controller: ControllerDependency,
    selector: str = "all",
    workload: str | None = None,
    seconds: Annotated[float, Parameter(ge=0, le=400 * 86400)] = 0,
) -> list[SourceStatus]:
    """List the sources and their states, and count their frames of the last `seconds`."""
    with controller.inventory.read() as db:
        devices = [one.row for one in select_entries(db, DeviceSelector(selector))]
        found = [one for device in devices for one in describe_sources(device)]
        if seconds:
            ids, now = {one.name: one.id for one in devices if one.sources}, time.time()
            counts = frame_counts(db, list(ids.values()), now - seconds, now)
            found = [
                replace(one, recent=counts.get((ids.get(one.device or "", ""), one.workload, one.name)))
                for one in found
            ]
        if selector == "all" and SCOPE.get() is None:
            found += describe_unmatched(unmatched_rules(db, devices))
        return [one for one in found if workload in (None, one.workload)]


@get("/sources/capacity", opt=SCOPED_VIEWER, sync_to_thread=True)
def get_capacity(controller: ControllerDependency, selector: str = "all") -> list[Capacity]:
    """Estimate whether each device that has live cameras can carry them."""
    with controller.inventory.read() as db:
        names = {one.name for one in select_entries(db, DeviceSelector(selector))}
        return list(CapacityEstimator(db).by_name(names).values())


@post("/sources", opt=SCOPED_OPERATOR, sync_to_thread=True)
def add_sources(controller: ControllerDependency, request: AnyRequest, data: SourceAdditions) -> list[SourceStatus]:
    """Add sources: all of them, or none."""
    with controller.transaction() as uow:
        data = replace(data, sources=tuple(confine_to_scope(uow.db, one) for one in data.sources))
        selector = data.sources[0].selector if len(data.sources) == 1 else "all"
        added = editor_for(uow, caller_name(request), selector).add(data)
    with controller.inventory.read() as db:
        return with_capacity(db, added)


@post("/sources/changes", opt=SCOPED_OPERATOR, status_code=200, sync_to_thread=True)
def change_sources(controller: ControllerDependency, request: AnyRequest, data: SourceChange) -> list[SourceStatus]:
    """Change the URL or settings of sources."""
    with controller.transaction() as uow:
        data = confine_to_scope(uow.db, data)
        changed = editor_for(uow, caller_name(request), data.selector).change(data)
    with controller.inventory.read() as db:
        return with_capacity(db, changed)


@post("/sources/removals", opt=SCOPED_OPERATOR, status_code=200, sync_to_thread=True)
def remove_sources(controller: ControllerDependency, request: AnyRequest, data: SourceSelection) -> list[SourceStatus]:
    """Remove sources."""
    with controller.transaction() as uow:
        data = confine_to_scope(uow.db, data)
        return editor_for(uow, caller_name(request), data.selector).remove(data)


@get("/workloads/{name:str}/results", opt=SCOPED_VIEWER, sync_to_thread=True)
def get_results(
    controller: ControllerDependency,
    name: str,
    device: str | None = None,
    source: str | None = None,
    after: Annotated[int, Parameter(ge=-1, le=2**62)] = -1,
    began: Annotated[int, Parameter(ge=-1, le=2**62)] = -1,
) -> ResultsPage:
    """Get the results that follow the cursor `after`, or else new ones and those of files. `began=0` gives all."""
    with controller.inventory.read() as db:
        if after < 0 or began < 0:
            require_known_workload(db, name)
        cursors = {"after": None if after < 0 else after, "began": None if began < 0 else began}
        return read_results(db, controller.records, name, device=device, source=source, **cursors)


@post("/workloads/{name:str}/snapshots", opt=SCOPED_OPERATOR | CALL.opt, status_code=200)
async def snapshot(
    controller: ControllerDependency, calls: CallsDependency, name: str, device: str, data: Snapshot
) -> Response[bytes]:
    """Take a snapshot. The answer is a frame, as of a call: the results as its header, and a JPEG file."""
    return await _fetch_pictures(controller, calls, name, device, data)


@post("/workloads/{name:str}/collections", opt=SCOPED_OPERATOR | CALL.opt, status_code=200)
async def collect(
    controller: ControllerDependency, calls: CallsDependency, name: str, device: str, data: Collect
) -> Response[bytes]:
    """Fetch kept frames. The answer is a frame, as of a call: their list as header, and their JPEG files joined."""
    return await _fetch_pictures(controller, calls, name, device, data)


@post("/workloads/{name:str}/evidence", opt=SCOPED_OPERATOR | CALL.opt, status_code=200)
async def fetch_evidence(
    controller: ControllerDependency, calls: CallsDependency, name: str, device: str, data: FetchEvidence
) -> Response[bytes]:
    """Fetch a scene event's evidence. The answer is a frame, as of a call: its kind, and a JPEG or MP4 file."""
    return await _fetch_pictures(controller, calls, name, device, data)


@post("/workloads/{name:str}/tunings", opt=SCOPED_OPERATOR | CALL.opt, status_code=200)
async def start_tuning(
    controller: ControllerDependency, calls: CallsDependency, name: str, device: str, data: StartTuning
) -> TuningProgress:
    """Have a device start to look for the cheapest settings with which a source counts the same. It changes none."""
    return await ask_device(controller, calls, name, device, data, TUNING, TuningProgress)


@post("/workloads/{name:str}/tunings/polls", opt=SCOPED_OPERATOR | CALL.opt, status_code=200)
async def poll_tuning(
    controller: ControllerDependency, calls: CallsDependency, name: str, device: str, data: PollTuning
) -> TuningProgress:
    """Get a tuning's progress or result, or cancel it. The device gives it up after two minutes without a poll."""
    return await ask_device(controller, calls, name, device, data, TUNING, TuningProgress)


async def _fetch_pictures(
    controller: Controller, calls: DeviceCalls, name: str, device: str, request: PictureRequest
) -> Response[bytes]:
    def check() -> tuple[str, bytes]:
        """Return the device's id, and the position that it must have reached to know its masks, if it has any."""
        feature = SCENE_EVENTS if isinstance(request, FetchEvidence) else SOURCES
        if isinstance(request, Collect) and request.reference:
            feature = GROUND_TRUTH
        device_id = serving_device(controller, device, name, feature)
        with controller.inventory.read() as db:
            check_may_send_pictures(row := find_device(db, device), name)
            if row.restored_generation is None and any(one.settings.hides_anything for one in row.sources or ()):
                return device_id, encode(Position(db.scalars(select(FleetRow.epoch)).one(), row.generation))
        return device_id, b""

    device_id, position = await anyio.to_thread.run_sync(check)
    return Response(
        await calls.call(device_id, device, name, pack_frame(request, position)), media_type=FRAME_MEDIA_TYPE
    )
