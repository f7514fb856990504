"""The real agent between a pipeline, its workers and the controller."""

import json
import socket
import stat
import sys

import psutil
from msgspec.structs import replace

from edgeward_agent.store.folder import StateFolder
from edgeward_agent.store.state import StateFile
from tests.cameras.footage import colour_of, colours_bundle, write_video
from tests.cameras.stage import source
from tests.fleet.site import Site, run, until


def pipelines(agent):
    children = [one for one in psutil.Process(agent.pid).children() if one.status() != psutil.STATUS_ZOMBIE]
    return [one for one in children if "edgeward_inference.pipeline" in one.cmdline()]


def test_application_follows_results_with_no_controller_past_a_stalled_one_and_a_killed_pipeline(tmp_path):
    folder = StateFolder(tmp_path / "state")
    with Site(tmp_path) as site:
        agent = site.start_agent(folder.path, "--name", "pole", "--join", site.client.create_token().token)
        until(lambda: site.client.devices("online=true"))
        site.deploy(colours_bundle(tmp_path / "colours"), "colours", "1")
        assert not pipelines(agent)
        agent.stop()
        site.controller.stop()
        looping = source(write_video(tmp_path / "a.mp4", 30), loop=True)
        StateFile(folder.state, lambda: None).change(lambda state: replace(state, sources=(looping,)))
        agent = site.start_agent(folder.path)

        def watch(count):
            lines = run("edgeward_agent", "watch", "--state", folder.path, "colours", "--count", count).stdout
            return [json.loads(line) for line in lines.splitlines()]

        frames = watch(20)
        assert [one["frame"] - frames[0]["frame"] for one in frames] == list(range(20))
        assert all(one["results"][0]["label"] == colour_of(one["frame"]) for one in frames)
        channel = json.loads(folder.watch.read_text())
        with socket.create_connection((channel["host"], channel["port"]), 30) as stranger:
            stranger.sendall(b'{"token": "wrong", "workload": "colours"}\n')
            assert stranger.recv(1) == b""
        with socket.create_connection((channel["host"], channel["port"]), 30) as stalled:
            stalled.sendall(json.dumps({"token": channel["token"], "workload": "colours"}).encode() + b"\n")
            pipelines(agent)[0].kill()
            assert len(watch(50)) == 50
        assert (
            'did you mean "colours"'
            in run("edgeward_agent", "watch", "--state", folder.path, "colour", status=2).stderr
        )
        if sys.platform != "win32":
            private = (folder.state, folder.state.with_suffix(".spare"), folder.watch)
            assert {stat.S_IMODE(path.stat().st_mode) for path in private} == {0o600}
        assert "the pipeline ended" in agent.log.read_text()
