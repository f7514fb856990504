from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlalchemy import select

from edgeward_controller.fleet.desired import desired_messages
from edgeward_controller.fleet.presence import hear
from edgeward_controller.inventory.change import Change
from edgeward_controller.inventory.database import Inventory
from edgeward_controller.inventory.tables import DeviceRow, FleetRow, ResultRow, SourceRuleRow
from edgeward_controller.sources import results
from edgeward_controller.sources.assigning import converge_sources
from edgeward_controller.sources.changes import SourceEditor
from edgeward_controller.sources.rules import Rules, resolve
from edgeward_protocol.api.sources import SettingsChange, SourceAddition, SourceAdditions, SourceChange, SourceSelection
from edgeward_protocol.errors import BadInput, NotFound
from edgeward_protocol.mqtt.desired import Position
from edgeward_protocol.mqtt.reported import Heartbeat, Session
from edgeward_protocol.mqtt.results import ResultBatch
from edgeward_protocol.mqtt.topics import MAX_MESSAGE_BYTES
from edgeward_protocol.wire import encode
from tests.fleet.cameras import frame

MATCHES = {"all": "abc", "site=x": "ab", "site=y": "c", "a": "a", "b": "b", "a,c": "ac"}


@pytest.fixture
def change(tmp_path):
    with closing(Inventory(tmp_path / "inventory.sqlite")) as inventory:
        inventory.migrate()
        with inventory.write() as db:
            db.add(FleetRow(name="fleet", secret=b""))
            db.add_all(DeviceRow(id=name, name=name, labels={"site": site}) for name, site in ("ax", "bx", "cy"))
            db.flush()
            yield Change(db, 1.0)


def add(change, selector, url, name=None, **chosen):
    addition = SourceAddition(selector=selector, workload="w", url=url, name=name, settings=SettingsChange(**chosen))
    return SourceEditor(change, "ci", selector).add(SourceAdditions(sources=(addition,)))


STEP = st.tuples(
    st.sampled_from(["add", "set", "remove"]),
    st.sampled_from(list(MATCHES)),
    st.sampled_from(["/1", "/2"]),
    st.sampled_from([None, 0.1, 0.2]),
)


@settings(max_examples=60)
@given(steps=st.lists(STEP, min_size=3, max_size=8))
def test_dropping_void_rules_never_changes_what_a_device_gets(change, steps):
    expected = {}
    with change.db.begin_nested() as attempt:
        for action, selector, url, threshold in steps:
            which = {"selector": selector, "workload": "w", "source": "cam"}
            try:
                with change.db.begin_nested():
                    if action == "add":
                        add(change, selector, url, "cam", threshold=threshold)
                    elif action == "set":
                        request = SourceChange(**which, settings=SettingsChange(threshold=threshold))
                        SourceEditor(change, "ci", selector).change(request)
                    else:
                        SourceEditor(change, "ci", selector).remove(SourceSelection(**which))
            except NotFound:
                assert not set(MATCHES[selector]) <= expected.keys()
                continue
            for name in MATCHES[selector]:
                old_url, old_threshold = expected.pop(name, (None, None))
                if action == "add" or (action == "set" and old_url):
                    expected[name] = (url if action == "add" else old_url, threshold or old_threshold)
        for device in change.db.scalars(select(DeviceRow)):
            assert resolve(Rules(change.db).matching(device)) == (device.sources or ())
            assert next(((one.url, one.settings.threshold) for one in device.sources or ()), None) == expected.get(
                device.name
            )
        attempt.rollback()


def test_new_password_keeps_name_and_settings_and_the_old_one_is_forgotten(change):
    add(change, "site=x", "rtsp://u:old@host/1", threshold=0.5)
    for _ in range(3):
        added = add(change, "site=x", "rtsp://u:new@host/1")
    assert [(one.name, one.settings.threshold) for one in added] == [("camera", 0.5)] * 2
    assert change.db.scalars(select(SourceRuleRow.url)).all() == ["rtsp://u:new@host/1"] * 2
    SourceEditor(change, "ci").remove(SourceSelection(selector="all", workload="w"))
    assert change.db.scalars(select(SourceRuleRow)).all() == []


def test_device_is_never_told_more_sources_than_it_would_accept(change):
    many = [SourceAddition(selector="site=x", workload="w", url=f"/{n}") for n in range(64)]
    SourceEditor(change, "ci").add(SourceAdditions(sources=tuple(many)))
    add(change, "c", "/own")
    moved = change.db.get(DeviceRow, "c")
    moved.labels = {"site": "x"}
    converge_sources(change, [moved])
    assert [one.url for one in moved.sources] == ["/own"]
    with pytest.raises(BadInput, match='"a" would have 65 sources'):
        add(change, "a", "/more")


def test_device_ahead_of_a_restored_backup_keeps_its_sources_until_an_operator_decides(change):
    add(change, "a", "/1")
    device = change.db.get(DeviceRow, "a")
    hear(change, device, Heartbeat(session=Session("run", 1), position=Position(1, 99), nonce="n", revision=1))
    converge_sources(change, [device])
    assert [desired.sources for _, desired in desired_messages(change)] == [None]
    add(change, "a", "/1")
    assert [desired.sources[0].url for _, desired in desired_messages(change)] == ["/1"]


def test_oldest_results_go_when_the_bound_is_reached(change, monkeypatch):
    monkeypatch.setattr(results, "KEPT_BYTES", 10 * (len(encode(frame("w", 10))) + results.ROW_BYTES))
    batch = ResultBatch(stream="run", first=1, frames=tuple(frame("w", number) for number in range(50)))
    results.take_results(change, change.db.get(DeviceRow, "a"), batch)
    kept = change.db.scalars(select(ResultRow.frame).order_by(ResultRow.id))
    assert [one.frame for one in kept] == list(range(40, 50))


def test_results_go_out_in_messages_that_the_broker_takes(change):
    batch = ResultBatch(stream="run", first=1, frames=tuple(frame("w", n, people=1000) for n in range(9)))
    results.take_results(change, change.db.get(DeviceRow, "a"), batch)
    published = [message for topic, message in change.messages if topic == "edgeward/v1/results/w/a"]
    assert [one.frame for message in published for one in message.frames] == list(range(9))
    assert max(len(encode(message)) for message in published) < MAX_MESSAGE_BYTES + 512
