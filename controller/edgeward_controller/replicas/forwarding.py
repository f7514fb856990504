"""A call waits in the memory of the replica that the operator reached. A device that reaches another is passed on."""

import re
import ssl
from collections.abc import Callable
from typing import Any

from anyio import to_thread
from litestar import Request
from litestar.response.base import ASGIResponse
from litestar.types import ASGIApp, Receive, Send

from edgeward_controller.api.callers import PEER
from edgeward_controller.brokers.seam import controller_name, is_controller
from edgeward_controller.replicas.membership import Membership
from edgeward_protocol.errors import EdgewardError, Failure, TooLarge
from edgeward_protocol.mqtt.topics import is_device_id
from edgeward_protocol.serving.calls import FRAME_MEDIA_TYPE
from edgeward_protocol.serving.frames import MAX_FRAME_BYTES
from edgeward_protocol.wire import encode
from edgeward_system.https import Connection

FOR_DEVICE = "edgeward-device"
"""The header in which a replica says whose request it passes on."""

_CALL = re.compile(r"/v1/device/calls/(\d{1,2})-[0-9a-f]+(?:/[a-z-]+)?")


class Forwarding:
    def __init__(self, app: ASGIApp, membership: Membership, context_for: Callable[[str], ssl.SSLContext]) -> None:
        self._app, self._membership, self._context_for = app, membership, context_for
        self._connections: dict[str, Connection] = {}

    async def __call__(self, scope: Any, receive: Receive, send: Send) -> None:
        if call := _CALL.fullmatch(scope["path"]):
            request: Request[Any, Any, Any] = Request(scope, receive)
            peer, slot = scope["state"][PEER] or "", int(call[1])
            holder = next((one for one in self._membership.replicas if one.slot == slot), None)
            if is_controller(peer):
                scope["state"][PEER] = request.headers.get(FOR_DEVICE)
            elif is_device_id(peer) and holder and slot != self._membership.slot:
                response = await self._pass_on(request, peer, holder.profile.address)
                return await response(scope, receive, send)
        return await self._app(scope, receive, send)

    async def _pass_on(self, request: Request[Any, Any, Any], device: str, address: str) -> ASGIResponse:
        headers = {FOR_DEVICE: device, "Content-Type": request.headers.get("content-type", FRAME_MEDIA_TYPE)}
        try:
            body = await _body(request.receive)
            answer = await to_thread.run_sync(self._send, address, request.method, request.scope["path"], body, headers)
        except EdgewardError as error:
            self._connections.pop(address, None)
            return ASGIResponse(body=encode(Failure.of(error)), status_code=error.http_status)
        return ASGIResponse(body=answer, status_code=200 if answer else 204, media_type=FRAME_MEDIA_TYPE)

    def _send(self, address: str, method: str, path: str, body: bytes, headers: dict[str, str]) -> bytes:
        connection = self._connections.get(address)
        if connection is None:
            context = self._context_for(controller_name(self._membership.slot))
            connection = self._connections[address] = Connection([address], context)
        return connection.send(method, path, body or None, headers, limit=MAX_FRAME_BYTES)


async def _body(receive: Receive) -> bytes:
    body, more = bytearray(), True
    while more:
        message: Any = await receive()
        if message["type"] != "http.request":
            raise EdgewardError("the request broke off")
        body += message.get("body", b"")
        more = message.get("more_body", False)
        if len(body) > MAX_FRAME_BYTES:
            raise TooLarge(f"an answer is at most {MAX_FRAME_BYTES} bytes")
    return bytes(body)
