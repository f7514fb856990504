"""Programs that were written against a release, and that release's own, work with this one."""

import json
import lzma
import os
import subprocess
from pathlib import Path

import pytest

from edgeward_protocol.mqtt.desired import Call, Desired, Stored
from edgeward_protocol.mqtt.records import Batch, Body
from edgeward_protocol.mqtt.reported import Heartbeat, Report, Will
from edgeward_protocol.mqtt.results import Published, ResultBatch
from edgeward_protocol.mqtt.scenes import SceneBatch
from edgeward_protocol.mqtt.topics import down, parse_up, results
from edgeward_protocol.wire import decode, encode
from edgeward_sim.fleet.processes import ChildProcess
from tests import models
from tests.compatibility.comparing import losses
from tests.compatibility.surface import surface
from tests.fleet.site import Site, run, until

pytestmark = pytest.mark.slow

TYPES = {
    "call": Call,
    "desired": Desired,
    "stored": Stored,
    "results-stored": Stored,
    "heartbeat": Heartbeat,
    "report": Report,
    "will": Will,
    "records": Batch,
    "results": ResultBatch,
    "scenes": SceneBatch,
    "scenes-stored": Stored,
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("compatibility")) as site:
        yield site


@pytest.fixture
def released_code(release, tmp_path):
    """An environment in which Python imports that release, from the repository's history."""
    commit, folder = (release / "commit.txt").read_text().strip(), tmp_path / "released"
    done = subprocess.run(["git", "archive", commit], cwd=Path(__file__).parents[2], capture_output=True)
    if done.returncode:
        pytest.skip(f"this copy of the repository lacks commit {commit}")
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=done.stdout, check=True)
    return {"PYTHONPATH": os.pathsep.join({str(one.parent) for one in folder.glob("*/edgeward*")})}


def through(kind, document):
    return json.loads(encode(decode(json.dumps(document).encode(), kind, "the sample")))


def test_messages_are_read_and_written_as_then(release):
    for sample in map(json.loads, (release / "messages.jsonl").read_text().splitlines()):
        topic, payload = sample["topic"], sample["payload"]
        _, _, way, *_, before_last, last = topic.split("/")
        if way == "up":
            assert parse_up(topic) == (before_last, last)
        else:
            assert topic == (down(before_last).replace("#", last) if way == "down" else results(before_last, last))
        assert losses(payload, through(Published if way == "results" else TYPES[last], payload), topic) == []
        for record in payload["records"] if last == "records" else ():
            assert losses(record["body"], through(Body, record["body"]), topic) == []


def test_no_command_flag_sdk_call_route_or_key_is_gone(release, site):
    then = lzma.decompress((release / "surface.txt.xz").read_bytes()).decode().splitlines()
    assert sorted(set(then) - surface(site.client)) == []


def test_released_agent_and_commands_work_with_this_controller(release, released_code, site, tmp_path):
    def edgeward(*arguments):
        return run("edgeward", *arguments, "--json", home=site.home, **released_code).json

    name = f"agent-{release.name}"
    arguments = ["run", "--state", tmp_path / "state", "--name", name, "--join", edgeward("token", "create")["token"]]
    site.callback(ChildProcess("edgeward_agent", arguments, tmp_path / "agent.log", released_code).stop)
    until(lambda: site.client.devices(f"{name},online=true"))
    edgeward("device", "intervals", name, "--telemetry", "0.5s")
    model = models.affine(tmp_path / "m.onnx", 7)
    edgeward("deploy", model, "--to", name, "--name", "gate", "--no-autotune", "--wait")
    assert site.factor(name, "gate") == 7
    until(lambda: any(one.inferences for one in site.client.metrics(name)[0].workloads))
    assert edgeward("metrics", name)[0]["workloads"][0]["inferences"] == 1
    assert edgeward("devices", name)[0]["agent_version"] == release.name
    if release.name == "0.1.0":
        assert "lacks the feature" in site.edgeward("logs", name, status=1).stderr
    else:
        assert "serves" in site.edgeward("logs", name).stdout
