"""Routes for deployments, rollouts, inference, and the channels over which benches stream to a workload."""

from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import anyio
from litestar import Response, get, post
from litestar.datastructures import State
from litestar.types import ASGIApp
from msgspec import Struct
from msgspec.structs import replace

from edgeward_controller.api.auth import DEVICE, SCOPED_OPERATOR, SCOPED_VIEWER, AnyRequest, caller_name, calling_device
from edgeward_controller.api.dependencies import CallsDependency, ControllerDependency
from edgeward_controller.api.device_calls import DeviceCalls
from edgeward_controller.api.limits.route_classes import CALL, CHANNEL
from edgeward_controller.api.stream_relay import Channels, Receive, Send
from edgeward_controller.controller import Controller
from edgeward_controller.domain.bundles.compatibility import variant_matcher
from edgeward_controller.domain.bundles.service import versions_of
from edgeward_controller.domain.capacity.service import preview_with_capacity
from edgeward_controller.domain.deployments import service
from edgeward_controller.domain.deployments import service as exceptions
from edgeward_controller.domain.deployments.status import preview, status
from edgeward_controller.domain.deployments.targets import History, deployed_names
from edgeward_controller.domain.leases import holder_changes
from edgeward_controller.domain.leases.service import LEASE, check_lease, refuse_under_lease
from edgeward_controller.store.database import utc_datetime
from edgeward_controller.store.devices import find_device
from edgeward_protocol.api.deployments import (
    Action,
    DeployRequest,
    HistoryEntry,
    PinRequest,
    PreviewRequest,
    RollbackRequest,
    RolloutState,
    Selection,
    Status,
    Steering,
)
from edgeward_protocol.errors import EdgewardError, NotFound, Unreachable, suggest
from edgeward_protocol.features import REPLAY
from edgeward_protocol.serving.calls import FRAME_MEDIA_TYPE
from edgeward_protocol.serving.frames import MAX_FRAME_BYTES, pack_frame, unpack_frame
from edgeward_protocol.serving.replay import OpenChannel
from edgeward_protocol.wire import decode

T = TypeVar("T")


@post("/deployments", opt=SCOPED_OPERATOR, sync_to_thread=True)
def deploy(controller: ControllerDependency, request: AnyRequest, data: DeployRequest) -> Status:
    """Deploy a pushed bundle to the selected devices."""
    data = replace(data, policy=replace(data.policy, variant=data.variant or data.policy.variant))
    with controller.transaction() as uow:
        if lease_id := LEASE.get():
            return holder_changes.deploy(uow, lease_id, data)
        made = service.deploy(uow, data, caller_name(request))
    return _status_after(controller, data.name, made.id)


@post("/deployments/previews", opt=SCOPED_VIEWER, status_code=200, sync_to_thread=True)
def preview_deployment(controller: ControllerDependency, data: PreviewRequest) -> Status:
    """Show which variant each device would get and whether it could carry its cameras, and change nothing."""
    with controller.inventory.read() as db:
        lease_id = LEASE.get()
        found = preview(db, data, holder_changes.held_devices(db, lease_id, data.selector) if lease_id else None)
        return (
            preview_with_capacity(db, found, variant_matcher(data.manifest, data.policy.variant))
            if data.manifest
            else found
        )


@get("/workloads", opt=SCOPED_VIEWER, sync_to_thread=True)
def list_workloads(controller: ControllerDependency) -> list[str]:
    """List the names of the deployed workloads."""
    with controller.inventory.read() as db:
        return list(deployed_names(db))


@get("/workloads/{name:str}", opt=SCOPED_VIEWER, sync_to_thread=True)
def get_status(
    controller: ControllerDependency,
    name: str,
    *,
    deployment: int | None = None,
    device: str | None = None,
    proofs: bool = True,
    trials: bool = True,
) -> Status:
    """Get a workload's status. Proofs and trials are most of the answer, and can be left out."""
    with controller.inventory.read() as db:
        lease_id = LEASE.get()
        found = (
            holder_changes.status(db, lease_id, name, deployment) if lease_id else status(db, name, deployment, device)
        )
    if proofs and trials:
        return found
    emptied = {key: () for key, is_wanted in {"proofs": proofs, "trials": trials}.items() if not is_wanted}
    return replace(found, devices=tuple(replace(one, **emptied) for one in found.devices))


@get("/workloads/{name:str}/history", opt=SCOPED_VIEWER, sync_to_thread=True)
def get_history(controller: ControllerDependency, name: str) -> list[HistoryEntry]:
    """List a workload's deployments."""
    with controller.inventory.read() as db:
        versions = versions_of(db, name)
        return [
            HistoryEntry(
                deployment=row.id,
                action=Action(row.action),
                version=versions.get(row.manifest),
                selector=row.selector,
                state=RolloutState(row.state),
                by=row.by,
                time=utc_datetime(row.time),
            )
            for row in History.required(db, name).visible()
        ]


@post("/workloads/{name:str}/rollbacks", opt=SCOPED_OPERATOR, sync_to_thread=True)
def roll_back(controller: ControllerDependency, request: AnyRequest, name: str, data: RollbackRequest) -> Status:
    """Return to the previous version, or to a given one."""
    refuse_under_lease("a rollback")
    with controller.transaction() as uow:
        made = service.roll_back(uow, name, data, caller_name(request))
    return _status_after(controller, name, made.id)


@post("/workloads/{name:str}/removals", opt=SCOPED_OPERATOR, sync_to_thread=True)
def remove(controller: ControllerDependency, request: AnyRequest, name: str, data: Selection) -> Status:
    """Take a workload off devices."""
    with controller.transaction() as uow:
        if lease_id := LEASE.get():
            return holder_changes.remove(uow, lease_id, name, data.selector)
        return status(uow.db, name, service.remove(uow, name, data.selector, caller_name(request)).id)


@post("/workloads/{name:str}/rollout", opt=SCOPED_OPERATOR, status_code=200, sync_to_thread=True)
def steer(controller: ControllerDependency, request: AnyRequest, name: str, data: Steering) -> Status:
    """Pause, resume, promote or abort a rollout."""
    refuse_under_lease("steering a rollout")
    with controller.transaction() as uow:
        service.steer(uow, name, data.action, caller_name(request))
    return _status_after(controller, name)


@post("/workloads/{name:str}/pins", opt=SCOPED_OPERATOR, status_code=200, sync_to_thread=True)
def pin(controller: ControllerDependency, request: AnyRequest, name: str, data: PinRequest) -> Status:
    """Pin devices to their version, or unpin them."""
    refuse_under_lease("a pin")
    with controller.transaction() as uow:
        exceptions.pin(uow, name, data, caller_name(request))
    return _status_after(controller, name)


@post("/workloads/{name:str}/overrides", opt=SCOPED_OPERATOR, status_code=200, sync_to_thread=True)
def override_holds(controller: ControllerDependency, request: AnyRequest, name: str, data: Selection) -> Status:
    """Let a rollout go on despite the devices' holds."""
    with controller.transaction() as uow:
        exceptions.override_holds(uow, name, data.selector, caller_name(request))
    return _status_after(controller, name)


@post(
    "/workloads/{name:str}/calls",
    opt=SCOPED_OPERATOR | CALL.opt,
    status_code=200,
    request_max_body_size=MAX_FRAME_BYTES,
)
async def infer(
    controller: ControllerDependency, calls: CallsDependency, request: AnyRequest, name: str, device: str
) -> Response[bytes]:
    """Run an inference. Body and answer are frames: two little-endian lengths (u32, u64), a JSON header, data."""
    frame = await request.body()
    unpack_frame(frame)
    device_id = await anyio.to_thread.run_sync(serving_device, controller, device, name)
    return Response(await calls.call(device_id, device, name, frame), media_type=FRAME_MEDIA_TYPE)


def _status_after(controller: Controller, name: str, deployment: int | None = None) -> Status:
    """Read the status in a transaction of its own, once the locks are free again."""
    with controller.inventory.read() as db:
        return status(db, name, deployment)


def serving_device(controller: Controller, device_name: str, name: str, feature: str | None = None) -> str:
    """Return the id of a device, after checking that the caller may call this workload on it now."""
    with controller.inventory.read() as db:
        device = find_device(db, device_name)
        check_lease(device)
        workload = device.workload(name)
        if workload is None or not (workload.report or workload.target):
            others = [row.name for row in device.workloads if row.report]
            raise NotFound(f'device "{device.name}" has no workload "{name}"{suggest(name, others)}')
        if not device.online:
            raise Unreachable(f'device "{device.name}" is offline')
        if feature and device.identity and feature not in device.identity.features:
            raise EdgewardError(f'the agent of device "{device.name}" lacks the feature {feature}: update it')
        if not workload.serving:
            raise EdgewardError(f'device "{device.name}" serves no version of "{name}": see `edgeward status {name}`')
        return device.id


async def ask_device(
    controller: Controller, calls: DeviceCalls, name: str, device: str, request: Struct, feature: str, reply: type[T]
) -> T:
    """Send a request to a device that serves the workload `name` and has `feature`, and return its reply."""
    device_id = await anyio.to_thread.run_sync(serving_device, controller, device, name, feature)
    header, _ = unpack_frame(await calls.call(device_id, device, name, pack_frame(request)))
    return decode(header, reply, f'the answer of device "{device}"')


@post("/workloads/{name:str}/channels", opt=SCOPED_OPERATOR | CHANNEL.opt, status_code=200, request_max_body_size=None)
async def open_channel(
    controller: ControllerDependency, calls: CallsDependency, request: AnyRequest, name: str, device: str
) -> ASGIApp:
    """Open a channel. The body and the answer are chunked streams of frames, and flow at the same time."""
    check = partial(anyio.to_thread.run_sync, serving_device, controller, device, name, REPLAY)
    device_id = await check()
    with ExitStack() as stack:
        opened = stack.enter_context(_channels(request.app.state).open(device_id))
        await calls.call(device_id, device, name, pack_frame(OpenChannel(id=opened.id)))
        if opened.device is None:
            raise Unreachable(f'device "{device}" answered, but did not open the channel')
        held = stack.pop_all()

    async def relay(_scope: Any, receive: Receive, send: Send) -> None:
        with held:
            await opened.relay(receive, send, check)

    return relay


@get("/workloads/{name:str}/channels", opt=SCOPED_OPERATOR, sync_to_thread=True)
def check_channel(controller: ControllerDependency, name: str, device: str) -> None:
    """Check that a channel could be opened, which tells why one was closed."""
    serving_device(controller, device, name, REPLAY)


@post("/device/channels/{channel:str}", opt=DEVICE | CHANNEL.opt, status_code=200, request_max_body_size=None)
async def join_channel(request: AnyRequest, channel: str) -> ASGIApp:
    """Connect the device's end of a bench's two-way channel."""
    opened = _channels(request.app.state).find(calling_device(request), channel)

    async def hold_open(_scope: Any, receive: Receive, send: Send) -> None:
        await opened.hold_open(receive, send)

    return hold_open


def _channels(state: State) -> Channels:
    channels: Channels = state.setdefault("channels", Channels())
    return channels
