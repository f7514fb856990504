"""One client's connection: who may ask, how much, and the bytes in and out."""

import hmac
import io
import logging
import socket
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from typing import Any

from edgeward_agent.inference_port.blocks import Blocks
from edgeward_agent.inference_port.models import Models
from edgeward_agent.inference_port.requests import HEADER_LENGTH, MAX_JSON_BYTES, Body, check_json_size
from edgeward_agent.inference_port.responses import Response
from edgeward_agent.inference_port.routes import HEALTH, route, steps_of
from edgeward_protocol.errors import BadInput, EdgewardError, Forbidden, TooLarge, Unauthenticated, Unreachable
from edgeward_protocol.quantities import format_bytes
from edgeward_protocol.serving.calls import MAX_CALL_BYTES

log = logging.getLogger(__name__)

MAX_BODY_BYTES = MAX_CALL_BYTES + 1024 * 1024
STRANGER_S, IDLE_S = 10.0, 300.0
"""How long a connection may be silent, before and after its first admitted request."""
_ROOM_WAIT_S, _LINGER_S = 30.0, 2.0
_JSON_GROWTH = 8
"""Numbers take about this many times their text's size once they are read."""
_SENT_AS_ONE = 64 * 1024


@dataclass
class Room:
    """Keeps the requests in hand within a number of bytes. One alone is always let in."""

    size: int
    _used: int = 0
    _changed: threading.Condition = field(default_factory=threading.Condition)

    @contextmanager
    def taken(self, size: int) -> Iterator[None]:
        with self._changed:
            if not self._changed.wait_for(
                lambda: not (size and self._used) or self._used + size <= self.size, _ROOM_WAIT_S
            ):
                raise Unreachable("the device is busy with other large requests: try again")
            self._used += size
        try:
            yield
        finally:
            with self._changed:
                self._used -= size
                self._changed.notify_all()


class Connection(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = STRANGER_S

    def __init__(self, client: socket.socket, models: Models, token: bytes | None, room: Room, blocks: Blocks) -> None:
        self._models, self._token, self._room = models, token, room
        self._blocks = blocks
        self._is_body_unread = True
        super().__init__(client, ("", 0), None)  # type: ignore[arg-type]

    def do_GET(self) -> None:
        try:
            with ExitStack() as until_sent:
                self._send(self._respond(until_sent))
        except EdgewardError as error:
            self.send_error(error.http_status, str(error))
        except UnicodeError:
            self.send_error(400, "the request holds text that is not valid Unicode")
        self._is_body_unread = True

    do_POST = do_GET

    def handle_expect_100(self) -> bool:
        """`_respond` asks for the body once it wants it."""
        return True

    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        self.close_connection = self.close_connection or self._is_body_unread
        self._send(Response({"error": message or self.responses[code][0]}, status=code))
        if self.close_connection:
            self._linger()

    def log_message(self, format: str, *args: Any) -> None:
        log.debug(format, *args)

    def _respond(self, until_sent: ExitStack) -> Response:
        steps = steps_of(self.path)
        if steps not in HEALTH:
            self._admit()
        if "Transfer-Encoding" in self.headers:
            raise BadInput("the request needs a Content-Length, and cannot come in chunks")
        size, text_size = self._number("Content-Length") or 0, self._number(HEADER_LENGTH) or None
        if size > (limit := 0 if steps in HEALTH else MAX_BODY_BYTES):
            raise TooLarge(f"the request is {format_bytes(size)}: the limit is {format_bytes(limit)}")
        is_packed = self.headers.get("Content-Encoding", "identity").lower() != "identity"
        if not is_packed:
            check_json_size(text_size or size)
        with self._room.taken(size + _JSON_GROWTH * (MAX_JSON_BYTES if is_packed and size else text_size or size)):
            if self.headers.get("Expect", "").lower() == "100-continue":
                super().handle_expect_100()
            stream = self.rfile
            if is_packed:
                unpacked = _unpacked(self.rfile.read(size))
                stream, size = io.BytesIO(unpacked), len(unpacked)
            if (text_size := text_size or size) > size:
                raise BadInput(f"{HEADER_LENGTH} is {text_size}, but the whole body has {size} bytes")
            text, block = stream.read(text_size), until_sent.enter_context(self._blocks.lend(size - text_size))
            binary: bytes | memoryview = (
                block.memory[: stream.readinto(block.memory[: size - text_size])]
                if block
                else stream.read(size - text_size)
            )
            if len(text) + len(binary) < size:
                raise BadInput(f"the body ends after {len(text) + len(binary)} of its {size} bytes")
            self._is_body_unread = False
            return route(self._models, self.command, steps, Body(text, binary, block))

    def _admit(self) -> None:
        if self._token is not None:
            scheme, _, token = self.headers.get("Authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(token.strip().encode(), self._token):
                raise Unauthenticated('the token is missing or wrong: send the header "Authorization: Bearer TOKEN"')
        elif "Origin" in self.headers:
            # Any page that is open in a browser on this machine can reach loopback.
            raise Forbidden("a web page may use this port only with a token: see --inference-token-file")
        self.connection.settimeout(IDLE_S)

    def _number(self, header: str) -> int | None:
        if not (values := {each.strip() for each in self.headers.get_all(header, ())}):
            return None
        text = ", ".join(sorted(values))
        if not (text.isascii() and text.isdigit() and len(text) < 19):
            raise BadInput(f'{header} is "{text[:40]}": it must be one number of bytes')
        return int(text)

    def _send(self, response: Response) -> None:
        text, binary_size = response.text(), sum(map(len, response.binary))
        lines = [
            f"HTTP/1.1 {response.status} {self.responses[response.status][0]}",
            f"Content-Type: application/{'octet-stream' if response.binary else 'json'}",
            f"Content-Length: {len(text) + binary_size}",
            *([f"{HEADER_LENGTH}: {len(text)}"] if response.binary else []),
            *(["WWW-Authenticate: Bearer"] if response.status == Unauthenticated.http_status else []),
            f"Connection: {'close' if self.close_connection else 'keep-alive'}",
        ]
        parts = ["\r\n".join([*lines, "", ""]).encode() + text, *response.binary]
        for part in [b"".join(parts)] if binary_size < _SENT_AS_ONE else parts:
            self.connection.sendall(part)

    def _linger(self) -> None:
        """Closing on a client that is still sending resets the connection, and it would never read the refusal."""
        end = time.monotonic() + _LINGER_S
        with suppress(OSError):
            self.connection.settimeout(_LINGER_S)
            while time.monotonic() < end and self.connection.recv(_SENT_AS_ONE):
                pass


def _unpacked(data: bytes) -> bytes:
    unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32)  # 32: after either a gzip or a zlib header
    try:
        body = unpacker.decompress(data, MAX_BODY_BYTES + 1)
    except zlib.error:
        raise BadInput("the body is neither gzip nor deflate, which are all that Content-Encoding may name") from None
    if len(body) > MAX_BODY_BYTES:
        raise TooLarge(f"the request unpacks to over {format_bytes(MAX_BODY_BYTES)}, which is the limit")
    return body
