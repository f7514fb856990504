"""Against a real controller. Each test first prunes the fleet to a bare file, and nothing is sent to a camera."""

import json
import os
import pty
import random
import subprocess
import sys
from contextlib import suppress
from unittest.mock import patch

import pytest
from msgspec.structs import replace

from edgeward import ApplyFailed, BadInput, Client, RuleChange, SettingsChange, Unreachable, Waiting, Zone
from edgeward.api import Api
from edgeward.deployments.local_build import BuildOptions
from edgeward_protocol.api.devices import DeviceChange
from edgeward_protocol.api.fleet_files import HeldUrl, HeldUrls
from edgeward_protocol.capabilities import Cpu
from edgeward_protocol.mqtt.desired import METERED
from edgeward_protocol.mqtt.sources import SourceReport
from tests import models
from tests.fleet.conftest import closed_port  # noqa: F401
from tests.fleet.scripted import Scripted
from tests.fleet.site import Site, until

pytestmark = pytest.mark.slow

POLES = ("pole-1", "pole-2", "pole-3")
NOTHING = "deployment = []\nsource = []\nalert = []\nwebhook = []\n"
PASSWORD = "hunter2 @x"


def devices(*sites):
    return "".join(
        f'[[device]]\nname = "{name}"\nlabels = {{ site = "{site}" }}\n'
        for name, site in zip(POLES, sites, strict=True)
    )


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("applying"), {"ryzen": 1}) as site:
        site.poles = {name: Scripted(site, name).connect() for name in POLES}
        for version in (1, 2, 3):
            models.affine(site.folder / f"{version}.onnx", factor=version)
        yield site


@pytest.fixture
def site(running, monkeypatch, closed_port):  # noqa: F811
    def apply(text, **options):
        running.file.write_text(text.replace("HOST", f"127.0.0.1:{closed_port}"))
        return running.client.apply(running.file, **options)

    monkeypatch.setenv("PASSWORD", PASSWORD)
    running.file, running.apply = running.folder / "fleet.toml", apply
    apply(NOTHING + devices("a", "a", "a"), prune=True)
    return running


def deployment(name, version, to, more=""):
    return f'[[deployment]]\nbundle = "{version}.onnx"\nname = "{name}"\nversion = "{version}"\nto = "{to}"\n{more}\n'


def source(to, url="rtsp://admin:${PASSWORD}@HOST/1", more=""):
    return f'[[source]]\nworkload = "gate"\nto = "{to}"\nurl = "{url}"\n{more}\n'


def zone(name):
    return f'[[source.zone]]\nname = "{name}"\npoints = [[0, 0], [0.5, 0.5]]\n'


def everything(name):
    return (
        devices("berlin", "berlin", "paris")
        + '[[device]]\nname = "pole-9"\nserial = "X9"\nlabels = { site = "berlin" }\n'
        + '[[intervals]]\nto = "site=paris"\ntelemetry = "1m"\n'
        + deployment(name, 1, "site=berlin", 'soak = "10m"')
        + source("site=berlin", more="threshold = 0.4\n" + zone("door"))
        + '[[alert]]\nname = "warm"\nkind = "hot"\nthreshold = 70\n'
        + '[[webhook]]\nname = "pager"\nurl = "http://HOST/${PASSWORD_IN_PATH}"\n'
    )


def titles(applied):
    return [f"{one.action} {one.kind} {one.name}".strip() for one in applied.changes]


def targets(site, name):
    return {one.name: one.target for one in site.client.status(name).devices if one.target}


def test_a_dry_run_changes_nothing_and_a_second_run_finds_nothing(site, monkeypatch):
    monkeypatch.setenv("PASSWORD_IN_PATH", "hunter2")
    site.client.change_devices(DeviceChange(selector="pole-3", telemetry_s=10))
    before = site.client.describe()
    planned = site.apply(everything("first"), dry_run=True)
    assert site.client.describe() == before
    assert titles(planned) == [
        "add bundle first:1",
        *(f"change device {name}" for name in POLES),
        "add device pole-9",
        "change intervals",
        "add deployment first:1",
        "add source gate/camera",
        "add alert warm",
        "add webhook pager",
    ]
    assert planned.changes[4].details == ('+ serial = "X9"', '+ labels.site = "berlin"')
    assert "hunter2" not in repr(planned)
    applied = site.apply(everything("first"))
    assert (applied.changes, applied.done, list(applied.webhook_secrets)) == (planned.changes, 10, ["pager"])
    assert targets(site, "first") == {"pole-1": "1", "pole-2": "1"}
    assert site.client.status("first").rollout.policy.soak_s == 600
    (camera,) = until(lambda: site.poles["pole-1"].desired.sources)
    assert (PASSWORD in camera.url, camera.settings.threshold, camera.settings.zones[0].name) == (True, 0.4, "door")
    assert site.client.devices("pole-3")[0].intervals.telemetry_s == 60
    assert not site.apply(everything("first"), prune=True).drifted

    monkeypatch.setenv("PASSWORD", "another")
    monkeypatch.setenv("PASSWORD_IN_PATH", "another")
    rotated = site.apply(everything("first"))
    assert [one.details for one in rotated.changes] == [("~ the secret in its URL",), ("~ its URL",)]
    until(lambda: ":another@" in site.poles["pole-1"].desired.sources[0].url)

    monkeypatch.delenv("PASSWORD")
    with Client(token=site.client.create_token("viewer").token) as viewer:
        assert not viewer.apply(site.file, dry_run=True, secrets=False).drifted
        with pytest.raises(BadInput, match="needs operator"):
            viewer.api.post(list[bool], HeldUrls(()), "drafts", "urls")
    with Client(token=site.client.create_token("operator").token) as operator, pytest.raises(BadInput, match="admin"):
        operator.api.post(list[bool], HeldUrls((HeldUrl(name="pager", url="guess"),)), "drafts", "urls")


def test_a_later_entry_of_intervals_wins_over_the_metered_mode(site):
    text = '[[intervals]]\nto = "pole-1,pole-2"\nmetered = true\n[[intervals]]\nto = "pole-2"\nheartbeat = "1h"\n'
    site.apply(text := text + 'results = "none"')
    assert [one.intervals for one in site.client.devices("pole-1,pole-2")] == [
        METERED,
        replace(METERED, heartbeat_s=3600, offline_s=10805, results="none"),
    ]
    assert not site.apply(site.client.describe()).changes
    assert not site.apply(text).changes


def test_a_variable_in_a_cameras_path_is_not_shown_either(site, monkeypatch):
    monkeypatch.setenv("PASSWORD", "hunter2")
    text = source("pole-1", "rtsps://HOST/${PASSWORD}")
    added = site.apply(text)
    assert not site.apply(text, dry_run=True, secrets=False).drifted
    monkeypatch.setenv("PASSWORD", "hunter3")
    changed = site.apply(text)
    assert titles(changed) == ["change source gate/camera"]
    assert "hunter" not in repr((added, changed))


def test_shortcuts_converge_and_the_secret_of_a_sub_stream_is_compared_but_not_shown(site, monkeypatch):
    keys = 'detect_every = 3\nregion = [0, 0, 960, 540]\npixels = "1920x1080"\ntiles = "3x2"\n'
    text = source("site=a", more=keys + 'sub_stream = "rtsp://HOST/2?token=${TOKEN}"')
    monkeypatch.setenv("TOKEN", "hunter3")
    added = site.apply(text)
    chosen = until(lambda: site.poles["pole-1"].desired.sources)[0].settings
    assert (chosen.detect_every, chosen.region, chosen.tiles) == (3, (0, 0, 0.5, 0.5), (3, 2))
    assert chosen.sub_stream == "/2?token=hunter3"
    assert not site.apply(text).drifted
    described = site.client.describe()
    assert 'sub_stream = "/2?token=${PASSWORD_GATE_CAMERA_SUB}"' in described
    assert not site.apply(described, dry_run=True, secrets=False).drifted

    monkeypatch.setenv("TOKEN", "hunter4")
    assert [one.details for one in site.apply(text).changes] == [("~ the secret in its sub-stream",)]
    moved = site.apply(text.replace("?token=", "/"))
    assert "hunter" not in repr((added, described, moved))
    with pytest.raises(BadInput, match=r"source 1: it has the region .* no zone"):
        site.apply(source("site=a", more='region = "zones"'), dry_run=True)


def test_device_that_cannot_carry_its_cameras_is_warned_of(site, monkeypatch):
    assert site.apply(source("site=a")).overloaded == ()
    pole = site.poles["pole-1"]
    capabilities = replace(pole.identity.capabilities, cpu=Cpu(cores=1))
    monkeypatch.setattr(pole, "identity", replace(pole.identity, capabilities=capabilities))
    pole.report(sources=(SourceReport(name="camera", workload="gate", url="", state="running", fps=25, decode_ms=40),))
    until(lambda: site.client.sources.capacity("pole-1")[0].verdict == "overloaded")
    site.file.write_text(site.file.read_text() + "max_fps = 10")
    said = site.edgeward("apply", site.file).stderr
    assert "warning: 1 device cannot carry its cameras:\n  pole-1: 1 camera needs at least 1.0 cores" in said


def test_nothing_is_removed_without_prune(site):
    kept = devices("a", "a", "b") + deployment("kept", 1, "site=a") + source("site=a", more=zone("door"))
    site.apply(kept)
    site.client.label("pole-1", {"by": "hand"})
    site.client.deploy("kept:1", to="pole-3")
    site.client.sources.add("pole-3", "gate", "/video.mp4", name="camera")
    bay = Zone(name="bay", points=((0, 0), (1, 0), (1, 1)))
    site.client.sources.set("pole-1", "gate", settings=SettingsChange(zones=(bay,), threshold=0.9))
    site.client.alerts.set_rule(RuleChange(name="hot", threshold=50))
    applied = site.apply(kept)
    assert [(one.details, one.devices) for one in applied.changes] == [(("- threshold = 0.9",), ("pole-1",))]
    assert sum("kept without --prune" in note for note in applied.notes) == 4
    assert [one.name for one in site.client.sources.list("pole-1")[0].settings.zones] == ["door", "bay"]
    pruned = site.apply(kept, prune=True)
    assert [(one.name, one.devices, bool(one.loss)) for one in pruned.changes] == [
        ("label by", ("pole-1",), True),
        ("gate/camera", ("pole-1",), True),
        ("kept", ("pole-3",), True),
        ("gate/camera", ("pole-3",), True),
    ]
    assert targets(site, "kept") == {"pole-1": "1", "pole-2": "1"}
    assert [(one.device, len(one.settings.zones)) for one in site.client.sources.list()] == [
        ("pole-1", 1),
        ("pole-2", 1),
    ]
    assert titles(site.apply("alert = []", prune=True)) == ["remove alert hot"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (deployment("late", 1, "site=berlni"), 'did you mean "berlin"'),
        (deployment("late", 1, "all", 'window = "at night"'), 'deployment 1 .*window "at night"'),
        (deployment("late", 1, "all") + deployment("late", 2, "pole-2"), '"pole-2", and so does deployment 1'),
        (deployment("late", 1, "pole-1") + deployment("late", 2, "pole-2").replace('"2"', '"1"'), "other content"),
        ('[[deployment]]\nbundle = "late:7"\nto = "all"', "deployment 1 .*late"),
        (source("pole-1,pole-22"), 'no device "pole-22"; did you mean "pole-2"'),
        (source("all", more=zone("a") + zone("a")), 'source 1: two zones are called "a"'),
        ('[[device]]\nname = "pole-7"', "give its serial or mac"),
        ('[[intervals]]\nto = "all"\nheartbeat = "1m"\noffline = "1m"', "two heartbeats"),
        ('[[alert]]\nname = "disk"\nthreshold = 120', 'alert "disk": threshold is 120'),
        ('[[alert]]\nname = "yard"\nworkload = "w"\nzone = "yard"', 'alert "yard": .* either above or below'),
        ('[[webhook]]\nname = "a"\nurl = "pager"', 'webhook "a": the webhook\'s URL is not valid'),
    ],
)
def test_invalid_entry_prevents_every_change(site, fault, message):
    before = site.client.describe(), site.client.bundles.pushed()
    with pytest.raises(BadInput, match=message):
        site.apply(devices("berlin", "berlin", "berlin") + fault)
    assert (site.client.describe(), site.client.bundles.pushed()) == before


def test_rule_on_scenes_is_exported_and_loses_the_keys_that_its_entry_loses(site):
    rule = '[[alert]]\nname = "yard"\nworkload = "w"\n'
    site.apply(rule + 'zone = "yard"\nlabel = "person"\nabove = 0\nduring = "22:00-06:00 Europe/Berlin"\n')
    assert "above = 0" in site.client.describe()
    assert not site.apply(site.client.describe()).changes
    site.apply(quiet := rule + 'line = "door"\nbelow = 1\nhold = "30m"\n')
    assert not site.apply(quiet).changes


@pytest.mark.parametrize("lost", ["request", "answer"])
def test_a_failure_half_way_says_how_far_it_got_and_a_rerun_finishes(site, lost):
    def post(self, kind, body, *parts):
        answer = real(self, kind, body, *parts) if parts != ("deployments",) or lost == "answer" else None
        if parts == ("deployments",):
            raise Unreachable("the line is down")
        return answer

    real, text = Api.post, devices("b", "a", "a") + deployment(lost, 1, "site=b") + source("site=b")
    with patch.object(Api, "post", post), pytest.raises(ApplyFailed, match="line is down\n2 of 4 changes") as caught:
        site.apply(text)
    assert site.apply(text).changes == caught.value.applied.changes[2 + (lost == "answer") :]
    assert len(site.client.history(lost)) == 1


def test_a_rollback_is_not_undone_unasked_and_an_aborted_rollout_is_drift(site):
    pole = site.poles["pole-1"]
    site.apply(deployment("back", 1, "pole-1"))
    pole.answer("back")
    until(lambda: site.states("back") == {"pole-1": ("running", "1")})
    site.apply(text := deployment("back", 2, "pole-1"))
    site.client.rollback("back")
    assert site.apply(text).changes[0].loss.startswith("undoes the rollback by")
    site.client.steer("back", "abort")
    again = site.apply(text)
    assert (again.changes, again.drifted) == ((), True)
    assert "back:2 was aborted" in again.problems[0]
    with pytest.raises(ApplyFailed, match="back:2"):
        site.apply(text, wait=Waiting(timeout_s=0))
    pole.report()


def test_the_commands_wait_find_drift_and_ask_before_a_loss(site):
    site.file.write_text(deployment("served", 2, "ryzen-1", "autotune = false"))
    assert "+ deployment served:2 to ryzen-1" in site.edgeward("apply", site.file, "--check", status=1).stdout
    done = site.edgeward("apply", site.file, "--wait", "--json").json
    assert (done["done"], done["deployments"][0]["devices"][0]["state"]) == (2, "running")
    assert site.factor("ryzen-1", "served") == 2
    site.edgeward("describe", site.folder / "today.toml")
    assert site.edgeward("apply", site.folder / "today.toml", "--check", "--prune").stdout.endswith(
        "Nothing to change.\n"
    )

    site.file.write_text("deployment = []")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"n\n")
    command = [sys.executable, "-m", "edgeward", "apply", site.file, "--prune"]
    environment = os.environ | {"EDGEWARD_HOME": str(site.home)}
    asked = subprocess.run(command, stdin=terminal, env=environment, capture_output=True, text=True, check=False)
    os.close(keyboard)
    os.close(terminal)
    assert (asked.returncode, "destructive, on 1 device (ryzen-1)" in asked.stderr) == (1, True)
    assert targets(site, "served") == {"ryzen-1": "2"}


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_webhook_secret_is_printed_when_the_wait_is_interrupted(site, flags):
    site.file.write_text(deployment("slow", 1, "pole-3") + '[[webhook]]\nname = "pager"\nurl = "http://127.0.0.1:9/"')
    command = [sys.executable, "-m", "edgeward", "apply", site.file, "--wait", *flags]
    environment = os.environ | {"EDGEWARD_HOME": str(site.home)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment, text=True, **pipes) as waiting:
        try:
            progress = waiting.stderr.readline()
        finally:
            waiting.terminate()
        told = waiting.communicate()[0]
    assert "pending" in progress
    assert "whsec_" in (json.loads(told)["webhook_secrets"]["pager"] if flags else told)


@pytest.mark.parametrize("seed", range(int(os.environ.get("EDGEWARD_APPLY_SEEDS", "2"))))
def test_any_file_converges_in_one_run_over_manual_changes_and_so_does_its_export(site, seed):
    chance, client, name = random.Random(seed), site.client, f"any-{seed}"
    splits = [["name=pole-*"], ["site=a", "site=b"], ["site=a"], ["pole-1,pole-2", "pole-3"], ["pole-2"], []]
    for version in (1, 2):
        client.bundles.push(site.folder / f"{version}.onnx", BuildOptions(name, str(version)))
    for _ in range(4):
        for _ in range(chance.randrange(4)):
            to = chance.choice([*POLES, "site=a", "site=b", "name=pole-*"])
            with suppress(BadInput):
                chance.choice(HAND_WORK)(client, name, to, chance)
        # After a rollback of some, the description promises later devices what those of today have.
        described = site.apply(client.describe(), dry_run=True, secrets=False).changes
        assert all("devices that come to match" in one.details[0] for one in described)
        sites = dict(zip(POLES, chance.choices("ab", k=3), strict=True))
        versions = {to: chance.choice("12") for to in chance.choice(splits)}
        cameras = {to: (f"/{chance.choice('xy')}.mp4", chance.choice(["p", "q"])) for to in chance.choice(splits)}
        text = "deployment = []\n" * (not versions) + "source = []\n" * (not cameras) + devices(*sites.values())
        text += "".join(deployment(name, version, to, "later = true") for to, version in versions.items())
        text += "".join(source(to, url, "later = true\n" + zone(shape)) for to, (url, shape) in cameras.items())
        for prune in (False, True)[chance.randrange(2) :]:
            site.apply(text, prune=prune)
            assert site.apply(text, prune=prune, dry_run=True).changes == ()

        def spread(by_selector):
            return {one.name: value for to, value in by_selector.items() for one in client.devices(to)}

        assert (targets(site, name) if name in client.workloads() else {}) == spread(versions)
        found = [one for one in client.sources.list() if one.device]
        assert {one.device: (one.url, *(z.name for z in one.settings.zones)) for one in found} == spread(cameras)


HAND_WORK = [
    lambda client, name, to, chance: client.deploy(f"{name}:{chance.choice('12')}", to=to),
    lambda client, name, to, chance: client.rollback(name, version=chance.choice("12"), only=to),
    lambda client, name, to, chance: client.remove(name, only=to),
    lambda client, name, to, chance: client.label(to, {chance.choice(["site", "row"]): chance.choice("ab")}),
    lambda client, name, to, chance: client.sources.add(to, "gate", "/z.mp4", name=chance.choice(["camera", "side"])),
    lambda client, name, to, chance: client.sources.set(to, "gate", settings=SettingsChange(motion=chance.random())),
    lambda client, name, to, chance: client.sources.remove(to, "gate", "camera"),
]
