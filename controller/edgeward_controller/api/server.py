"""Serves the API over TLS, and tells routes whose certificate the client showed."""

import asyncio
import ssl

import uvicorn
from litestar.types import ASGIApp

from edgeward_controller.api.callers import PEER
from edgeward_controller.api.limits.heads import LimitedProtocol
from edgeward_system.tls import peer_name


class _NamingProtocol(LimitedProtocol):
    """uvicorn copies `app_state` into each request of the connection."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.app_state = {PEER: peer_name(transport.get_extra_info("ssl_object"))}
        super().connection_made(transport)


def create_server(app: ASGIApp, context: ssl.SSLContext) -> uvicorn.Server:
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
    return uvicorn.Server(config)
