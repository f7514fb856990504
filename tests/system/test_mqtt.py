import queue

from edgeward_protocol.mqtt.desired import Position
from edgeward_protocol.mqtt.reported import Heartbeat
from edgeward_protocol.mqtt.topics import Up
from tests.fleet.scripted import Scripted
from tests.fleet.site import Site, until


class Clumsy(Scripted):
    """Each of its callbacks raises the first time."""

    def __init__(self, site):
        super().__init__(site, "clumsy")
        self.raised, self.heard = set(), queue.Queue()

    def stumble(self, where):
        if where not in self.raised:
            self.raised.add(where)
            raise RuntimeError(where)

    def dial(self):
        self.stumble("dial")
        return super().dial()

    def connected(self):
        self.stumble("connected")
        super().connected()

    def received(self, topic, payload):
        self.stumble("received")
        self.heard.put(topic)


def test_link_lives_reconnects_and_subscribes_again_after_a_callback_raises(tmp_path):
    with Site(tmp_path) as site:
        device = Clumsy(site)
        assert device.open(jitter_s=0)

        def is_answered():
            device.say(Up.HEARTBEAT, Heartbeat(session=device.session, position=Position(), nonce="", revision=0))
            return not device.heard.empty()

        until(is_answered)
        assert device.raised == {"dial", "connected", "received"}
