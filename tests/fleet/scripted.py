"""A device whose every message the test writes, over real TLS to the real broker."""

import queue
import threading

from msgspec.structs import replace

from edgeward_agent.store.folder import StateFolder
from edgeward_agent.subprocess_tasks.certificates import enrol
from edgeward_agent.subprocess_tasks.requests import Enrol
from edgeward_protocol.capabilities import Capabilities, Runtime
from edgeward_protocol.features import FEATURES
from edgeward_protocol.mqtt import topics
from edgeward_protocol.mqtt.desired import Desired, Position, Stored
from edgeward_protocol.mqtt.reported import Identity, Report, Serving, Session, Will, WorkloadReport
from edgeward_protocol.wire import decode, encode
from edgeward_system.network.https import HttpsClient
from edgeward_system.network.mqtt import ConnectOptions, MqttLink
from edgeward_system.tls import client_context
from tests.fleet.site import until


class Scripted:
    def __init__(self, site, name, *, kind="ryzen", labels=None, features=FEATURES):
        self.site, self.name = site, name
        self.folder = StateFolder(site.folder / "scripted" / name)
        token = site.client.create_token(labels=labels, device_name=name).token
        enrol(self.folder, Enrol(token=token, name=name, host_name=name, labels=labels or {}, check_dates=True))
        self.membership = self.folder.membership()
        self.id, trust = self.membership.id, self.membership.trust
        self.context = client_context(trust.fleet, trust.cas, identity=self.folder.identity)
        self.https = HttpsClient(self.membership.endpoints.api, self.context)
        runtime = Runtime(name="onnxruntime", version="1.30.0", providers=("cpu",), max_ir_version=12, max_opset=24)
        capabilities = Capabilities(kind=kind, memory_bytes=2**34, runtimes=(runtime,))
        self.identity = Identity(agent_version="0.0.1", features=tuple(features), capabilities=capabilities)
        self.session, self.revision, self.position = Session("run", 0), 0, Position()
        self.desired, self.receipts, self.serving = None, queue.Queue(), None
        self.link, self.dial_changes = None, {}
        self._up, self.refused = threading.Event(), threading.Event()
        site.callback(self.disconnect)

    def open(self, **dial_changes):
        """Whether the broker let it in."""
        self.disconnect()
        self.dial_changes = dial_changes
        self._up.clear()
        self.refused.clear()
        self.session = replace(self.session, connection=self.session.connection + 1)
        self.link = MqttLink(self)
        self.link.start()
        until(lambda: self._up.is_set() or self.refused.is_set())
        return self._up.is_set()

    def connect(self):
        assert self.open()
        self.report()
        until(lambda: self.entry().online)
        return self

    def disconnect(self):
        if self.link:
            self.link.stop()

    def go_offline(self):
        self.disconnect()
        until(lambda: not self.entry().online)

    def entry(self):
        return self.site.client.devices(f"id={self.id}")[0]

    def say(self, subject, message):
        self.link.publish(topics.up(self.id, subject), message if isinstance(message, bytes) else encode(message))

    def report(self, *workloads, sources=()):
        self.revision += 1
        fields = {"session": self.session, "position": self.position, "nonce": "n", "revision": self.revision}
        self.say(topics.Up.REPORT, Report(**fields, workloads=workloads, identity=self.identity, sources=sources))

    def order(self, name):
        return next((one for one in self.desired.workloads if one.name == name), None) if self.desired else None

    def answer(self, name, state="running", *, after=None, **more):
        """Waits for an order that is not `after`, and reports its outcome."""
        order = until(lambda: self.order(name) != after and self.order(name))
        if state == "running":
            versions = {bundle.digest: bundle.version for bundle in self.site.client.bundles.pushed()}
            self.serving = Serving(manifest=order.manifest, version=versions[order.manifest], variant="portable")
        self.report(
            WorkloadReport(
                name=name, manifest=order.manifest, attempt=order.attempt, state=state, serving=self.serving, **more
            )
        )
        return order

    def dial(self):
        fields = {
            "address": self.membership.endpoints.mqtt[0],
            "context": self.context,
            "client_id": self.id,
            "subscription": topics.down(self.id),
            "will": (topics.up(self.id, topics.Up.WILL), encode(Will(session=self.session))),
            "jitter_s": 3600,
        }
        return ConnectOptions(**fields | self.dial_changes)

    def connected(self):
        self._up.set()

    def received(self, topic, payload):
        if topic.endswith("/desired"):
            self.desired = decode(payload, Desired, "desired")
            self.position = self.desired.position
        elif topic.endswith("/stored"):
            self.receipts.put(decode(payload, Stored, "stored"))

    def lost(self, cause, *, refused):
        self.refused.set()
