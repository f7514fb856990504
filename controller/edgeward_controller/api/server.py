"""Serves the API over TLS, and tells routes whose certificate the client showed."""

import asyncio
import logging
import socket
import ssl
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import ClassVar

import uvicorn
from litestar.types import ASGIApp

from edgeward_controller.api.callers import PEER
from edgeward_controller.api.limits.heads import LimitedProtocol
from edgeward_controller.door.accepting import keep_door
from edgeward_controller.door.lobby import Lobby
from edgeward_protocol.mqtt.topics import is_device_id
from edgeward_system.tls import peer_name

log = logging.getLogger(__name__)

MAX_IDLE_DEVICES = 256
MAX_CONNECTIONS = 12_288
"""The 10,000 that the class `join` lets wait, and room for all others."""
WARN_EVERY_S = 60.0


class _NamingProtocol(LimitedProtocol):
    """uvicorn copies `app_state` into each request of the connection."""

    _idle: ClassVar[dict["_NamingProtocol", None]] = {}
    """Those of devices, the longest idle first."""
    lobby: Lobby

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.app_state = {PEER: peer_name(transport.get_extra_info("ssl_object"))}
        self._line = transport.get_extra_info("socket")
        self.lobby.enter(self._line)
        super().connection_made(transport)

    def data_received(self, data: bytes) -> None:
        self._idle.pop(self, None)
        super().data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle.pop(self, None)
        self.lobby.leave(self._line)
        super().connection_lost(exc)

    def on_headers_complete(self) -> None:
        self.lobby.leave(self._line)
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        """An agent leaves its connection open after an update, and each holds 300 kB."""
        if not self.pipeline:
            self.lobby.enter(self._line)
        if is_device_id(self.app_state[PEER] or "") and not (self.pipeline or self.transport.is_closing()):
            self._idle[self] = None
            if len(self._idle) > MAX_IDLE_DEVICES:
                next(iter(self._idle))._end_when_sent()
        super().on_response_complete()

    def _end_when_sent(self) -> None:
        """`close` would wait for the device's own end of TLS, and an idle device does not read."""
        del self._idle[self]
        with suppress(OSError):
            self._line.shutdown(socket.SHUT_RD)


class Server(uvicorn.Server):
    """uvicorn listens nowhere itself, and takes the connections that the door passes on."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self._lobby, self._warn_at = Lobby(), 0.0

    def run_behind_door(self, listener: socket.socket, brokers: Sequence[str]) -> None:
        async def serve() -> None:
            async with asyncio.TaskGroup() as tasks:
                door = tasks.create_task(keep_door(listener, brokers, self._take, self._lobby))
                await self.serve(sockets=[])
                door.cancel()

        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            runner.run(serve())

    async def _take(self, line: socket.socket) -> None:
        if len(self.server_state.connections) >= MAX_CONNECTIONS:
            line.close()
            if time.monotonic() >= self._warn_at:
                self._warn_at = time.monotonic() + WARN_EVERY_S
                log.warning("%d HTTPS connections are open, so new ones are closed: add a replica", MAX_CONNECTIONS)
            return
        protocol = _NamingProtocol(self.config, self.server_state, {})
        protocol.lobby = self._lobby
        await asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, line, ssl=self.config.ssl)


def create_server(app: ASGIApp, context: ssl.SSLContext) -> Server:
    config = uvicorn.Config(
        app,
        http=_NamingProtocol,
        ws="none",
        interface="asgi3",
        loop="asyncio",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,
    )
    config.load()
    config.ssl = context
    return Server(config)
