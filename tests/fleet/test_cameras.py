"""Sources, results and consumers at the controller, with devices whose every message the test writes."""

import json
import os
import queue
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from urllib.parse import quote

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from msgspec.structs import replace
from paho.mqtt.client import Client as MqttClient
from paho.mqtt.enums import CallbackAPIVersion

from edgeward import BadInput, Client, Conflict, EdgewardError, NotFound, SettingsChange, Zone
from edgeward.cameras import results
from edgeward_bundles.trust.signing import read_tls_key
from edgeward_protocol.api.access import Challenge, Enrolled, Renewal, renewal_message
from edgeward_protocol.api.devices import DeviceChange
from edgeward_protocol.capabilities import Cpu
from edgeward_protocol.errors import Forbidden, Unauthenticated
from edgeward_protocol.mqtt import topics
from edgeward_protocol.mqtt.records import Event, Sample
from edgeward_protocol.mqtt.sources import SourceSample
from edgeward_protocol.serving.proofs import ProofReport
from edgeward_protocol.wire import encode
from tests import models
from tests.fleet.cameras import Camera, frame
from tests.fleet.site import Site, until

pytestmark = pytest.mark.slow

PASSWORD = "hush1@hush2:hush3/hush4%hush5# hush6"
DOOR = Zone(name="door", points=((0, 0), (1, 0), (1, 1)))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """One controller for all: each test has devices and workloads of its own."""
    with Site(tmp_path_factory.mktemp("cameras")) as site:
        yield site


def test_sources_reach_devices_that_are_down_join_later_or_are_relabelled(site):
    here, down = Camera(site, "lot-1", lot="north"), Camera(site, "lot-2", lot="north")
    down.go_offline()
    added = site.client.sources.add("lot=north", "cars", "rtsp://10.0.0.1/a")
    assert [(one.device, one.state) for one in added] == [("lot-1", "pending"), ("lot-2", "offline")]
    site.client.sources.add("lot=north", "cars", "rtsp://10.0.0.2/a")
    site.client.sources.set("lot=north", "cars", "camera", settings=SettingsChange(threshold=0.5))
    site.client.sources.set("lot-1", "cars", "camera", settings=SettingsChange(zones=(DOOR,)))
    site.client.sources.remove("lot-2", "cars", "rtsp://10.0.0.2/a")
    late, moved = Camera(site, "lot-3", lot="north"), Camera(site, "lot-4", lot="south")
    assert moved.sources() == {}
    site.client.label("lot-4", {"lot": "north"})

    assert list(down.connect().sources()) == ["camera"]
    for device in (here, late, moved):
        sources = device.sources()
        assert [one.url for one in sources.values()] == ["rtsp://10.0.0.1/a", "rtsp://10.0.0.2/a"]
        assert sources["camera"].settings.threshold == 0.5
        assert sources["camera"].settings.zones == ((DOOR,) if device is here else ())
    site.client.label("lot-4", {"lot": "south"})
    until(lambda: moved.desired.sources == ())


def test_selector_that_matches_nothing_needs_later_and_a_renamed_device_keeps_its_source(site):
    with pytest.raises(NotFound, match=r'"pole-9" matches no device.*--later'):
        site.client.sources.add("pole-9", "poles", "/srv/a.mp4")
    site.client.sources.add("pole-9", "poles", "/srv/a.mp4", later=True)
    [waiting] = site.client.sources.list(workload="poles")
    assert (waiting.device, waiting.reason) == (None, 'no device matches "pole-9" yet')
    pole = Camera(site, "pole-9")
    site.client.change_devices(DeviceChange(selector="pole-9", name="pole-10"))
    assert list(pole.sources()) == ["a"]
    assert Camera(site, "pole-11", features=()).sources() == {}
    assert site.client.sources.add("pole-11", "poles", "/srv/a.mp4")[0].state == "incompatible"


def test_commands_set_and_unset_and_a_relative_path_becomes_absolute(site, tmp_path):
    hall = Camera(site, "hall")
    (tmp_path / "My clip.MP4").touch()
    added = site.edgeward("source", "add", "hall", "hall", "My clip.MP4", "--zone", "a=0,0,.5,.5", cwd=tmp_path)
    assert "not deployed yet" in added.stderr
    shapes = ["--zone", "b=0,0,960,540:person", "--line", "c=960,0,960,1080", "--pixels", "1920x1080"]
    site.edgeward("source", "set", "hall", "hall", *shapes, "--unset", "zone:a", "--keep-below", "40%", "--loop")
    source = hall.sources()["My-clip"]
    assert source.url == str(tmp_path.resolve() / "My clip.MP4")
    assert source.settings.zones == (
        Zone(name="b", points=((0, 0), (0.5, 0), (0.5, 0.5), (0, 0.5)), labels=("person",)),
    )
    assert (source.settings.lines[0].end, source.settings.keep.below, source.settings.loop) == ((0.5, 1), 0.4, True)
    shortcuts = ["--region", "0,0,960,540", "--pixels", "1920x1080", "--tiles", "3x2", "--detect-every", "3"]
    listed = site.edgeward("source", "set", "hall", "hall", *shortcuts).stdout
    assert "detect-every=3 region=0,0,0.5,0.5 tiles=3x2" in listed
    site.edgeward("source", "set", "hall", "hall", "--unset", "region", "--unset", "tiles", "--unset", "detect-every")
    assert hall.sources()["My-clip"] == source
    with pytest.raises(BadInput, match='did you mean "zone:b"'):
        site.client.sources.set("hall", "hall", settings=SettingsChange(unset=("zone:bb",)))
    zones = tuple(Zone(name=f"z{n}", points=DOOR.points) for n in range(32))
    with pytest.raises(BadInput, match="length <= 32"):
        site.client.sources.set("hall", "hall", settings=SettingsChange(zones=zones))
    assert "Removed My-clip" in site.edgeward("source", "remove", "hall", "hall").stdout
    until(lambda: hall.desired.sources == ())


def test_overload_is_told_when_a_camera_is_added_or_changed_and_in_a_dry_run(site, tmp_path):
    small = Camera(site, "small")
    capabilities = replace(small.identity.capabilities, cpu=Cpu(cores=1))
    small.identity = replace(small.identity, capabilities=capabilities)
    site.client.deploy(models.affine(tmp_path / "slow.onnx"), to="small")
    small.answer("slow", proofs=(ProofReport(variant="portable", passed=True, p50_ms=100),))
    until(lambda: site.client.status("slow").devices[0].proofs)
    added = site.edgeward("source", "add", "small", "slow", "rtsp://10.0.0.1/a")
    assert "It is not known whether 1 device can carry its cameras" in added.stderr
    changed = site.edgeward("source", "set", "small", "slow", "--max-fps", "10", "--json")
    assert "small: 1 camera needs at least 1.0 cores (0.80 usable)" in changed.stderr
    assert json.loads(changed.stdout)[0]["capacity"]["verdict"] == "overloaded"
    dry_run = site.edgeward("deploy", tmp_path / "slow.onnx", "--to", "small", "--dry-run")
    assert "warning: 1 device cannot carry its cameras" in dry_run.stderr
    assert "overloaded" in site.edgeward("source", "capacity", "small").stdout


def test_password_reaches_only_the_device(site):
    vault = Camera(site, "vault")
    urls = [
        pattern.format(password)
        for password in (PASSWORD, quote(PASSWORD, safe=""))
        for pattern in ("rtsp://admin:{}@10.0.0.5:554/live", "rtsp://10.0.0.5:554/live?user=admin&password={}&ch=1")
    ]
    seen = [site.client.sources.add("vault", "vault", url, name=f"c{n}") for n, url in enumerate(urls)]
    assert [one.url for one in vault.sources().values()] == urls
    seen.append(site.edgeward("source", "set", "vault", "vault", "c0", "--sub-stream", "/sub?key=hush").stdout)
    assert vault.sources()["c0"].settings.sub_stream == "/sub?key=hush"
    vault.report_sources("down", f"cannot open {urls[0]}: refused")
    vault.record(*(Event(kind="source", message=f"cannot open {url}") for url in urls))
    for mistake in (
        *(("vault", "vault", url.replace("rtsp://", scheme)) for url in urls for scheme in ("ftp://", "rtsp:/", "")),
        ("vault", urls[0], "vault"),
        (urls[1], "vault", "vault"),
        ("vault", "vault", "rtsp://admin:hush1"),
    ):
        with pytest.raises(BadInput) as refusal:
            site.client.sources.add(*mistake)
        seen.append(str(refusal.value))
    seen.append(site.edgeward("source", "add", "vault", "vault", *urls[0].split(), status=2).stderr)
    with Client(token=site.client.create_token("viewer").token) as viewer:
        seen += [viewer.sources.list(), viewer.devices("vault")[0].sources, viewer.events(device="vault")]
        seen += [viewer.api.get(list, "sources", "rules")]
        with pytest.raises(Forbidden):
            viewer.snapshot("vault", "vault")
        with pytest.raises(Forbidden):
            viewer.sources.remove("vault", "vault")
    text = encode(seen).decode() + "".join(log.read_text() for log in site.folder.rglob("*.log"))
    assert "rtsp://admin:***@10.0.0.5:554/live" in text
    assert "rtsp://10.0.0.5:554/live?user=admin&password=***&ch=1" in text
    assert "hush" not in text


def test_too_many_zones_name_the_limit(site):
    zones = tuple(Zone(name=f"z{number}", points=((0, 0), (1, 0), (1, 1))) for number in range(33))
    with pytest.raises(BadInput, match="the number of zones must be at most 32"):
        site.client.sources.add("nobody", "gate", "/v.mp4", settings=SettingsChange(zones=zones), later=True)


def test_import_adds_every_row_or_none(site, tmp_path):
    one, two = Camera(site, "dock-1"), Camera(site, "dock-2")
    sheet = tmp_path / "Docks.CSV"
    rows = [
        "Device;Workload;URL;Threshold",
        "dock-1;dock;rtsp://a/1;0,5",
        "dock-1;dock;rtsp://a/2;",
        "dock-2;dock;/v.mp4",
    ]
    sheet.write_text("\n".join([*rows, "dokc-3;dock;rtsp://a/3"]))
    with pytest.raises(NotFound, match=r'Docks\.CSV, line 5: selector "dokc-3" matches no device'):
        site.client.sources.import_csv(sheet)
    assert site.client.sources.list(workload="dock") == []
    sheet.write_text("\n".join(rows))
    assert len(site.edgeward("source", "import", sheet, "--json").json) == 3
    assert len(site.client.sources.import_csv(sheet)) == 3
    assert {name: each.settings.threshold for name, each in one.sources().items()} == {"camera": 0.5, "camera-2": None}
    assert list(two.sources()) == ["v"]


def test_state_shows_in_devices_and_frames_in_metrics(site):
    yard = Camera(site, "yard")
    site.client.sources.add("yard", "yard", "rtsp://10.0.0.9/a")
    yard.report_sources("down", "no answer")
    assert "yard/camera:down" in site.edgeward("devices", "yard").stdout
    counts = [SourceSample(name="camera", workload="yard", frames=frames, dropped=7) for frames in (100, 200)]
    yard.record(*(Sample(seconds=10, sources=(one,)) for one in counts))
    assert site.edgeward("metrics", "yard").stdout.splitlines()[-1].split()[:5] == [
        "yard",
        "yard",
        "camera",
        "15",
        "14",
    ]
    site.client.sources.set("yard", "yard", url="rtsp://10.0.0.10/a")
    assert yard.entry().sources[0].state == "pending"


def test_results_are_stored_once_and_in_order_and_a_gap_is_told(site):
    gate = Camera(site, "gate")
    frames = [frame("gate", number) for number in range(8)]
    assert [gate.send(frames[:3], 1), gate.send(frames[:3], 1), gate.send(frames[1:5], 2)] == [3, 3, 5]
    assert gate.send(frames[7:], 8) == 8
    assert gate.send(frames[:2], 1) == 8
    assert [one.frame for one in islice(site.client.watch("gate", stored=True), 6)] == [0, 1, 2, 3, 4, 7]
    assert "of 2 frames were lost" in site.client.events(device="gate")[-1].message


def test_watch_follows_a_camera_from_now_and_shows_a_finished_video_whole(site, monkeypatch):
    monkeypatch.setattr(results, "QUIET_S", 0.1)
    shop = Camera(site, "shop")
    site.client.sources.add("shop", "shop", "/srv/clip.mp4")
    site.client.sources.add("shop", "shop", "rtsp://10.0.0.9/a")
    shop.send([frame("shop", 0), *(frame("shop", n, source="clip", version="0") for n in range(3))])
    for first in range(0, 1200, 400):
        shop.send(frame("shop", n, source="clip") for n in range(first, first + 400))
    following = site.client.watch("shop")
    shop.send([frame("shop", 1)])
    expected = [*(("clip", n) for n in range(1200)), ("camera", 1)]
    assert [(one.source, one.frame) for one in islice(following, 1201)] == expected

    site.client.sources.remove("shop", "shop", "camera")
    shop.report_sources("ended")
    assert len(list(site.client.watch("shop"))) == 1200
    [first, _] = site.edgeward("watch", "shop", "--count", "2", "--json").json
    assert (first["device"], first["version"], first["results"][0]["box"]) == ("shop", "1", [1, 2, 3, 4])


def test_watch_says_why_nothing_comes(site, monkeypatch):
    monkeypatch.setattr(results, "QUIET_S", 0.0)
    dark = Camera(site, "dark")
    site.client.sources.add("dark", "dark", "rtsp://10.0.0.9/a")
    dark.report_sources("down", "no answer")
    with pytest.raises(EdgewardError, match="camera on dark is down: no answer"):
        list(site.client.watch("dark", timeout_s=0.5))
    assert site.edgeward("watch", "dark", "--count", "1", "--timeout", "0.1", "--json", status=1).json == []
    with pytest.raises(NotFound, match='did you mean "dark"'):
        site.client.watch("drak")


def test_json_lines_hold_only_frames_when_the_time_runs_out(site):
    Camera(site, "lines").send([frame("lines", 0), frame("lines", 1)])
    command = [sys.executable, "-m", "edgeward", "watch", "lines", "--stored", "--json", "--timeout", "0.3"]
    outcome = subprocess.run(
        command, env=os.environ | {"EDGEWARD_HOME": str(site.home)}, capture_output=True, text=True
    )
    assert outcome.returncode == 1
    assert [json.loads(line)["frame"] for line in outcome.stdout.splitlines()] == [0, 1]
    assert "the time ran out" in outcome.stderr


@contextmanager
def stock_client(access, client_id="", **options):
    """paho as its manual shows it."""
    client = MqttClient(CallbackAPIVersion.VERSION2, client_id, reconnect_on_failure=False, **options)
    client.tls_set(access.ca, access.certificate, access.key)
    client.inbox, answers, client.gone = queue.Queue(), queue.Queue(), threading.Event()
    client.on_message = lambda _client, _data, message: client.inbox.put((message.topic, json.loads(message.payload)))
    client.on_subscribe = lambda _client, _data, _id, codes, _properties: answers.put(not codes[0].is_failure)
    client.on_disconnect = lambda *_: client.gone.set()
    client.may_read = lambda topic: client.subscribe(topic, qos=1) and answers.get(timeout=180)
    client.connect(access.host, access.port)
    client.loop_start()
    try:
        yield client
    finally:
        client.disconnect()
        client.loop_stop()


def test_consumer_reads_its_workload_and_nothing_else_until_it_is_removed(site, tmp_path):
    till = Camera(site, "till")
    access = site.client.consumers.create("app", tmp_path / "app", workload="till")
    everything = site.client.consumers.create("archive", tmp_path / "archive")
    with pytest.raises(Conflict, match="exists already"):
        site.client.consumers.create("app", tmp_path / "again")
    assert list((tmp_path / "again").iterdir()) == []
    assert [one["workload"] for one in site.edgeward("consumer", "list", "--json").json] == ["till", None]
    with stock_client(access, till.id, clean_session=False) as app, stock_client(everything) as archive:
        others = ["#", "edgeward/v1/+/till/+", topics.results(), topics.results("till2"), topics.down(till.id)]
        assert [topic for topic in others if app.may_read(topic)] == []
        assert not archive.may_read(topics.ALL_UP)
        assert app.may_read(access.topic)
        assert archive.may_read(everything.topic)
        app.publish(topics.results("till", till.id), b"{}", qos=1).wait_for_publish(30)
        till.send([frame("till2", 0), frame("till", 0)])
        till.send([frame("till", 0), frame("till", 1)], 2)
        for number in (0, 1):
            topic, message = app.inbox.get(timeout=180)
            assert (topic, message["device"]) == (f"edgeward/v1/results/till/{till.id}", "till")
            assert [one["frame"] for one in message["frames"]] == [number]
        workloads = [archive.inbox.get(timeout=180)[1]["frames"][0]["workload"] for _ in range(3)]
        assert sorted(workloads) == ["till", "till", "till2"]
        site.client.consumers.remove("app")
        assert app.gone.wait(180)
        assert not archive.gone.is_set()
    site.client.consumers.create("app", tmp_path / "new", workload="till")
    with stock_client(access) as app:
        assert app.gone.wait(180)


def test_consumer_that_stops_reading_holds_nobody_up_and_misses_nothing(site, tmp_path):
    crowd = Camera(site, "crowd")
    access = site.client.consumers.create("slow", tmp_path, workload="crowd")
    with stock_client(access) as slow, stock_client(access) as quick:
        assert slow.may_read(access.topic)
        assert quick.may_read(access.topic)
        wake, note = threading.Event(), slow.on_message
        slow.on_message = lambda *given: wake.wait(60) and note(*given)
        for number in range(40):
            crowd.send([frame("crowd", number, people=3500)])
            assert quick.inbox.get(timeout=180)[1]["frames"][0]["frame"] == number
        wake.set()
        assert [slow.inbox.get(timeout=180)[1]["frames"][0]["frame"] for _ in range(40)] == list(range(40))
        assert not quick.gone.is_set()


def test_consumer_cannot_renew_its_certificate_into_a_device(site, tmp_path):
    access, api = site.client.consumers.create("renewing", tmp_path), site.client.api
    pem = Path(access.certificate).read_text()
    own = x509.load_pem_x509_certificate(pem.encode()).subject.rfc4514_string().removeprefix("CN=")
    challenge = api.connection.call("POST", "/v1/renewals/challenges", None, Challenge).challenge
    message = renewal_message(site.client.whoami().fleet, own, challenge)
    signature = read_tls_key(Path(access.key)).sign(message, ec.ECDSA(hashes.SHA256()))
    with pytest.raises(Unauthenticated):
        api.post(Enrolled, Renewal(id=own, challenge=challenge, signature=signature, certificate=pem), "renewals")


def test_watch_and_consumers_outlast_a_restart_of_the_controller(site, tmp_path):
    quay, notes = Camera(site, "quay"), queue.Queue()
    site.client.sources.add("quay", "quay", "rtsp://10.0.0.9/a")
    access = site.client.consumers.create("lasting", tmp_path, workload="quay")
    following = site.client.watch("quay", note=notes.put, timeout_s=60)
    quay.send([frame("quay", 0)])
    site.controller.stop()
    with ThreadPoolExecutor() as pool:
        seen = pool.submit(lambda: [one.frame for one in islice(following, 2)])
        assert "cannot reach" in notes.get(timeout=180)
        site.controller.start()
        with stock_client(access) as app:
            assert app.may_read(access.topic)
            quay.connect().send([frame("quay", 0), frame("quay", 1)], 1)
            assert [one["frame"] for one in app.inbox.get(timeout=180)[1]["frames"]] == [1]
        assert seen.result() == [0, 1]
