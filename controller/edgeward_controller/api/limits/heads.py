"""Limits on what no route sees: a request's line and headers, and the rest of a body that was refused.

uvicorn's httptools protocol takes all three at any length and pace.
"""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from edgeward_protocol.errors import Failure, TooLarge
from edgeward_protocol.wire import encode

MAX_HEAD_BYTES = 64 * 1024
MAX_DISCARDED_BYTES = 256 * 1024 * 1024
"""Many clients read no answer before they have sent all, so hanging up at once would hide the refusal."""
HEAD_S = 75.0
"""From connecting, or from the last answer, to the end of the next request's headers."""


class LimitedProtocol(HttpToolsProtocol):
    _room = MAX_HEAD_BYTES
    _discarded = 0
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_head(True)

    def connection_lost(self, exc: Exception | None) -> None:
        self._expect_head(False)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """The parser gathers a header out of sight, so it is fed no more than may come between two of its calls."""
        start = 0
        while start < len(data) and not self.transport.is_closing():
            piece = data[start : start + self._room]
            start, self._room = start + len(piece), self._room - len(piece)
            super().data_received(piece)
            if not self._room:
                self._refuse_head()

    def on_headers_complete(self) -> None:
        self._room, self._discarded = MAX_HEAD_BYTES, 0
        self._expect_head(False)
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._room = MAX_HEAD_BYTES
        if self.cycle.response_complete:
            self._discarded += len(body)
            if self._discarded > MAX_DISCARDED_BYTES:
                self.transport.close()
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._expect_head(not (self.pipeline or self.transport.is_closing()))
        super().on_response_complete()

    def _expect_head(self, expected: bool) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_later(HEAD_S, self.transport.close) if expected else None

    def _refuse_head(self) -> None:
        if self._timer:
            body = encode(Failure(TooLarge.code, f"a request's line and headers take up to {MAX_HEAD_BYTES:,} bytes"))
            self.transport.write(
                b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: application/json\r\n"
                b"content-length: %d\r\nconnection: close\r\n\r\n%b" % (len(body), body)
            )
        self.transport.close()
