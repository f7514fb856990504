"""Answers the inferences, and the requests for pictures, that operators send through the controller."""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from msgspec import Struct

from edgeward_agent.uplink.access import Access
from edgeward_protocol.errors import EdgewardError, Failure
from edgeward_protocol.mqtt.desired import Call
from edgeward_protocol.serving.calls import FRAME_MEDIA_TYPE, Infer, Inferred
from edgeward_protocol.serving.frames import MAX_FRAME_BYTES, pack_frame, unpack_frame
from edgeward_protocol.wire import decode, encode

log = logging.getLogger(__name__)

AT_ONCE = 4
REMEMBERED_CALLS = 1024

InferFunction = Callable[[str, Infer, bytes], tuple[Inferred, bytes]]
FetchFunction = Callable[[str, bytes], tuple[Struct, bytes]]
"""Takes the header of any call that is no inference."""


class _Tagged(Struct):
    type: str = "infer"


class CallAnswerer:
    def __init__(self, access: Access, infer: InferFunction, fetch: FetchFunction) -> None:
        self._access, self._infer, self._fetch = access, infer, fetch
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
            controller = self._access.https()
            try:
                frame = controller.send("GET", path, limit=MAX_FRAME_BYTES)
            except EdgewardError:
                self._taken.remove(call.id)
                raise
            try:
                header, payload = unpack_frame(frame)
                if decode(header, _Tagged, "the call").type == "infer":
                    answer = pack_frame(*self._infer(call.workload, decode(header, Infer, "the call"), payload))
                else:
                    answer = pack_frame(*self._fetch(call.workload, header))
            except EdgewardError as error:
                controller.send(
                    "POST", f"{path}/failure", encode(Failure.of(error)), {"Content-Type": "application/json"}
                )
            else:
                controller.send("POST", f"{path}/answer", answer, {"Content-Type": FRAME_MEDIA_TYPE})
        except EdgewardError as error:
            log.warning("could not answer a call to %s: %s", call.workload, error)
