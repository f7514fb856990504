"""Accepts connections, and looks at each one's first bytes without taking them."""

import asyncio
import logging
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing

from edgeward_controller.door.hello import MAX_RECORD_BYTES, asks_for_mqtt
from edgeward_controller.door.relay import Relays

log = logging.getLogger(__name__)

HELLO_TIMEOUT_S = 30.0
BACKLOG = 2048
ACCEPTS_AT_ONCE = 64
OUT_OF_FILES_PAUSE_S = 1.0

Serve = Callable[[socket.socket], Awaitable[object]]


async def keep_door(listener: socket.socket, brokers: Sequence[str], serve_https: Serve) -> None:
    """Until it is cancelled. It needs a loop that watches sockets, which the default one on Windows does not."""
    listener.setblocking(False)
    listener.listen(BACKLOG)
    with closing(Relays(brokers)) as relays:
        async with asyncio.TaskGroup() as arrivals:
            while True:
                await _readable(listener)
                try:
                    for _ in range(ACCEPTS_AT_ONCE):
                        arrivals.create_task(_show_in(listener.accept()[0], relays.join, serve_https))
                except (BlockingIOError, ConnectionError):
                    pass
                except OSError as error:
                    log.warning("cannot accept a connection (%s): see `ulimit -Hn`", error.strerror)
                    await asyncio.sleep(OUT_OF_FILES_PAUSE_S)


async def _show_in(line: socket.socket, serve_mqtt: Serve, serve_https: Serve) -> None:
    try:
        line.setblocking(False)
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        async with asyncio.timeout(HELLO_TIMEOUT_S):
            is_mqtt = await _peek(line)
        await (serve_mqtt if is_mqtt else serve_https)(line)
    except asyncio.CancelledError:
        line.close()
        raise
    except Exception as error:
        line.close()
        if not isinstance(error, OSError):
            log.exception("dropped a connection that could not be handled")


async def _peek(line: socket.socket) -> bool:
    started = time.monotonic()
    while True:
        try:
            seen = line.recv(MAX_RECORD_BYTES, socket.MSG_PEEK)
        except BlockingIOError:
            await _readable(line)
            started = time.monotonic()
            continue
        if not seen:
            raise ConnectionResetError
        if (is_mqtt := asks_for_mqtt(seen)) is not None:
            return is_mqtt
        # With part of a hello unread the socket stays readable, so only time can be waited for.
        await asyncio.sleep(0.001 + (time.monotonic() - started) / 4)


async def _readable(line: socket.socket) -> None:
    loop, ready, number = asyncio.get_running_loop(), asyncio.Event(), line.fileno()
    loop.add_reader(number, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(number)
