"""One suite, through every back end."""

import ssl
from contextlib import suppress
from functools import partial

import psutil
import pytest

from edgeward_protocol.api.devices import DeviceChange
from edgeward_protocol.mqtt import topics
from edgeward_protocol.mqtt.reported import Will
from edgeward_protocol.mqtt.results import FrameResults, ResultBatch
from edgeward_protocol.wire import encode
from tests.backends.stock_client import StockClient
from tests.fleet.scripted import Scripted
from tests.fleet.site import until


def stock(device, client_id=None, will=None):
    return StockClient(device.membership.endpoints.mqtt[-1], device.context, client_id or device.id, will)


def provoke(device):
    """Has the controller say something to the device, and waits until it has arrived."""
    seconds = (device.desired.intervals.heartbeat_s if device.desired else 60) + 1
    device.site.client.change_devices(DeviceChange(selector=device.name, heartbeat_s=seconds))
    until(lambda: device.desired and device.desired.intervals.heartbeat_s == seconds)


def test_device_neither_reads_nor_writes_the_topics_of_another(stack):
    other, nosy = Scripted(stack, "other").connect(), Scripted(stack, "nosy")
    ending = topics.up(other.id, topics.Up.WILL), encode(Will(session=other.session))
    with stock(nosy) as client:
        client.subscribe(topics.down(nosy.id), topics.down(other.id), "#", topics.ALL_UP, f"{topics.PREFIX}/+/+/+/+")
        client.paho.publish(*ending)
        client.paho.publish(topics.down(other.id, topics.Down.STORED), b'{"stream":"forged","sequence":1}')
        other.report()
        provoke(other)
        stack.client.change_devices(DeviceChange(selector="nosy", heartbeat_s=61))
        own = topics.down(nosy.id, topics.Down.DESIRED)
        assert client.heard_until(own) == {own}
    for options in ({"will": ending}, {"client_id": other.id}, {"client_id": topics.CONTROLLER}):
        with stock(nosy, **options) as client:
            if not client.ended.is_set():
                with suppress(OSError, AttributeError):
                    client.paho.socket().shutdown(2)
            assert client.ended.wait(30)
    nosy.connect()
    provoke(other)
    assert other.receipts.empty()
    assert not other.refused.is_set()
    assert "offline" not in [event.kind for event in stack.client.events(device="other")]
    assert b"lost the broker" not in stack.controller.process.log.read_bytes()


def test_will_takes_a_device_offline_and_so_does_an_oversized_message(stack):
    device = Scripted(stack, "wordy").connect()
    device.go_offline()
    device.connect().say(topics.Up.RECORDS, bytes(2 * topics.MAX_MESSAGE_BYTES))
    assert device.refused.wait(30)


def test_revoked_device_is_cut_off_and_stays_out(stack):
    device, bystander = Scripted(stack, "stolen").connect(), Scripted(stack, "bystander").connect()
    stack.client.revoke("stolen")
    assert device.refused.wait(30)
    with stock(device) as client:
        assert client.ended.wait(30)
    provoke(bystander)
    assert not bystander.refused.is_set()


def test_consumer_reads_only_its_workload_and_only_until_it_is_removed(stack, tmp_path):
    access = stack.client.consumers.create("till", tmp_path, workload="gate")
    context = ssl.create_default_context(cafile=access.ca)
    context.load_cert_chain(access.certificate, access.key)
    device = Scripted(stack, "camera").connect()
    with StockClient(f"{access.host}:{access.port}", context, "any name") as client:
        client.subscribe(access.topic, "#", topics.results())
        frame = partial(FrameResults, source="s", frame=1, time=1, size=(1, 1), version="1", variant="v", latency_ms=1)
        frames = tuple(frame(workload=name, results=()) for name in ("yard", "gate"))
        device.say(topics.Up.RESULTS, ResultBatch(stream="run", first=1, frames=frames))
        assert client.heard_until(topics.results("gate", device.id)) == {topics.results("gate", device.id)}
        stack.client.consumers.remove("till")
        assert client.ended.wait(30)


def test_mosquitto_starts_again_when_it_dies_and_ends_with_its_controller(stack):
    if stack.kind != "mosquitto":
        pytest.skip("the controller runs no Mosquitto here")

    def broker():
        children = psutil.Process(stack.controller.process.pid).children()
        return next((one for one in children if one.name() == "mosquitto" and one.status() != "zombie"), None)

    device, first = Scripted(stack, "patient").connect(), broker()
    soft, hard = first.rlimit(psutil.RLIMIT_NOFILE)
    assert soft >= min(hard, 10240)
    before = device.entry().last_seen
    first.kill()
    second = until(lambda: broker() != first and broker())
    until(device.open)
    until(lambda: device.report() or device.entry().last_seen > before)
    stack.controller.process.kill()
    until(lambda: not second.is_running() or second.status() == "zombie")
    stack.controller.start()
