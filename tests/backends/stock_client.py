"""A plain MQTT client, which asks for whatever the test likes."""

import queue
import threading
from contextlib import AbstractContextManager

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from edgeward_protocol.addresses import split_address
from tests.fleet.site import until


class StockClient(AbstractContextManager):
    def __init__(self, address, context, client_id, will=None):
        self.topics, self.ended, self._answers = queue.Queue(), threading.Event(), queue.Queue()
        self.paho = client = Client(CallbackAPIVersion.VERSION2, client_id=client_id, reconnect_on_failure=False)
        client.tls_set_context(context)
        if will:
            client.will_set(*will)
        client.on_message = lambda _client, _data, message: self.topics.put(message.topic)
        client.on_subscribe = lambda *_: self._answers.put(None)
        client.on_disconnect = lambda *_: self.ended.set()
        client.connect(*split_address(address))
        client.loop_start()
        until(lambda: client.is_connected() or self.ended.is_set())

    def subscribe(self, *filters):
        """Waits for each answer, be it yes or no."""
        for one in filters:
            self.paho.subscribe(one)
            self._answers.get(timeout=30)

    def heard_until(self, last):
        heard = []
        while last not in heard:
            heard.append(self.topics.get(timeout=30))
        return set(heard)

    def __exit__(self, *_):
        self.paho.disconnect()
        self.paho.loop_stop()
