from contextlib import closing
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlalchemy import select

from edgeward_controller.domain.devices.desired_state import desired_messages
from edgeward_controller.domain.devices.presence import record_contact
from edgeward_controller.domain.sources.rules import SourceRules, resolve
from edgeward_controller.domain.sources.serializers import check_may_send_pictures, sources_to_send
from edgeward_controller.domain.sources.service import SourceEditor, reconcile_sources
from edgeward_controller.domain.sources.tables import SourceRuleRow
from edgeward_controller.store.database import Inventory
from edgeward_controller.store.tables import DeviceRow, FleetRow
from edgeward_controller.store.unit_of_work import UnitOfWork
from edgeward_protocol.api.sources import SettingsChange, SourceAddition, SourceAdditions, SourceChange, SourceSelection
from edgeward_protocol.capabilities import Capabilities
from edgeward_protocol.errors import BadInput, Conflict, NotFound
from edgeward_protocol.features import CAMERA_CERTIFICATES, FEATURES, SHORTCUTS, SOURCES
from edgeward_protocol.mqtt.desired import Position
from edgeward_protocol.mqtt.reported import Heartbeat, Identity, Session
from edgeward_protocol.mqtt.sources import CountingLine, MaskArea, SourceSettings
from edgeward_protocol.source_urls import sub_stream_url

MATCHES = {"all": "abc", "site=x": "ab", "site=y": "c", "a": "a", "b": "b", "a,c": "ac"}


@pytest.fixture
def change(tmp_path):
    with closing(Inventory(tmp_path / "inventory.sqlite")) as inventory:
        inventory.migrate()
        with inventory.write() as db:
            db.add(FleetRow(name="fleet", secret=b""))
            db.add_all(
                DeviceRow(id=name, name=name, online=True, labels={"site": site}) for name, site in ("ax", "bx", "cy")
            )
            db.flush()
            yield UnitOfWork(db, 1.0)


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
            assert resolve(SourceRules(change.db).matching(device)) == (device.sources or ())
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
    reconcile_sources(change, [moved])
    assert [one.url for one in moved.sources] == ["/own"]
    with pytest.raises(BadInput, match='"a" would have 65 sources'):
        add(change, "a", "/more")


def test_device_ahead_of_a_restored_backup_keeps_its_sources_until_an_operator_decides(change):
    add(change, "a", "/1")
    device = change.db.get(DeviceRow, "a")
    record_contact(
        change, device, Heartbeat(session=Session("run", 1), position=Position(1, 99), nonce="n", revision=1)
    )
    reconcile_sources(change, [device])
    assert [desired.sources for _, desired in desired_messages(change)] == [None]
    add(change, "a", "/1")
    assert [desired.sources[0].url for _, desired in desired_messages(change)] == ["/1"]


def test_certificate_that_would_go_unchecked_is_pointed_out_and_a_key_is_refused(change):
    pin = "sha256:" + "ab" * 32
    assert "only rtsps://" in add(change, "a", "rtsp://host/1", certificate=pin)[0].reason
    with pytest.raises(BadInput, match="no key"):
        add(change, "a", "rtsps://host/1", certificate="-----BEGIN PRIVATE KEY-----\nAA==\n-----END PRIVATE KEY-----")
    old = change.db.get(DeviceRow, "b")
    old.identity = Identity(agent_version="0.1.0", features=(SOURCES,), capabilities=Capabilities())
    assert "0.1.0 checks no camera's certificate" in add(change, "b", "rtsps://host/1")[0].reason
    assert add(change, "b", "rtsps://host/1", certificate="unchecked")[0].reason == ""


def test_cameras_that_differ_only_in_a_hidden_parameter_are_two_sources(change):
    names = [
        add(change, "a", f"rtsp://host/live?lens={lens}&jwt={token}")[0].name for lens, token in ("1x", "2x", "1y")
    ]
    assert names == ["camera", "camera-2", "camera"]


def test_released_agent_gets_no_source_of_a_masked_camera_and_is_asked_for_no_picture_of_it(change):
    old = change.db.get(DeviceRow, "b")
    old.identity = Identity(agent_version="0.2.0", features=(SOURCES, CAMERA_CERTIFICATES))
    add(change, "b", "rtsp://viewer:x@host/1")
    assert "no scene events" in add(change, "b", "rtsp://host/2", events_only=True)[0].reason
    assert "neither MJPEG nor RTMP" in add(change, "b", "http://host/3")[0].reason
    check_may_send_pictures(old, workload := old.sources[0].workload)
    (masked,) = add(change, "b", "rtsp://admin:y@host/1", blur=("person",))
    assert (masked.state, "would ignore masks" in masked.reason) == ("incompatible", True)
    assert [one.url for one in sources_to_send(old)] == ["rtsp://host/2"]
    with pytest.raises(Conflict, match="update it"):
        check_may_send_pictures(old, workload)
    old.identity = Identity(agent_version="9", features=tuple(FEATURES))
    assert len(sources_to_send(old)) == 4


def test_clip_of_a_blanked_camera_is_refused_and_of_one_that_only_ignores_an_area_is_not(change):
    corners = ((0, 0), (1, 0), (1, 1))
    add(change, "a", "/1", evidence="clip", masks=(MaskArea(name="m", points=corners),))
    with pytest.raises(BadInput, match="--evidence picture"):
        add(change, "a", "/1", masks=(MaskArea(name="m", points=corners, blank=True),))


CAMERA = "rtsp://admin:pw@Cam.local/main"


def set_on(change, selector, url=None, **chosen):
    request = SourceChange(selector=selector, workload="w", url=url, settings=SettingsChange(**chosen))
    return SourceEditor(change, "ci", selector).change(request)


@pytest.mark.parametrize(
    "given",
    ["/sub?token=hush@1", " RTSP://cam.LOCAL:554/sub?token=hush@1", "rtsp://admin:x@cam.local/sub?token=hush@1"],
)
def test_sub_stream_is_stored_as_a_path_and_its_secret_is_neither_shown_nor_stored_in_the_clear(change, given):
    (shown,) = add(change, "a", CAMERA, sub_stream=given)
    (later,) = SourceEditor(change, "ci").add(
        SourceAdditions(
            sources=(
                SourceAddition(selector="z", workload="w", url=CAMERA, settings=SettingsChange(sub_stream=given)),
            ),
            later=True,
        )
    )
    assert shown.settings.sub_stream == later.settings.sub_stream == "/sub?token=***"
    assert sub_stream_url(change.db.get(DeviceRow, "a").sources[0]) == "rtsp://admin:pw@Cam.local/sub?token=hush@1"
    change.db.flush()
    assert "hush" not in "".join(change.db.connection().connection.iterdump())


@pytest.mark.parametrize(
    ("url", "chosen", "message"),
    [
        (CAMERA, {"sub_stream": "rtsp://admin:hush@other/sub"}, "another scheme, host or port .* rtsp://cam.local:554"),
        (CAMERA, {"sub_stream": "rtsp://cam.local:8554/hush"}, "another scheme, host or port"),
        (CAMERA, {"sub_stream": "rtsps://cam.local:554/hush"}, "another scheme, host or port"),
        (CAMERA, {"sub_stream": "rtsp://viewer:hush@cam.local/sub"}, "another user"),
        (CAMERA, {"sub_stream": ".hush.example/sub"}, "a path such as /stream2"),
        (CAMERA, {"sub_stream": "/sub@hush.example/"}, "write it as %40"),
        (CAMERA, {"sub_stream": "/sub?token=***"}, "give the secret itself"),
        (CAMERA, {"sub_stream": "/sub\nhush"}, "one line"),
        (CAMERA, {"sub_stream": "/main"}, "the source's own stream"),
        ("/dev/video0", {"sub_stream": "/hush"}, "only a network camera"),
        ("/a.mp4", {"sub_stream": "/hush"}, "only a network camera"),
        (CAMERA, {"region": (0.2, 0.1, 0.2, 0.9)}, "the region is empty"),
        (CAMERA, {"region": (0.6, 0.1, 0.2, 0.9)}, "the region is empty"),
        (CAMERA, {"region": "zones"}, "no zone or line: draw one"),
        (CAMERA, {"tiles": (1, 1)}, "--unset tiles"),
    ],
)
def test_setting_that_cannot_work_is_refused_with_its_fix(change, url, chosen, message):
    add(change, "b", url)
    for attempt in (partial(add, change, "a", url), partial(set_on, change, "b")):
        with pytest.raises(BadInput, match=message) as refusal:
            attempt(**chosen)
        assert "hush" not in str(refusal.value)


def test_change_that_takes_away_what_a_setting_needs_is_refused(change):
    door = CountingLine(name="door", start=(0.9, 0), end=(0.9, 1))
    add(change, "a", CAMERA, lines=(door,), region="zones", sub_stream="/sub")
    with pytest.raises(BadInput, match="--unset region"), change.db.begin_nested():
        set_on(change, "a", unset=("line:door",))
    with pytest.raises(BadInput, match="--unset sub-stream"), change.db.begin_nested():
        set_on(change, "a", "/a.mp4")
    assert 'line "door" lies outside the region' in set_on(change, "a", region=(0, 0, 0.5, 1))[0].reason
    (plain,) = set_on(change, "a", "/a.mp4", unset=("region", "sub_stream", "lines"))
    assert plain.settings == SourceSettings()


def test_secret_of_a_sub_stream_follows_no_new_address_and_an_old_one_is_forgotten(change):
    add(change, "site=x", CAMERA, "cam", sub_stream="/sub?key=old", threshold=0.5)
    set_on(change, "site=x", "rtsp://admin:new@cam.local/main")
    with pytest.raises(BadInput, match="give --sub-stream again"):
        set_on(change, "a", "rtsp://other/main")
    with pytest.raises(BadInput, match="give --sub-stream again"):
        add(change, "a", "rtsp://other/main", "cam")
    for last in ({"sub_stream": "/sub?key=new"}, {"unset": ("sub_stream",)}):
        set_on(change, "site=x", **last)
        stored = {one.sub_stream for one in change.db.scalars(select(SourceRuleRow.settings))}
        assert stored - {None} == {last.get("sub_stream")} - {None}


def test_agent_that_lacks_the_shortcuts_keeps_its_camera_and_the_list_says_what_it_ignores(change):
    old = change.db.get(DeviceRow, "b")
    old.identity = Identity(agent_version="0.2.0", features=tuple(FEATURES - {SHORTCUTS}))
    (shown,) = add(change, "b", CAMERA, tiles=(2, 1), sub_stream="/sub", max_fps=5)
    assert shown.reason == "agent 0.2.0 ignores --tiles, --sub-stream: update it"
    assert [one.settings for one in sources_to_send(old)] == [SourceSettings(max_fps=5)]
    old.identity = Identity(agent_version="9", features=tuple(FEATURES))
    assert sources_to_send(old) == old.sources


def test_a_change_can_set_every_setting():
    assert set(SourceSettings.__struct_fields__) - set(SettingsChange.__struct_fields__) == {"keep"}
