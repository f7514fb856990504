"""Stands between TLS and aMQTT, for the checks that aMQTT makes too late or not at all.

aMQTT 0.12 drops a client's session before it authenticates the newcomer with that id, exempts wills from topic rules,
reads packets of any size, keeps retained messages without bound, and never enforces the keep-alive.
"""

import asyncio
from contextlib import suppress

from amqtt.adapters import BufferReader, StreamWriterAdapter
from amqtt.broker import Broker
from amqtt.errors import AMQTTError, MQTTError, NoDataError
from amqtt.mqtt.connect import ConnectPacket

from edgeward_controller.brokers.consumers import is_consumer_id
from edgeward_controller.brokers.embedded.admission_file import AdmissionFile
from edgeward_controller.brokers.embedded.consumer_gate import ConsumerGate
from edgeward_controller.brokers.embedded.packets import PacketReader
from edgeward_controller.brokers.embedded.rules import may_publish
from edgeward_protocol.mqtt.topics import CONTROLLER
from edgeward_system.tls import peer_name

CHECK_EVERY_S = 0.25


class Gate:
    def __init__(self, broker: Broker, admission: AdmissionFile) -> None:
        self._broker, self._consumers, self._admission = broker, ConsumerGate(broker), admission
        self._open: dict[str, tuple[asyncio.StreamWriter, asyncio.Event]] = {}

    async def admit(self, stream: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        client = peer_name(writer.get_extra_info("ssl_object")) or ""
        reader = PacketReader(stream, paced=client != CONTROLLER)
        try:
            with suppress(AMQTTError, MQTTError, NoDataError, OSError, ValueError):
                connect = await ConnectPacket.from_stream(BufferReader(await reader.fill()))
                reader.silence_s = 1.5 * connect.keep_alive or None
                admission = self._admission.read()
                if is_consumer_id(client):
                    await self._consumers.serve(client, admission.grants.get(client), connect, reader, writer)
                elif client not in admission.revoked and _is_acceptable(client, connect):
                    await self._serve(client, reader, writer)
        finally:
            writer.transport.abort()

    async def keep_cutting_off(self) -> None:
        while True:
            await asyncio.sleep(CHECK_EVERY_S)
            admission = self._admission.read()
            self._consumers.cut_off_removed(admission.grants)
            for client in admission.revoked.intersection(self._open):
                self._open[client][0].transport.abort()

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
