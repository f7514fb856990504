"""The frame link: a local socket that carries camera frames from the pipeline to a worker, and their results back.

The agent is not on that path, so the worker tells it of the latencies, errors and hangs there when it is measured.
"""

import logging
import os
import secrets
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Listener, answer_challenge, deliver_challenge
from typing import Any, NamedTuple, Protocol

from msgspec import Struct

from edgeward_bundles.task import Task
from edgeward_protocol.errors import BadInput, EdgewardError, Failure
from edgeward_protocol.histogram import Histogram, bucket_of
from edgeward_protocol.serving.calls import Inferred
from edgeward_protocol.serving.frames import pack_frame, unpack_frame
from edgeward_protocol.serving.worker import LinkAddress, Look
from edgeward_protocol.wire import decode, encode

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 256
_REFUSAL = b""

# The class differs between Windows and the rest.
_Connection = Any


class ServedModel(Struct, frozen=True, kw_only=True):
    """What a worker tells the pipeline of its model, as the first message on each connection."""

    concurrency: int
    """How many frames keep it busy. It may change, so each answer repeats it."""
    scaling: Task | None = None
    """The task by which the pipeline may scale video frames itself. Without one, the worker needs them whole."""
    is_repeatable: bool = False
    """The same picture always gives the same results, since the model has neither state nor code of its own."""


class Servable(Protocol):
    """What a link needs of a loaded variant."""

    @property
    def concurrency(self) -> int: ...

    def describe(self) -> ServedModel: ...

    def infer_frame(self, look: Look, picture: bytes) -> Inferred: ...


class _LinkAnswer(Struct, frozen=True):
    concurrency: int
    inferred: Inferred | None = None
    failure: Failure | None = None


class LinkStatistics(NamedTuple):
    """What happened on a link since it was last asked."""

    latency: Histogram
    errors: int
    busy_s: float
    """How long the oldest frame that is still in hand has taken."""


class LinkServer:
    """The worker's end. Each connection has a thread, and carries one frame at a time."""

    def __init__(self, variant: Servable) -> None:
        self._variant = variant
        # An abstract socket leaves no file behind after a kill. Windows gets a named pipe.
        self._listener = Listener(
            f"\0edgeward-{secrets.token_hex(16)}" if sys.platform == "linux" else None, backlog=64
        )
        self._lock = threading.Lock()
        self._key: bytes | None = None
        self._connections: dict[_Connection, threading.Lock] = {}
        """Those of the present key, each with the lock that is held while it has a frame in hand."""
        self._latencies: Counter[int] = Counter()
        self._errors = 0
        self._began_s: dict[_Connection, float] = {}
        """Of the frames in hand."""
        self._room = threading.Semaphore(MAX_CONNECTIONS)
        threading.Thread(target=self._accept, name="frame link", daemon=True).start()

    def open(self) -> LinkAddress:
        with self._lock:
            self._key = self._key or secrets.token_bytes(32)
            return LinkAddress(address=os.fsdecode(self._listener.address), key=self._key)

    def close(self) -> None:
        """Wait for the frames in hand, and refuse all that follow."""
        with self._lock:
            connections, self._connections, self._key = self._connections, {}, None
        for connection, in_hand in connections.items():
            with in_hand, suppress(OSError):
                connection.send_bytes(_REFUSAL)

    def take_statistics(self) -> LinkStatistics:
        with self._lock:
            latencies, errors, self._latencies, self._errors = self._latencies, self._errors, Counter(), 0
            now_s = time.monotonic()
            return LinkStatistics(Histogram.of(latencies), errors, now_s - min(self._began_s.values(), default=now_s))

    @contextmanager
    def excusing_frames(self) -> Iterator[None]:
        """Leave the block's time out of `busy_s`, since frames may wait for the model while it runs a long call."""
        started_s = time.monotonic()
        yield
        with self._lock:
            now_s = time.monotonic()
            self._began_s = {one: min(now_s, began + now_s - started_s) for one, began in self._began_s.items()}

    def _accept(self) -> None:
        while self._room.acquire():
            threading.Thread(target=self._serve, args=(self._listener.accept(),), name="inference", daemon=True).start()

    def _serve(self, connection: _Connection) -> None:
        in_hand = threading.Lock()
        try:
            if self._greet(connection, in_hand):
                while self._answer(connection, in_hand):
                    pass
        except (OSError, EOFError, AuthenticationError):
            pass
        finally:
            with self._lock:
                self._connections.pop(connection, None)
            with in_hand:
                connection.close()
            self._room.release()

    def _greet(self, connection: _Connection, in_hand: threading.Lock) -> bool:
        if (key := self._key) is None:
            return False
        deliver_challenge(connection, key)
        answer_challenge(connection, key)
        connection.send_bytes(encode(self._variant.describe()))
        with self._lock:
            if key == self._key:
                self._connections[connection] = in_hand
            return key == self._key

    def _answer(self, connection: _Connection, in_hand: threading.Lock) -> bool:
        """Run the next frame, and return whether the connection goes on."""
        header, payload = unpack_frame(connection.recv_bytes())
        with in_hand:
            if connection not in self._connections:
                return False
            with self._lock:
                self._began_s[connection] = time.monotonic()
            try:
                answer = self._infer(header, payload)
            except BadInput:  # the model has no fault, and may take the frame whole from the agent
                return False
            finally:
                with self._lock:
                    del self._began_s[connection]
            connection.send_bytes(encode(answer))
        return True

    def _infer(self, header: bytes, payload: bytes) -> _LinkAnswer:
        """Run a frame, and count its latency or its failure. Raises BadInput if it does not suit the model."""
        try:
            inferred = self._variant.infer_frame(decode(header, Look, "the frame"), payload)
        except BadInput:
            raise
        except Exception as error:  # a vendor's library may raise anything
            with self._lock:
                self._errors += 1
            return _LinkAnswer(self._variant.concurrency, failure=as_failure(error))
        with self._lock:
            self._latencies[bucket_of(inferred.latency_ms)] += 1
        return _LinkAnswer(self._variant.concurrency, inferred)


def as_failure(error: Exception) -> Failure:
    """Return any error of a request as it is sent. One that is not Edgeward's own is logged with its traceback."""
    if isinstance(error, EdgewardError):
        return Failure.of(error)
    log.error("a request failed", exc_info=error)
    return Failure.of(EdgewardError(f"{type(error).__name__}: {str(error)[:600]}"))


class LinkBroken(EdgewardError):
    """The worker closed its frame link, refused a frame, took too long or ended."""


class LinkClient:
    """The pipeline's end, for any number of threads. It makes connections as they are needed."""

    def __init__(self, link: LinkAddress, timeout_s: float) -> None:
        """Raises LinkBroken if the worker cannot be reached."""
        self._link, self._timeout_s = link, timeout_s
        self._is_closed = False
        first, self.model = self._connect()
        self._idle, self.concurrency = deque([first]), self.model.concurrency

    @property
    def is_open(self) -> bool:
        """Whether the link still works, as far as can be told without a frame."""
        with suppress(IndexError):
            connection = self._idle.pop()
            try:
                self._is_closed = self._is_closed or connection.poll()
            except OSError:
                self._is_closed = True
            self._put_back(connection)
        return not self._is_closed

    def infer(self, look: Look, payload: bytes = b"") -> Inferred:
        """Run a frame. Any failure closes the link.

        Raises:
            LinkBroken: The frame got no answer, and may be sent again.
            EdgewardError: The model failed on it, and the worker has counted that.
        """
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._connect()[0]
        try:
            connection.send_bytes(pack_frame(look, payload))
            answer = decode(self._receive(connection), _LinkAnswer, "the worker's answer")
            self.concurrency, self._is_closed = answer.concurrency, self._is_closed or answer.inferred is None
        except (OSError, EOFError, EdgewardError) as error:
            self._is_closed = True
            raise LinkBroken(str(error)) from None
        finally:
            self._put_back(connection)
        if answer.failure:
            raise answer.failure.error()
        assert answer.inferred
        return answer.inferred

    def close(self) -> None:
        self._is_closed = True
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _put_back(self, connection: _Connection) -> None:
        self._idle.append(connection)
        if self._is_closed:
            self.close()

    def _connect(self) -> tuple[_Connection, ServedModel]:
        try:
            # With `authkey`, this would wait for ever on a worker that takes no more connections.
            self._wait_for(connection := Client(self._link.address))
            answer_challenge(connection, self._link.key)
            deliver_challenge(connection, self._link.key)
            return connection, decode(self._receive(connection), ServedModel, "the worker's greeting")
        except (OSError, EOFError, AuthenticationError, EdgewardError) as error:
            self._is_closed = True
            raise LinkBroken(f"cannot connect to the worker: {error}") from None

    def _wait_for(self, connection: _Connection) -> None:
        if not connection.poll(self._timeout_s):
            raise TimeoutError(f"no answer in {self._timeout_s:g} s")

    def _receive(self, connection: _Connection) -> bytes:
        self._wait_for(connection)
        message: bytes = connection.recv_bytes()
        if message == _REFUSAL:
            raise EOFError("the worker has closed the link")
        return message
