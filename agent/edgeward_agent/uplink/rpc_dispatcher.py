"""Answers the calls that operators send through the controller, each by the handler that its tag names."""

import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pkgutil import resolve_name
from typing import Protocol

from msgspec import Struct

from edgeward_agent.context import DeviceContext
from edgeward_agent.reconcile.workload import Workload
from edgeward_protocol.errors import EdgewardError, Failure, Unreachable
from edgeward_protocol.mqtt.desired import Call, Position
from edgeward_protocol.serving.calls import FRAME_MEDIA_TYPE, Infer, Inferred
from edgeward_protocol.serving.frames import MAX_FRAME_BYTES, pack_frame, unpack_frame
from edgeward_protocol.wire import decode, encode

log = logging.getLogger(__name__)

AT_ONCE = 4
REMEMBERED_CALLS = 1024
MASKS_WAIT_S, MASKS_CHECK_S = 10.0, 0.05

HANDLERS = {
    "infer": f"{__name__}:_infer",
    "snapshot": f"{__name__}:_fetch_pictures",
    "collect": f"{__name__}:_fetch_pictures",
    "evidence": f"{__name__}:_fetch_pictures",
    "add-labelled": "edgeward_agent.store.labelled_frames:answer",
    "list-labelled": "edgeward_agent.store.labelled_frames:answer",
    "remove-labelled": "edgeward_agent.store.labelled_frames:answer",
    "start-tuning": "edgeward_agent.cameras.tuning:answer",
    "poll-tuning": "edgeward_agent.cameras.tuning:answer",
    "logs": "edgeward_agent.logs.reader:answer",
    "support": "edgeward_agent.doctor.support_archive_handler:answer",
    "channel": "edgeward_agent.replay.session:answer",
}
"""Each is imported at its first call, so that the supervisor holds only what is used."""


class CallTarget(Protocol):
    """The part of the agent that the handlers of calls use."""

    host: DeviceContext
    workloads: dict[str, Workload]

    def infer(self, name: str, call: Infer, payload: bytes) -> tuple[Inferred, bytes]: ...

    def fetch_pictures(self, workload: str, header: bytes) -> tuple[Struct, bytes]: ...


Handler = Callable[[CallTarget, str, bytes, bytes], tuple[Struct, bytes]]
"""From the workload, header and payload of a call to the header and payload of its answer."""


class _Tagged(Struct):
    type: str = "infer"


def _infer(agent: CallTarget, workload: str, header: bytes, payload: bytes) -> tuple[Struct, bytes]:
    return agent.infer(workload, decode(header, Infer, "the call"), payload)


def _fetch_pictures(agent: CallTarget, workload: str, header: bytes, payload: bytes) -> tuple[Struct, bytes]:
    """A payload is the position of the desired state with the latest masks, which the call may have overtaken."""
    needed = decode(payload, Position, "the call") if payload else Position()
    deadline = time.monotonic() + MASKS_WAIT_S
    while agent.host.state.now.position < needed:
        if time.monotonic() > deadline:
            raise Unreachable("the device has not yet received its latest masks: try again")
        time.sleep(MASKS_CHECK_S)
    return agent.fetch_pictures(workload, header)


class CallDispatcher:
    """Fetches each call over HTTPS, runs its handler in a thread pool, and posts the answer."""

    def __init__(self, agent: CallTarget) -> None:
        self._agent = agent
        self._pool = ThreadPoolExecutor(AT_ONCE, thread_name_prefix="call")
        self._taken: deque[str] = deque(maxlen=REMEMBERED_CALLS)

    def submit(self, call: Call) -> None:
        """Start on a call, once. The controller repeats its notification until the call is fetched."""
        if call.id not in self._taken:
            self._taken.append(call.id)
            self._pool.submit(self._answer, call)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _answer(self, call: Call) -> None:
        path = f"/v1/device/calls/{call.id}"
        try:
            controller = self._agent.host.access.https()
            try:
                frame = controller.send("GET", path, limit=MAX_FRAME_BYTES)
            except EdgewardError:
                self._taken.remove(call.id)
                raise
            try:
                answer = self._handle(call.workload, frame)
            except EdgewardError as error:
                controller.send(
                    "POST", f"{path}/failure", encode(Failure.of(error)), {"Content-Type": "application/json"}
                )
            else:
                controller.send("POST", f"{path}/answer", answer, {"Content-Type": FRAME_MEDIA_TYPE})
        except EdgewardError as error:
            log.warning("could not answer a call to %s: %s", call.workload, error)

    def _handle(self, workload: str, frame: bytes) -> bytes:
        header, payload = unpack_frame(frame)
        tag = decode(header, _Tagged, "the call").type
        if tag not in HANDLERS:
            raise EdgewardError(f'this agent knows no call "{tag}": update it')
        try:
            handler: Handler = resolve_name(HANDLERS[tag])
            return pack_frame(*handler(self._agent, workload, header, payload))
        except EdgewardError:
            raise
        except Exception as error:
            # The pool would swallow it, and the caller would wait for minutes.
            log.exception('a call "%s" failed', tag)
            raise EdgewardError(f'the agent failed at the call "{tag}": {error}') from None
