"""Routes for what a device keeps about itself."""

from typing import Annotated

from litestar import get
from litestar.params import Parameter

from edgeward_controller.api.callers import VIEWER
from edgeward_controller.api.device_calls import call_device
from edgeward_controller.api.parts import TheCalls, TheController
from edgeward_protocol.features import LOGS
from edgeward_protocol.names import check_word
from edgeward_protocol.serving.logs import MAX_LINES, LogPage, ReadLogs
from edgeward_protocol.wire import decode


@get("/logs", opt=VIEWER)
async def read_logs(
    controller: TheController,
    calls: TheCalls,
    device: str,
    workload: str | None = None,
    after: str | None = None,
    lines: Annotated[int, Parameter(ge=0, le=MAX_LINES)] = 100,
) -> LogPage:
    """From the device itself: its newest lines, or the first that follow the cursor `after`."""
    request = ReadLogs(
        lines=lines, workload=None if workload is None else check_word(workload, "workload"), after=after
    )
    header, _ = await call_device(controller, calls, device, LOGS, request)
    return decode(header, LogPage, f'the answer of device "{device}"')


ROUTES = [read_logs]
