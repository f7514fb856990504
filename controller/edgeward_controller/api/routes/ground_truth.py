"""Routes for the labelled frames on which a device scores its updates. They pass through, and only it stores them."""

from litestar import get, post

from edgeward_controller.api.auth import SCOPED_OPERATOR, SCOPED_VIEWER
from edgeward_controller.api.dependencies import CallsDependency, ControllerDependency
from edgeward_controller.api.limits.route_classes import CALL
from edgeward_controller.api.routes.workloads import ask_device
from edgeward_protocol.features import GROUND_TRUTH
from edgeward_protocol.mqtt.ground_truth import AddFrames, HeldFrames, ListFrames, RemoveFrames


@get("/workloads/{name:str}/ground-truth", opt=SCOPED_VIEWER | CALL.opt)
async def list_labelled_frames(
    controller: ControllerDependency, calls: CallsDependency, name: str, device: str
) -> HeldFrames:
    """Count the labelled frames that a device holds for each source."""
    return await ask_device(controller, calls, name, device, ListFrames(), GROUND_TRUTH, HeldFrames)


@post("/workloads/{name:str}/ground-truth", opt=SCOPED_OPERATOR | CALL.opt, status_code=200)
async def add_labelled_frames(
    controller: ControllerDependency, calls: CallsDependency, name: str, device: str, data: AddFrames
) -> HeldFrames:
    """Send labelled frames to a device, which scores every later update on them."""
    return await ask_device(controller, calls, name, device, data, GROUND_TRUTH, HeldFrames)


@post("/workloads/{name:str}/ground-truth/removals", opt=SCOPED_OPERATOR | CALL.opt, status_code=200)
async def remove_labelled_frames(
    controller: ControllerDependency, calls: CallsDependency, name: str, device: str, data: RemoveFrames
) -> HeldFrames:
    """Delete a device's labelled frames, and list what was deleted."""
    return await ask_device(controller, calls, name, device, data, GROUND_TRUTH, HeldFrames)
