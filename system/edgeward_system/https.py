"""HTTPS to the controller, for the agent and the SDK. Its errors arrive as the families that it raised."""

import ssl
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, TypeVar

import urllib3
from urllib3.exceptions import ConnectTimeoutError, HTTPError, SSLError

from edgeward_protocol.addresses import split_address
from edgeward_protocol.errors import BadInput, EdgewardError, Failure, Unreachable
from edgeward_protocol.wire import decode, encode
from edgeward_system.digests import CHUNK_BYTES

T = TypeVar("T")

CONNECT_TIMEOUT_S = 5.0
READ_TIMEOUT_S = 60.0
MAX_ANSWER_BYTES = 256 * 1024 * 1024


class Connection:
    """Safe to share between threads. It tries the addresses in order, starting with the last that answered."""

    def __init__(self, addresses: Sequence[str], context: ssl.SSLContext, *, token: str | None = None) -> None:
        self.address = addresses[0]
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._pools = {
            address: urllib3.HTTPSConnectionPool(
                *split_address(address),
                ssl_context=context,
                cert_reqs=context.verify_mode,
                retries=False,
                maxsize=4,
                blocksize=CHUNK_BYTES,
            )
            for address in addresses
        }

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()

    def call(self, method: str, path: str, body: object, kind: type[T], *, limit: int = MAX_ANSWER_BYTES) -> T:
        sent = None if body is None else encode(body)
        answer = self.send(method, path, sent, {"Content-Type": "application/json"}, limit=limit)
        return decode(answer, kind, f"the controller's answer to {path}")

    def send(
        self,
        method: str,
        path: str,
        body: bytes | IO[bytes] | None = None,
        headers: Mapping[str, str] | None = None,
        *,
        limit: int = MAX_ANSWER_BYTES,
        timeout_s: float = READ_TIMEOUT_S,
    ) -> bytes:
        with self.stream(method, path, body, headers, timeout_s=timeout_s) as response:
            answer = bytearray()
            for chunk in response.stream(CHUNK_BYTES):
                answer += chunk
                if len(answer) > limit:
                    raise EdgewardError(f"the answer to {path} is longer than the limit of {limit} bytes")
            return bytes(answer)

    @contextmanager
    def stream(
        self,
        method: str,
        path: str,
        body: bytes | IO[bytes] | None = None,
        headers: Mapping[str, str] | None = None,
        *,
        timeout_s: float = READ_TIMEOUT_S,
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        try:
            response = self._open(method, path, body, {**self._headers, **(headers or {})}, timeout_s)
            try:
                if response.status >= 300:
                    raise self._error(response.status, response.read(64 * 1024))
                yield response
            finally:
                # A response that was read to its end has given its connection back already.
                if response.connection:
                    response.close()
                    response.release_conn()
        except HTTPError as error:
            raise self._unreachable(error) from None

    def _open(
        self, method: str, path: str, body: bytes | IO[bytes] | None, headers: Mapping[str, str], timeout_s: float
    ) -> urllib3.BaseHTTPResponse:
        timeout = urllib3.Timeout(connect=CONNECT_TIMEOUT_S, read=timeout_s)
        addresses = sorted(self._pools, key=lambda address: address != self.address)
        while True:
            address = addresses.pop(0)
            try:
                response = self._pools[address].urlopen(
                    method, path, body, headers, timeout=timeout, preload_content=False, decode_content=False
                )
            except (ConnectTimeoutError, SSLError) as error:
                # Only when nothing was sent may another address get the request.
                if not addresses or not (isinstance(error, ConnectTimeoutError) or _is_stranger(error)):
                    raise
            else:
                self.address = address
                return response

    def _error(self, status: int, body: bytes) -> EdgewardError:
        try:
            return decode(body, Failure, "the error").error()
        except BadInput:
            return Unreachable(f"https://{self.address} answered with HTTP status {status}, and not as a controller")

    def _unreachable(self, error: HTTPError) -> Unreachable:
        where = " or ".join(f"https://{address}" for address in self._pools)
        if _is_stranger(error):
            return Unreachable(
                f"{where} is not this fleet's controller ({error.args[0].verify_message}): check the address and token"
            )
        cause = error.__cause__ or error.args[-1]
        return Unreachable(
            f"cannot reach the controller at {where} ({getattr(cause, 'strerror', None) or cause}): "
            "start it with `edgeward serve`, or check the address and the network"
        )


def _is_stranger(error: HTTPError) -> bool:
    return bool(error.args) and isinstance(error.args[0], ssl.SSLCertVerificationError)
