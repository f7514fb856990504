"""A request's line and headers. `http.server` reads them as an e-mail, which takes longer than a small model does."""

import re
from typing import IO

from msgspec import Struct

from edgeward_protocol.errors import BadInput, TooLarge

MAX_HEAD_BYTES = 64 * 1024

_REQUEST_LINE = re.compile(r"([A-Z]+) (\S+) HTTP/1\.([01])\r?\n")
_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+):([^\r\n]*)\r?\n", re.A)
_EMPTY = (b"\r\n", b"\n")


class Head(Struct, frozen=True):
    method: str
    target: str
    headers: dict[str, str]
    """By lower-case name. One that came twice with different values has both, as a list with commas."""
    keeps_alive: bool

    def number(self, header: str) -> int:
        text = self.headers.get(header.lower(), "0")
        if not (text.isascii() and text.isdigit() and len(text) < 19):
            raise BadInput(f'{header} is "{text[:40]}": it must be one number of bytes')
        return int(text)


def read_head(stream: IO[bytes]) -> Head:
    """Raises EOFError if the client has gone."""
    room, request, headers = MAX_HEAD_BYTES, None, dict[str, str]()
    while (line := stream.readline(room)) not in _EMPTY or request is None:
        if not (room := room - len(line)):
            raise TooLarge(f"the request's headers are over {MAX_HEAD_BYTES // 1024} KiB, which is the limit")
        if not line:
            raise EOFError
        if request is None:
            # Some clients send an empty line after a body.
            if line not in _EMPTY and not (request := _REQUEST_LINE.fullmatch(line.decode("latin-1"))):
                raise BadInput("the request is not HTTP/1.1: this port has no gRPC, and TLS only with --inference-cert")
        elif header := _HEADER.fullmatch(line.decode("latin-1")):
            name, value = header[1].lower(), header[2].strip(" \t")
            if headers.setdefault(name, value) != value:
                headers[name] += f", {value}"
        else:
            raise BadInput("a header is not valid: each is one line of NAME: VALUE")
    connection = headers.get("connection", "").lower()
    keeps_alive = "close" not in connection if request[3] == "1" else "keep-alive" in connection
    return Head(request[1], request[2], headers, keeps_alive)
