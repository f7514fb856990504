"""A scripted device that has sources."""

import queue

from msgspec import Raw

from edgeward_protocol.features import FEATURES, SOURCES
from edgeward_protocol.mqtt.desired import Stored
from edgeward_protocol.mqtt.records import Batch, Record
from edgeward_protocol.mqtt.reported import Report
from edgeward_protocol.mqtt.results import FrameResults, ResultBatch, Sighting
from edgeward_protocol.mqtt.sources import SourceReport
from edgeward_protocol.mqtt.topics import Up
from edgeward_protocol.source_urls import redact_settings, redact_url
from edgeward_protocol.wire import decode, encode
from tests.fleet.scripted import Scripted
from tests.fleet.site import until


def frame(workload, number, *, source="camera", version="1", people=1):
    person = Sighting(label="person", score=0.9, index=0, box=(1, 2, 3, 4))
    fields = {"time": 1e9, "size": (64, 48), "variant": "portable", "latency_ms": 1.0}
    return FrameResults(
        workload=workload, source=source, frame=number, version=version, results=(person,) * people, **fields
    )


class Camera(Scripted):
    def __init__(self, site, name, *, features=FEATURES | {SOURCES}, **labels):
        super().__init__(site, name, labels=labels, features=features)
        self.confirmations, self.sent = queue.Queue(), 0
        self.connect()

    def received(self, topic, payload):
        if topic.endswith("/results-stored"):
            self.confirmations.put(decode(payload, Stored, "stored").sequence)
        super().received(topic, payload)

    def sources(self):
        """By name, once the device has been told all that the inventory holds."""
        listed = [(one.name, one.settings) for one in self.entry().sources]
        until(
            lambda: (
                self.desired
                and [(one.name, redact_settings(one.settings)) for one in self.desired.sources or ()] == listed
            )
        )
        return {one.name: one for one in self.desired.sources or ()}

    def report_sources(self, state, reason=""):
        reports = [
            SourceReport(name=one.name, workload=one.workload, url=redact_url(one.url), state=state, reason=reason)
            for one in self.sources().values()
        ]
        self.revision += 1
        fields = {"session": self.session, "position": self.position, "nonce": "n", "revision": self.revision}
        self.say(Up.REPORT, Report(**fields, sources=reports))
        until(lambda: {one.state for one in self.entry().sources} == {state})

    def send(self, frames, first=None):
        """Returns how far the controller confirms."""
        self.say(Up.RESULTS, ResultBatch(stream="run", first=first or self.sent + 1, frames=tuple(frames)))
        self.sent = self.confirmations.get(timeout=180)
        return self.sent

    def record(self, *bodies):
        records = [Record(sequence=n, uptime_s=1, time=1, body=Raw(encode(one))) for n, one in enumerate(bodies, 1)]
        self.say(Up.RECORDS, Batch(session=self.session, stream="run", uptime_s=1, records=tuple(records)))
        self.receipts.get(timeout=180)
