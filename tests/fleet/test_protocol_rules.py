"""The controller's side of each rule that agents in the field rely on."""

import pytest
from msgspec import Raw

from edgeward import DeploymentFailed, Waiting
from edgeward_protocol.api.devices import DeviceChange
from edgeward_protocol.mqtt.desired import Position
from edgeward_protocol.mqtt.records import Batch, Event, Gap, Record
from edgeward_protocol.mqtt.reported import Heartbeat, Session, Will
from edgeward_protocol.mqtt.topics import Up
from edgeward_protocol.wire import encode
from tests import models
from tests.fleet.scripted import Scripted
from tests.fleet.site import Site, until


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("rules")) as site:
        yield site


@pytest.fixture
def device(site, request):
    return Scripted(site, request.node.name[5:50]).connect()


def send_records(device, *numbered, stream="run"):
    """Returns the receipt, which also shows that all that was said before has been handled."""
    records = tuple(Record(sequence=n, uptime_s=1, time=0, body=Raw(encode(body))) for n, body in numbered)
    device.say(Up.RECORDS, Batch(session=device.session, stream=stream, uptime_s=2, records=records))
    return device.receipts.get(timeout=60)


def settle(device):
    send_records(device, (1, Gap(lost=1)), stream="marker")


def heartbeat(device, **changes):
    fields = {"session": device.session, "position": device.position, "nonce": "n", "revision": device.revision}
    device.say(Up.HEARTBEAT, Heartbeat(**fields | changes))


def test_will_marks_a_device_offline_but_a_late_one_does_not(device):
    first = device.session
    device.go_offline()
    device.connect()
    device.say(Up.WILL, Will(session=first))
    settle(device)
    assert device.entry().online


def test_silence_marks_a_device_offline_by_its_own_threshold(site, device):
    site.client.change_devices(DeviceChange(selector=device.name, heartbeat_s=0.2, offline_s=0.5))
    until(lambda: device.desired and device.desired.intervals.heartbeat_s == 0.2)
    until(lambda: not device.entry().online)


def test_interleaved_sessions_are_named_as_a_clone_and_a_restart_is_not(device):
    heartbeat(device, session=Session("restarted", 1))
    heartbeat(device, session=device.session)
    settle(device)
    assert device.entry().warnings == ()
    heartbeat(device, session=Session("run", 2))
    settle(device)
    assert "two machines" in device.entry().warnings[0]


def test_heartbeat_that_is_behind_gets_the_state_and_a_lost_report_is_asked_for(device):
    until(lambda: device.desired)
    device.desired = None
    heartbeat(device, position=Position(), nonce="fresh")
    assert until(lambda: device.desired).nonce == "fresh"
    heartbeat(device, revision=device.revision + 1)
    until(lambda: device.desired.report)


def test_records_are_stored_once_in_order_with_gaps_and_unknown_kinds(site, device):
    one, two = (Event(kind="note", message=text) for text in ("one", "two"))
    assert send_records(device, (1, one)).sequence == 1
    assert send_records(device, (1, one), (2, two), (9, Gap(lost=7)), (10, {"type": "from-the-future"})).sequence == 10
    assert send_records(device, (2, two)).sequence == 10
    events = site.client.events(device=device.name)[2:]
    assert [event.kind for event in events] == ["note", "note", "gap", "unknown"]
    assert [event.message for event in events[:2]] == ["one", "two"]
    assert "7 records" in events[2].message


def test_garbage_and_unknown_fields_harm_nobody(device):
    for garbage in (b"", b"\xff\x00", b"[" * 100_000, b'{"session": 1}'):
        device.say(Up.REPORT, garbage)
    beat = encode(Heartbeat(session=device.session, position=Position(), nonce="seen", revision=1))
    device.say(Up.HEARTBEAT, beat[:-1] + b', "new_field": {"a": 1}}')
    until(lambda: device.desired and device.desired.nonce == "seen")


def test_unknown_state_is_shown_as_text_and_neither_fails_nor_completes_the_rollout(site, device, tmp_path):
    site.deploy(models.affine(tmp_path / "m.onnx"), "odd", "1", to=device.name, wait=False)
    device.answer("odd", "defragmenting", reason="\x1b[2J[bold]")
    until(lambda: site.states("odd")[device.name][0] == "defragmenting")
    with pytest.raises(DeploymentFailed, match="after 0 s; the rollout goes on"):
        site.client.wait("odd", Waiting(timeout_s=0))
    shown = site.edgeward("status", "odd").stdout
    assert "\\x1b[2J[bold]" in shown
    assert "\x1b" not in shown


def test_old_agent_is_incompatible_in_the_dry_run(site, tmp_path):
    old = Scripted(site, "old", features=["manifest.v1"]).connect()
    (device,) = site.client.deploy(
        models.colour_classifier(tmp_path / "m.onnx"), to=old.name, task="classify", dry_run=True
    ).devices
    assert (device.state, device.reason) == ("incompatible", "agent 0.0.1 lacks task.classify: update the agent")


def test_renaming_keeps_the_id_and_the_connection(site, device):
    site.edgeward("device", "rename", device.name, "Tor 7 Süd")
    assert [(one.id, one.online) for one in site.client.devices("Tor 7 Süd")] == [(device.id, True)]
