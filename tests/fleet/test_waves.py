"""Rollouts through the real controller, with devices whose answers the test writes."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from msgspec import Raw, structs

from edgeward import DeploymentFailed, Policy, Waiting
from edgeward_protocol.histogram import Histogram
from edgeward_protocol.mqtt.records import Batch, Record, Sample, WorkloadSample
from edgeward_protocol.mqtt.sources import SourceReport, SourceSample
from edgeward_protocol.mqtt.topics import Up
from edgeward_protocol.wire import encode
from tests import models
from tests.fleet.scripted import Scripted
from tests.fleet.site import Site, until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("waves")) as site:
        yield site


class Group:
    """Devices and a workload of one test."""

    def __init__(self, site, name, folder):
        self.site, self.name, self.folder, self.devices = site, name, folder, {}

    def add(self, count, kind="ryzen", scripted=Scripted):
        names = [f"{self.name}-{len(self.devices) + n}" for n in range(count)]
        added = [scripted(self.site, name, kind=kind, labels={"group": self.name}).connect() for name in names]
        self.devices |= dict(zip(names, added, strict=True))
        return added

    def deploy(self, version, to=None, waves="100%", **policy):
        model = models.affine(self.folder / "m.onnx", version)
        return self.site.deploy(
            model,
            self.name,
            str(version),
            to=to or f"group={self.name}",
            policy=Policy(waves=waves, **policy),
            wait=False,
        )

    def status(self):
        return self.site.client.status(self.name)

    def sent(self):
        return [self.devices[one.name] for one in self.status().devices if one.reason == "sent"]

    def answer_wave(self, size, state="running"):
        wave = until(lambda: len(sent := self.sent()) == size and sent)
        for device in wave:
            self.answer(device, state)
        return wave

    def answer(self, device, state="running"):
        device.last_order = device.answer(self.name, state, after=getattr(device, "last_order", None))
        until(lambda: self.site.standing(self.name, device.name).reason != "sent")

    def states(self):
        return sorted(self.site.states(self.name).values(), key=str)

    def sample(self, device, number, *, errors=0, calls=10, objects=None, seconds=1):
        """With `objects`, the device has a camera that saw so many in each of its frames."""
        counts = WorkloadSample(
            name=self.name,
            version=device.serving.version,
            variant="portable",
            latency=Histogram.of({200: calls} if calls else {}),
            errors=errors,
        )
        scores = (*[0] * 8, calls * (objects or 0), 0)
        camera = SourceSample(name="door", workload=self.name, frames=calls, confidence=scores)
        sample = Sample(seconds=seconds, workloads=(counts,), sources=() if objects is None else (camera,))
        record = Record(sequence=number, uptime_s=1, time=0, body=Raw(encode(sample)))
        device.say(Up.RECORDS, Batch(session=device.session, stream="run", uptime_s=1, records=(record,)))
        until(lambda: device.receipts.get(timeout=180).sequence >= number)


@pytest.fixture
def group(site, request, tmp_path):
    return Group(site, request.node.name[5:45], tmp_path)


def test_large_fleet_goes_in_waves_whose_first_covers_every_kind_of_hardware(group):
    group.add(20)
    group.add(1, kind="radeon")
    assert group.deploy(1, waves=None).rollout.waves == 3
    assert sum("a later wave" in one.reason for one in group.status().devices) == 19
    first_wave = [*group.answer_wave(1), *group.answer_wave(1)]
    assert sorted(one.identity.capabilities.kind for one in first_wave) == ["radeon", "ryzen"]
    group.answer_wave(1)
    group.answer_wave(18)
    until(lambda: group.status().rollout.state == "done")


def test_failure_budget_halts_and_returns_the_earlier_waves(group, site):
    group.add(4)
    group.deploy(1)
    group.answer_wave(4)
    group.deploy(2, waves="1,2,100%", max_failures=0)
    (first,) = group.answer_wave(1)
    group.answer_wave(1, "rejected")
    until(lambda: group.status().rollout.state == "halted")
    group.answer(first)
    with pytest.raises(DeploymentFailed, match="halted: 1 failed in wave 2, and the budget is 0"):
        site.client.wait(group.name)
    assert group.states() == [("pending", "1"), ("pending", "1"), ("rejected", "1"), ("rolled-back", "1")]

    (late,) = group.add(1)
    group.answer(late)
    assert late.serving.version == "1"
    assert group.deploy(3, waves=None).rollout.policy == Policy(waves="1,2,100%", max_failures=0)


def test_soak_needs_telemetry_and_errors_in_it_halt_the_rollout(group):
    group.add(3)
    group.deploy(1, waves="1,2,3", soak_s=0.01)
    (first,) = group.answer_wave(1)
    until(lambda: group.status().rollout.reason == "waits for telemetry")
    group.sample(first, 1)
    group.answer_wave(1)
    group.sample(first, 2, errors=10)
    until(lambda: group.status().rollout.state == "halted")
    assert "10 of 30 inferences failed" in group.status().rollout.reason


def test_version_that_fails_on_the_first_device_of_a_small_fleet_reaches_no_other(group, site):
    group.add(1)
    group.add(1, kind="radeon")
    group.add(1, kind="kv260")
    group.deploy(1, waves=None)
    group.answer_wave(1, "rejected")
    until(lambda: group.status().rollout.state == "halted")
    assert [device.order(group.name) is not None for device in group.devices.values()].count(True) == 1


@pytest.mark.parametrize("state", ["rejected", "incompatible"])
def test_only_device_says_no_and_history_says_failed(site, tmp_path, state):
    group = Group(site, f"only-{state}", tmp_path)
    group.add(1)
    group.deploy(1, waves=None)
    group.answer_wave(1, state)
    until(lambda: site.client.history(group.name)[-1].state == "failed")
    assert any("has failed: no device runs it" in one.message for one in site.client.events(workload=group.name))


def test_production_inherits_its_own_policy_and_not_the_labs(group):
    production, lab = group.add(2)
    group.deploy(1, to=production.name, waves=None, soak_s=600)
    group.deploy(2, to=lab.name, max_failures=9, allow_change=True)
    assert group.deploy(2, to=production.name, waves=None).rollout.policy == Policy(soak_s=600)
    assert group.deploy(3, to=lab.name, waves=None).rollout.policy == Policy(waves="100%", max_failures=9)


def test_soak_without_inferences_passes_only_when_promoted(group, site):
    group.add(2)
    group.deploy(1, waves="1,2", soak_s=0.01)
    assert "nothing to promote" in site.edgeward("rollout", "promote", group.name, status=2).stderr
    (first,) = group.answer_wave(1)
    group.sample(first, 1, calls=0)
    until(lambda: group.status().rollout.reason.startswith(("waits for telemetry", "inconclusive")))
    site.edgeward("rollout", "promote", group.name)
    group.answer_wave(1)


def with_camera(group, **report):
    class WithCamera(Scripted):
        def say(self, subject, message):
            sources = (SourceReport(name="door", workload=group.name, url="/door", **report),)
            super().say(subject, structs.replace(message, sources=sources) if subject is Up.REPORT else message)

    return WithCamera


def state_once_judged(group):
    """Resuming a rollout judges its gate at once."""
    for action in ("pause", "resume"):
        group.site.edgeward("rollout", action, group.name)
    return group.status().rollout.state


def test_gate_does_not_wait_for_a_camera_that_is_off(group):
    group.add(1, scripted=with_camera(group, state="down"))
    group.deploy(1)
    group.sample(*group.answer_wave(1), 1, calls=0)
    until(lambda: group.status().rollout.state == "done")


def test_gate_waits_for_the_errors_of_a_model_that_brought_its_camera_down(group):
    group.add(1, scripted=with_camera(group, state="down", is_model_failing=True))
    group.deploy(1)
    (device,) = group.answer_wave(1)
    group.sample(device, 1, calls=0)
    assert state_once_judged(group) == "rolling"
    group.sample(device, 2, calls=0, errors=1)
    until(lambda: group.status().rollout.state == "halted")


def test_gate_does_not_pass_a_device_that_restarts_its_worker_before_its_first_sample(group):
    group.add(1, scripted=with_camera(group, state="running"))
    group.deploy(1)
    (device,) = group.answer_wave(1)
    until(lambda: group.status().rollout.reason == "waits for telemetry")
    device.answer(group.name, "proving")
    until(lambda: group.states()[0][0] == "proving")
    assert state_once_judged(group) == "rolling"
    device.answer(group.name, "running")
    until(lambda: group.states()[0][0] == "running")
    group.sample(device, 1, objects=1)
    until(lambda: group.status().rollout.state == "done")


def test_cameras_that_go_blind_while_the_others_see_halt_the_rollout(group, site):
    cameras = group.add(4, scripted=with_camera(group, state="running"))
    group.deploy(1)
    for device in group.answer_wave(4):
        group.sample(device, 1, objects=2, calls=500, seconds=100)
    until(lambda: group.status().rollout.state == "done")
    group.deploy(2, waves="2,100%", soak_s=3600)
    updated = group.answer_wave(2)
    for device in sorted(cameras, key=updated.__contains__):
        group.sample(device, 2, objects=0 if device in updated else 2, calls=1000, seconds=200)
    rollout = until(lambda: (found := group.status().rollout).state == "halted" and found)
    assert "2 of 2 updated cameras changed" in rollout.reason
    assert "sees 0.00 objects a frame and saw 2.00, while cameras not yet updated see 100%" in rollout.reason
    assert re.search(r"not updated +2 +now +2000 +2 +0.85 +0", site.edgeward("status", group.name).stdout)
    by_version = site.edgeward("metrics", f"group={group.name}", "--by-version", "--json").json["series"]
    assert {one["version"]: one["total"]["objects_per_frame"] for one in by_version} == {"1": 2, "2": 0}


def test_pause_holds_the_next_wave_and_abort_returns_the_first(group, site):
    group.add(3)
    group.deploy(1)
    group.answer_wave(3)
    group.deploy(2, waves="1,2,3")
    site.edgeward("rollout", "pause", group.name)
    (first,) = group.answer_wave(1)
    assert [one.reason for one in group.status().devices].count("the rollout is paused") == 2
    site.edgeward("rollout", "resume", group.name)
    (second,) = group.sent()
    second.last_order = until(lambda: second.order(group.name) != second.last_order and second.order(group.name))
    site.edgeward("rollout", "abort", group.name)
    for device in (first, second):
        group.answer(device)
    until(lambda: group.states() == [("pending", "1"), ("rolled-back", "1"), ("rolled-back", "1")])
    assert "nothing to resume" in site.edgeward("rollout", "resume", group.name, status=2).stderr


def test_offline_device_neither_blocks_nor_passes_a_gate_and_catches_up(group, site):
    group.add(3)
    group.deploy(1, waves="1,100%")
    (canary,) = group.sent()
    canary.go_offline()
    group.answer_wave(1)
    group.answer_wave(1)
    site.client.wait(group.name, Waiting(min_ready="60%"))
    assert site.standing(group.name, canary.name).reason == "offline"
    assert "2 of 3" in site.edgeward("status", group.name, "--timeout", "0.1s", status=1).stderr
    group.answer(canary.connect())
    site.client.wait(group.name)


def test_newest_matching_deployment_wins_for_devices_that_join_or_are_relabelled(group, site):
    one, _ = group.add(2)
    group.deploy(1)
    group.answer_wave(2)
    site.client.label(one.name, {"ring": "early"})
    group.deploy(2, to=f"group={group.name},ring=early")
    group.answer_wave(1)
    (new,) = group.add(1)
    group.answer(new)
    assert group.states() == [("running", "1"), ("running", "1"), ("running", "2")]
    site.edgeward("label", new.name, "ring=early")
    site.edgeward("label", one.name, "--remove", "ring")
    group.answer_wave(2)
    assert (one.serving.version, new.serving.version) == ("1", "2")


def test_pinned_device_stays_until_it_is_unpinned(group, site):
    pinned, _ = group.add(2)
    group.deploy(1)
    group.answer_wave(2)
    site.edgeward("pin", pinned.name, group.name)
    group.answer(pinned)
    group.deploy(2)
    group.answer_wave(1)
    assert site.standing(group.name, pinned.name).reason == "pinned to 1"
    site.edgeward("unpin", pinned.name, group.name)
    group.answer_wave(1)
    assert pinned.serving.version == "2"


def test_closed_window_holds_a_deployment_but_not_a_rollback(group, site):
    group.add(1)
    for version in (1, 2):
        group.deploy(version)
        group.answer_wave(1)
    start = datetime.now(UTC) + timedelta(hours=3)
    window = f"{start:%H:%M}-{start + timedelta(hours=1):%H:%M}"
    assert group.deploy(3, window=window).devices[0].reason == f"waits for the window {window}"
    site.client.rollback(group.name, version="1")
    assert group.answer_wave(1)[0].serving.version == "1"


def test_no_more_devices_download_at_once_than_the_cap(group):
    group.add(5)
    group.deploy(1, max_downloads=2)
    group.answer_wave(2, "proving")
    group.answer_wave(2, "downloading")
    assert [one.reason for one in group.status().devices].count("waits for other downloads to end") == 1


def test_newer_deployment_cancels_older_work_even_on_devices_of_a_later_wave(group):
    devices = group.add(2)
    group.deploy(1)
    group.answer_wave(2)
    group.deploy(2)
    stuck = group.answer_wave(2, "downloading")[0].last_order.manifest
    group.deploy(3, waves="1,100%")
    until(lambda: all(device.order(group.name).manifest != stuck for device in devices))


def test_rollback_leaves_untouched_devices_alone_and_passes_over_an_unfinished_rollout(group, site):
    devices = group.add(3)
    group.deploy(1)
    group.answer_wave(3)
    group.deploy(2, waves="1,100%", soak_s=3600)
    (canary,) = group.answer_wave(1)
    model, at_once = models.affine(group.folder / "m.onnx", 3), Policy(waves="100%")
    site.client.deploy(model, to=f"group={group.name}", name=group.name, version="3", policy=at_once, inherit=False)
    group.answer_wave(3)
    other = next(device for device in devices if device is not canary)
    group.deploy(4, to=other.name)
    group.answer_wave(1)
    assert [(one.name, one.target) for one in site.client.rollback(group.name).devices] == [(other.name, "3")]
    targets = {one.name: one.target for one in site.client.rollback(group.name).devices}
    assert targets == {device.name: "2" if device is canary else "1" for device in devices}
    assert [entry.state for entry in site.client.history(group.name)][:2] == ["done", "superseded"]


def test_new_device_that_rejects_the_newest_version_gets_the_one_before(group, site):
    group.add(1)
    for version in (1, 2):
        group.deploy(version)
        group.answer_wave(1)
    (new,) = group.add(1)
    group.answer(new, "rejected")
    group.answer(new)
    until(lambda: site.states(group.name)[new.name] == ("rejected", "1"))


def test_abort_after_a_change_of_policy_still_goes_back_and_shows_a_device_that_cannot(group, site):
    group.add(2)
    group.deploy(1)
    group.answer_wave(2)
    for soak_s in (3600, 7200):
        group.deploy(2, waves="1,100%", soak_s=soak_s)
        (canary,) = group.answer_wave(1)
    (new,) = group.add(1)
    site.client.steer(group.name, "abort")
    group.answer(new)
    group.answer(canary, "rejected")
    assert canary.last_order.manifest == new.last_order.manifest
    assert (new.serving.version, canary.last_order.retreat) == ("1", True)
    with pytest.raises(DeploymentFailed, match="could not go back"):
        site.client.wait(group.name)


def test_renamed_device_keeps_its_deployments_but_later_ones_know_only_its_new_name(group, site):
    (device,) = group.add(1)
    group.deploy(1)
    group.answer_wave(1)
    group.deploy(2, to=device.name)
    group.answer_wave(1)
    site.edgeward("device", "rename", device.name, "spare")
    assert site.standing(group.name, "spare").target == "2"
    group.add(1)
    group.deploy(3, to=f"{group.name}-*")
    site.client.label("spare", {"any": "change"})
    assert site.standing(group.name, "spare").target == "2"
