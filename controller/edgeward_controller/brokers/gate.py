"""Stands between TLS and aMQTT, for the checks that aMQTT makes too late or not at all.

aMQTT 0.12 drops a client's session before it authenticates the newcomer with that id, exempts wills from topic rules,
reads packets of any size, keeps retained messages without bound, and never enforces the keep-alive.
"""

import asyncio
import io
import time
from contextlib import suppress

from amqtt.adapters import BufferReader, StreamWriterAdapter
from amqtt.broker import Broker
from amqtt.errors import AMQTTError, MQTTError, NoDataError
from amqtt.mqtt.connect import ConnectPacket

from edgeward_controller.brokers.rules import may_publish
from edgeward_protocol.mqtt.topics import CONTROLLER, MAX_MESSAGE_BYTES
from edgeward_system.tls import peer_name

CONNECT_TIMEOUT_S = 10.0
MAX_PACKET_BYTES = MAX_MESSAGE_BYTES + 1024
PACKETS_PER_S = 100
"""For one device. Beyond a burst of as many, it is read more slowly."""

# MQTT 3.1.1, 2.2 and 3.3.1.
_PUBLISH, _RETAIN = 0x30, 0x01


class PacketReader:
    """An aMQTT reader adapter that hands over whole packets only."""

    def __init__(self, stream: asyncio.StreamReader, *, paced: bool) -> None:
        self._stream = stream
        self._paced = paced
        self._due = 0.0
        self._pending = io.BytesIO()
        self.silence_s: float | None = CONNECT_TIMEOUT_S

    async def fill(self) -> bytes:
        """Reads the next packet; empty when the connection is to end."""
        if self._paced:
            self._due = max(self._due, time.monotonic() - 1) + 1 / PACKETS_PER_S
            await asyncio.sleep(self._due - time.monotonic())
        try:
            async with asyncio.timeout(self.silence_s):
                packet = await self._packet()
        except (OSError, EOFError):
            packet = b""
        self._pending = io.BytesIO(packet)
        return packet

    async def read(self, n: int = -1) -> bytes:
        data = self._pending.read(n)
        if not data and n != 0 and await self.fill():
            data = self._pending.read(n)
        return data

    def feed_eof(self) -> None:
        self._stream.feed_eof()

    async def _packet(self) -> bytes:
        header = bytearray(await self._stream.readexactly(2))
        while header[-1] & 0x80 and len(header) < 5:
            header += await self._stream.readexactly(1)
        size = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(header[1:]))
        if header[-1] & 0x80 or size > MAX_PACKET_BYTES:
            return b""
        if header[0] & 0xF0 == _PUBLISH:
            header[0] &= ~_RETAIN
        return bytes(header) + await self._stream.readexactly(size)


class Gate:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._open: dict[str, tuple[asyncio.StreamWriter, asyncio.Event]] = {}

    async def admit(self, stream: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        client = peer_name(writer.get_extra_info("ssl_object")) or ""
        reader = PacketReader(stream, paced=client != CONTROLLER)
        try:
            with suppress(AMQTTError, MQTTError, NoDataError, OSError, ValueError):
                connect = await ConnectPacket.from_stream(BufferReader(await reader.fill()))
                if _is_acceptable(client, connect):
                    reader.silence_s = 1.5 * connect.keep_alive or None
                    await self._serve(client, reader, writer)
        finally:
            writer.transport.abort()

    async def _serve(self, client: str, reader: PacketReader, writer: asyncio.StreamWriter) -> None:
        while earlier := self._open.get(client):
            earlier[0].transport.abort()
            await earlier[1].wait()
        ended = asyncio.Event()
        self._open[client] = writer, ended
        try:
            await self._broker.external_connected(reader, StreamWriterAdapter(writer), "default")
        finally:
            del self._open[client]
            ended.set()


def _is_acceptable(client: str, connect: ConnectPacket) -> bool:
    will_is_own = not connect.will_flag or (
        may_publish(client, connect.will_topic or "") and not connect.will_retain_flag
    )
    return bool(client and connect.client_id == client and connect.clean_session_flag and will_is_own)
