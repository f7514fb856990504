"""The frame link: a local socket that carries camera frames from the pipeline to a worker, and their results back.

The agent is not on that path, and so sees no failure on it. A frame that fails is sent again through the agent.
"""

import os
import secrets
import sys
import threading
from collections import Counter, deque
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Listener, answer_challenge, deliver_challenge
from typing import Any, Protocol

from msgspec import Struct

from edgeward_bundles.task import Task
from edgeward_protocol.errors import EdgewardError
from edgeward_protocol.histogram import Histogram, bucket_of
from edgeward_protocol.serving.calls import Inferred
from edgeward_protocol.serving.frames import pack_frame, unpack_frame
from edgeward_protocol.serving.worker import LinkAddress, Look
from edgeward_protocol.wire import decode, encode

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
    inferred: Inferred
    concurrency: int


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

    def take_latencies(self) -> Histogram:
        with self._lock:
            latencies, self._latencies = self._latencies, Counter()
        return Histogram.of(latencies)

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
            try:
                answer = self._variant.infer_frame(decode(header, Look, "the frame"), payload)
            except Exception:  # it is reported when it happens again, with the agent watching
                return False
            with self._lock:
                self._latencies[bucket_of(answer.latency_ms)] += 1
            connection.send_bytes(encode(_LinkAnswer(answer, self._variant.concurrency)))
        return True


class LinkBroken(EdgewardError):
    """The worker closed its frame link, failed on a frame, took too long or ended."""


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
        """Run a frame. Raises LinkBroken if that fails in any way, which also closes the link."""
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._connect()[0]
        try:
            connection.send_bytes(pack_frame(look, payload))
            answer = decode(self._receive(connection), _LinkAnswer, "the worker's answer")
            self.concurrency = answer.concurrency
            return answer.inferred
        except (OSError, EOFError, EdgewardError) as error:
            self._is_closed = True
            raise LinkBroken(str(error)) from None
        finally:
            self._put_back(connection)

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
            connection = Client(self._link.address, authkey=self._link.key)
            return connection, decode(self._receive(connection), ServedModel, "the worker's greeting")
        except (OSError, EOFError, AuthenticationError, EdgewardError) as error:
            self._is_closed = True
            raise LinkBroken(f"cannot connect to the worker: {error}") from None

    def _receive(self, connection: _Connection) -> bytes:
        if not connection.poll(self._timeout_s):
            raise TimeoutError(f"no answer in {self._timeout_s:g} s")
        message: bytes = connection.recv_bytes()
        if message == _REFUSAL:
            raise EOFError("the worker has closed the link")
        return message
