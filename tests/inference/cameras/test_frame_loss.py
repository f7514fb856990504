"""No frame of a file is lost or repeated, whatever is killed and whatever fails."""

import os
import shutil
import threading
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from PIL import Image

from edgeward import SettingsChange
from edgeward_agent.agent import Agent
from edgeward_agent.cameras import supervisor
from edgeward_agent.cameras.local_stream import LocalStreamServer, StreamEndpoint
from edgeward_agent.probes.video_decoding import VideoDecoding
from edgeward_agent.store.folder import StateFolder
from edgeward_agent.store.releases import Releases
from edgeward_agent.store.state import StateFile
from edgeward_inference.pipeline import playlist
from edgeward_protocol.errors import EdgewardError
from edgeward_protocol.mqtt.desired import Position
from edgeward_protocol.serving.pipeline import DecoderProbe
from edgeward_protocol.wire import decode
from tests.fleet.site import Site, until
from tests.inference.cameras.footage import colours_bundle, plain, write_video
from tests.inference.cameras.harness import source
from tests.inference.cameras.test_agent import pipelines
from tests.inference.cameras.test_counting import Model, drawn

pytestmark = pytest.mark.slow


def test_file_gives_each_frame_once_when_the_pipeline_and_then_the_agent_are_killed(tmp_path):
    folder, video = StateFolder(tmp_path / "state"), write_video(tmp_path / "a.mp4", 400)
    with Site(tmp_path) as site:
        client = site.client
        agent = site.start_agent(folder.path, "--name", "pole", "--join", client.create_token().token)
        until(lambda: client.devices("online=true"))
        site.deploy(colours_bundle(tmp_path / "1"), "colours", "1")
        client.sources.add("pole", "colours", video, settings=SettingsChange(max_fps=100))
        following = client.watch("colours", timeout_s=100)
        next(one for one in following if one.frame >= 50)
        pipelines(agent)[0].kill()
        next(one for one in following if one.frame >= 150)
        os.kill(agent.pid, 9)
        agent.stop()
        until(lambda: not client.devices("online=true"))
        agent = site.start_agent(folder.path)
        until(lambda: client.sources.list()[0].state == "ended")
        # `ended` promises that the results are stored already.
        stored = client.watch("colours", stored=True, timeout_s=100)
        assert [next(stored).frame for _ in range(400)] == list(range(400))
        assert [one.frame for one in client.watch("colours")] == list(range(400))
        (gap,) = [one.message for one in client.events() if one.kind == "gap"]
        assert gap.startswith("the agent was killed or lost power")
        agent.stop()
        assert not folder.running.exists()


def test_file_goes_on_after_a_frame_on_which_the_model_fails_and_names_it(stage, tmp_path):
    def fails_on_light(light):
        if light.max() > 128:
            raise EdgewardError("index out of range")
        return ()

    stage.workers["fragile"] = Model(fails_on_light)
    seen = stage.play(source(drawn(tmp_path / "a.mp4", [None, None, 100, None, None], 10), "fragile"))
    assert ([one.frame for one in seen], stage.counts["errors"]) == ([0, 1, 3, 4], 1)
    assert stage.reports["camera"].reason == "the model failed on frame 2: index out of range"


def test_source_that_is_down_says_whether_its_model_is_the_cause(stage, tmp_path):
    def fails(_):
        raise EdgewardError("index out of range")

    stage.workers["fragile"] = Model(fails)
    video = drawn(tmp_path / "a.mp4", [None] * 5, 10)
    stage.run(source(video, "fragile", loop=True), source(tmp_path / "absent.mp4", "fragile", "absent"))
    for name, is_the_cause in (("camera", True), ("absent", False)):
        stage.reaches("down", name)
        assert stage.reports[name].is_model_failing is is_the_cause


def test_pictures_added_to_a_folder_are_seen_once_wherever_their_names_sort(stage, tmp_path):
    (folder := tmp_path / "pictures").mkdir()

    def put(name, colour="red"):
        Image.fromarray(plain(colour)).save(tmp_path / name)
        shutil.move(tmp_path / name, folder / name)

    put("5.png")
    put("6.png")
    stage.play(source(folder))
    put("1.png")
    until(lambda: len(stage.seen) == 3)
    stage.pipeline.stop()
    seen = stage.seen
    (folder / "5.png").unlink()
    put("2.png")
    stage.start()
    stage.run(source(folder))
    until(lambda: stage.seen)
    put("6.png", "blue")
    until(lambda: len(stage.seen) == 2 and stage.reports["camera"].state == "ended")
    assert [(one.frame, one.file) for one in seen + stage.seen] == list(
        enumerate(["5.png", "6.png", "1.png", "2.png", "6.png"])
    )
    assert stage.seen[-1].results[0].label == "blue"


def test_playlist_waits_for_a_picture_that_is_being_written_and_forgets_deleted_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(playlist, "SPARE_LINES", 2)
    (folder := tmp_path / "pictures").mkdir()
    (folder / "first.jpg").touch()
    order = playlist.Playlist(folder, tmp_path / "journal")
    order.scan(save=True)
    for number in range(1, 30):
        for size in (1, 2):
            (folder / f"{number}.jpg").write_bytes(bytes(size))
            order.scan(save=True)
            assert number not in order.files
        order.scan(save=True)
        assert order.files[number].name == f"{number}.jpg"
        (folder / f"{number}.jpg").unlink()
    assert len((tmp_path / "journal").read_text().splitlines()) < 10


def test_local_channel_is_announced_once_the_disk_takes_the_file(tmp_path):
    (blocked := tmp_path / "state").touch()
    followers = LocalStreamServer(blocked / "watch.json")
    blocked.unlink()
    followers.open()
    assert decode((blocked / "watch.json").read_bytes(), StreamEndpoint, "the file").port > 0
    followers.close()


def supervise_one_source(tmp_path, told):
    folder = StateFolder(tmp_path)
    state = StateFile(folder.state, lambda: None)
    state.change(lambda now: replace(now, sources=(source("/a.mp4"),)))
    host = SimpleNamespace(root=tmp_path, folder=folder, state=state, run="run", wake=threading.Event())
    host.record_event = lambda *said: told.append(said)
    peer = SimpleNamespace(link=SimpleNamespace(is_connected=False))
    return supervisor.PipelineSupervisor(host, peer, lambda name: None)


def test_supervision_reports_an_unexpected_error_and_tries_again(tmp_path, monkeypatch):
    def cannot_start(*_):
        attempts.append(1)
        raise RuntimeError("can't start new thread")

    attempts, told = [], []
    monkeypatch.setattr(supervisor, "PipelineProcess", cannot_start)
    cameras = supervise_one_source(tmp_path, told)
    until(lambda: len(attempts) > 1)
    cameras.stop()
    (report,) = cameras.source_status.reports()
    assert (report.state, len(told)) == ("down", 1)
    assert "can't start new thread" in report.reason


def test_gpu_is_given_up_after_the_pipeline_has_failed_twice_with_it(tmp_path, monkeypatch):
    def start(host, video, *rest):
        started.append(video.device)
        return real(host, video, *rest)

    (crashing := tmp_path / "python").write_text("#!/bin/sh\nexit 134\n")
    crashing.chmod(0o755)
    started, real = [], supervisor.PipelineProcess
    on_gpu = VideoDecoding(crashing, DecoderProbe(api="vaapi", device="renderD128"))
    monkeypatch.setattr(supervisor, "find_video_decoding", lambda *_: on_gpu)
    monkeypatch.setattr(supervisor, "PipelineProcess", start)
    monkeypatch.setattr(supervisor, "CHECK_EVERY_S", 0.01)
    cameras = supervise_one_source(tmp_path, [])
    try:
        until(lambda: len(started) > 2)
    finally:
        cameras.stop()
    assert started == ["renderD128", "renderD128", None]


def test_release_is_pruned_only_after_its_cancelled_update_has_ended(tmp_path):
    releases, manifest = Releases(tmp_path), "sha256:" + "a" * 64
    (folder := releases.folder(manifest).path).mkdir(parents=True)
    agent, cancelled = object.__new__(Agent), SimpleNamespace(manifests_in_use={manifest})
    state = replace(StateFile(tmp_path / "state.json", lambda: None).now, position=Position(epoch=1, generation=1))
    agent.host = SimpleNamespace(releases=releases, state=SimpleNamespace(now=state))
    agent.workloads, agent._removed, agent._kept = {}, [cancelled], None
    agent._prune_releases()
    assert folder.exists()
    cancelled.manifests_in_use = set()
    agent._prune_releases()
    assert (folder.exists(), agent._removed) == (False, [])
