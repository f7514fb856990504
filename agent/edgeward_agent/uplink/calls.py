"""Answers the calls that operators send through the controller, each by the handler that its tag names."""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from msgspec import Struct

from edgeward_protocol.errors import EdgewardError, Failure
from edgeward_protocol.mqtt.desired import Call
from edgeward_protocol.serving.calls import FRAME_MEDIA_TYPE, Infer
from edgeward_protocol.serving.frames import MAX_FRAME_BYTES, pack_frame, unpack_frame
from edgeward_protocol.wire import decode, encode

if TYPE_CHECKING:
    from edgeward_agent.agent import Agent

log = logging.getLogger(__name__)

AT_ONCE = 4
REMEMBERED_CALLS = 1024

Handler = Callable[["Agent", str, bytes, bytes], tuple[Struct, bytes]]
"""From the workload, header and payload of a call to the header and payload of its answer."""

HANDLERS = {
    "infer": f"{__name__}:_infer",
    "snapshot": f"{__name__}:_fetch_pictures",
    "collect": f"{__name__}:_fetch_pictures",
    "logs": "edgeward_agent.logs.reading:answer",
    "support": "edgeward_agent.doctor.answering:answer",
    "channel": "edgeward_agent.replay.channel:answer",
}
"""Each is imported at its first call, so that the supervisor holds only what is used."""


class _Tagged(Struct):
    type: str = "infer"


def _infer(agent: "Agent", workload: str, header: bytes, payload: bytes) -> tuple[Struct, bytes]:
    return agent.infer(workload, decode(header, Infer, "the call"), payload)


def _fetch_pictures(agent: "Agent", workload: str, header: bytes, _payload: bytes) -> tuple[Struct, bytes]:
    return agent.with_cameras().fetch(workload, header)


class CallAnswerer:
    def __init__(self, agent: "Agent") -> None:
        self._agent = agent
        self._pool = ThreadPoolExecutor(AT_ONCE, thread_name_prefix="call")
        self._taken: deque[str] = deque(maxlen=REMEMBERED_CALLS)

    def ring(self, call: Call) -> None:
        """The controller rings until the call is picked up."""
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
