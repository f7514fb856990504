"""Routes for the start and the end of a device's life."""

from litestar import post

from edgeward_controller.access import revoking
from edgeward_controller.api.callers import SCOPED_ADMIN, AnyRequest, caller_name
from edgeward_controller.api.parts import TheController
from edgeward_controller.inventory.devices import describe_device
from edgeward_protocol.api.access import Dismissal
from edgeward_protocol.api.devices import Device


@post("/devices/revocations", opt=SCOPED_ADMIN, status_code=200, sync_to_thread=True)
def revoke(controller: TheController, request: AnyRequest, data: Dismissal) -> list[Device]:
    """Their connections are cut, and their keys never count again."""
    with controller.change() as change:
        devices = [describe_device(one, change.now) for one in revoking.revoke(change, data, caller_name(request))]
    controller.write_grants()
    return devices


ROUTES = [revoke]
