"""HTTPS to the controller, for the agent and the SDK. Its errors arrive as the families that it raised.

It stands on `http.client`, since urllib3 would be a tenth of the supervisor's memory.
"""

import selectors
import ssl
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse, HTTPSConnection, IncompleteRead
from typing import IO, TypeVar

from edgeward_protocol.addresses import join_address, split_address
from edgeward_protocol.errors import BadInput, EdgewardError, Failure, TooFast, Unreachable
from edgeward_protocol.wire import decode, encode
from edgeward_system.backoff import patiently, too_fast
from edgeward_system.channel import Channel
from edgeward_system.digests import CHUNK_BYTES
from edgeward_system.network.dialling import ProxyFailure, most_telling, open_tls
from edgeward_system.network.proxies import Proxies

T = TypeVar("T")

READ_TIMEOUT_S = 60.0
MAX_ANSWER_BYTES = 256 * 1024 * 1024
KEEP_IDLE_S = 20.0
"""Routers forget idle connections without a word."""

Body = bytes | IO[bytes] | None


@dataclass(frozen=True)
class Answer:
    header: Callable[[str], str | None]
    chunks: Iterator[bytes]
    """As they come, so that a link which breaks every few kilobytes still gets somewhere."""


class Connection:
    """Safe to share between threads. It tries the addresses in order, starting with the last that answered."""

    def __init__(
        self,
        addresses: Sequence[str],
        context: ssl.SSLContext,
        *,
        token: str | None = None,
        new_context: Callable[[], ssl.SSLContext] | None = None,
        proxies: Proxies | None = None,
    ) -> None:
        """`new_context` is asked when the controller's certificate does not hold, as after a change of CA."""
        self._new_context, self.proxies = new_context, proxies or Proxies()
        self.address = addresses[0]
        self._addresses, self._context = tuple(addresses), context
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._idle: deque[tuple[HTTPSConnection, float]] = deque()

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop()[0].close()

    def call(self, method: str, path: str, body: object, kind: type[T], *, limit: int = MAX_ANSWER_BYTES) -> T:
        sent = None if body is None else encode(body)
        answer = self.send(method, path, sent, {"Content-Type": "application/json"}, limit=limit)
        return decode(answer, kind, f"the controller's answer to {path}")

    def send(
        self,
        method: str,
        path: str,
        body: Body = None,
        headers: Mapping[str, str] | None = None,
        *,
        limit: int = MAX_ANSWER_BYTES,
        timeout_s: float = READ_TIMEOUT_S,
    ) -> bytes:
        with self.stream(method, path, body, headers, timeout_s=timeout_s) as answer:
            data = bytearray()
            for chunk in answer.chunks:
                data += chunk
                if len(data) > limit:
                    raise EdgewardError(f"the answer to {path} is longer than the limit of {limit} bytes")
            return bytes(data)

    @contextmanager
    def stream(
        self,
        method: str,
        path: str,
        body: Body = None,
        headers: Mapping[str, str] | None = None,
        *,
        timeout_s: float = READ_TIMEOUT_S,
    ) -> Iterator[Answer]:
        with ExitStack() as stack:
            yield patiently(lambda: stack.enter_context(self._once(method, path, body, headers, timeout_s)), body)

    @contextmanager
    def _once(
        self, method: str, path: str, body: Body, headers: Mapping[str, str] | None, timeout_s: float
    ) -> Iterator[Answer]:
        line, reusable = self._take_idle() or self._connect(), False
        try:
            with self._translating():
                line.sock.settimeout(timeout_s)
                # The controller may refuse a long body before its end, and has then said why.
                with suppress(BrokenPipeError, ConnectionResetError, ssl.SSLEOFError):
                    line.request(method, path, body, {**self.headers, **(headers or {})})
                response = line.getresponse()
                if response.status >= 300:
                    raise self._error(response)
            with response:
                yield Answer(response.getheader, self._chunks(response))
                reusable = response.length == 0 and not response.will_close
        finally:
            if reusable:
                self._idle.append((line, time.monotonic()))
            else:
                line.close()

    def channel(self, path: str) -> Channel:
        line = self._connect()
        try:
            with self._translating():
                line.sock.settimeout(READ_TIMEOUT_S)
                line.request("POST", path, None, {**self.headers, "Transfer-Encoding": "chunked"})
                response = line.getresponse()
                if response.status >= 300:
                    raise self._error(response)
        except EdgewardError:
            line.close()
            raise
        return Channel(line, response)

    def _chunks(self, response: HTTPResponse) -> Iterator[bytes]:
        with self._translating():
            while chunk := response.read1(CHUNK_BYTES):
                yield chunk
            if response.length:
                raise IncompleteRead(b"", response.length)

    def _take_idle(self) -> HTTPSConnection | None:
        with suppress(IndexError):
            while True:
                line, since = self._idle.pop()
                with selectors.DefaultSelector() as selector:
                    selector.register(line.sock, selectors.EVENT_READ)
                    # All that an idle connection can have to say is that it was closed.
                    if time.monotonic() - since < KEEP_IDLE_S and not selector.select(0):
                        return line
                line.close()
        return None

    def _connect(self, *, again: bool = False) -> HTTPSConnection:
        errors = []
        for address in sorted(self._addresses, key=lambda address: address != self.address):
            host, port = split_address(address)
            line = HTTPSConnection(host, port, context=self._context, blocksize=CHUNK_BYTES)
            try:
                line.sock = open_tls(address, self._context, self.proxies)
            except OSError as error:
                errors.append(error)
            else:
                self.address = join_address(host, port)
                return line
        if self._new_context and not again and any(isinstance(one, ssl.SSLCertVerificationError) for one in errors):
            with suppress(EdgewardError):
                self._context = self._new_context()
            return self._connect(again=True)
        raise self._unreachable(most_telling(errors))

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except (OSError, HTTPException) as error:
            raise self._unreachable(error) from None

    def _error(self, response: HTTPResponse) -> EdgewardError:
        status = response.status
        try:
            failure = decode(response.read(64 * 1024), Failure, "the error")
        except BadInput:
            proxy = self.proxies.ways_to(self.address)[0]
            return Unreachable(
                f"https://{self.address} answered with HTTP status {status}, and not as a controller"
                + (f": if the proxy {proxy} intercepts TLS, have that address exempted" if proxy else "")
            )
        if status == TooFast.http_status:
            return too_fast(failure.message, response.getheader("Retry-After", ""))
        return failure.error()

    def _unreachable(self, error: Exception) -> Unreachable:
        where = " or ".join(f"https://{address}" for address in self._addresses)
        if isinstance(error, ProxyFailure):
            return Unreachable(f"cannot reach the controller: {error}")
        if isinstance(error, ssl.SSLCertVerificationError):
            return Unreachable(
                f"{where} is not this fleet's controller ({error.verify_message}): check the address and token"
            )
        cause = "the answer broke off" if isinstance(error, HTTPException) else getattr(error, "strerror", "") or error
        return Unreachable(
            f"cannot reach the controller at {where} ({cause}): "
            "start it with `edgeward serve`, or check the address and the network"
        )
