"""Frames go straight from the pipeline to a worker, and through the agent whenever that fails."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import av
import pytest
from msgspec.structs import replace

from edgeward_inference.pipeline import model_client
from edgeward_inference.pipeline.model_client import ModelClient, ModelFrames
from edgeward_inference.serving.frame_link import LinkBroken, LinkClient, LinkServer, ServedModel
from edgeward_inference.sources.frames import Frame
from edgeward_protocol.mqtt.sources import Crops
from edgeward_protocol.serving.calls import Inferred
from edgeward_protocol.serving.pipeline import FrameReply, LinkReply
from edgeward_protocol.serving.worker import LinkAddress, Look, Measure, Measured, OpenLink, RingFrame
from tests.fleet.site import until
from tests.inference.cameras.footage import colour_of, plain, write_video
from tests.inference.cameras.harness import source

ANSWER = Inferred(version="1", variant="v", latency_ms=1)


def serving(infer):
    return LinkServer(SimpleNamespace(concurrency=3, describe=lambda: ServedModel(concurrency=2), infer_frame=infer))


def test_linked_frames_pass_the_agent_by_are_counted_and_give_the_same_results(stage, tmp_path):
    video, worker = write_video(tmp_path / "a.mp4", 6), stage.workers["halves"]

    def play(name):
        whole = source(video, "halves", name, region=(0.25, 0, 1, 0.5))
        stage.play(whole, source(video, name=f"{name}-crops", crops=Crops(workload="halves")))
        return [one.results for one in stage.seen if one.source.startswith(name)]

    worker.ask(Measure(), Measured, seconds=60)
    linked = play("linked")
    assert (stage.through_agent, worker.ask(Measure(), Measured, seconds=60)[0].link_latency.count) == (0, 6)
    assert linked[0][0].box == (24, 0, 60, 32)
    stage.close_links()
    assert play("routed") == linked
    assert stage.through_agent == 12


def test_file_loses_no_frame_while_its_link_closes_again_and_again(stage, tmp_path):
    stage.run(source(write_video(tmp_path / "a.mp4", 300)))
    until(lambda: stage.seen)
    while len(stage.seen) < 300:
        stage.close_links()
        stage.has_links = True
    assert [one.results[0].label for one in stage.seen] == [colour_of(number) for number in range(300)]
    assert stage.counts["errors"] == 0


def test_models_with_the_same_input_scale_a_frame_once(camera_workers, monkeypatch):
    scaled, real = [], model_client.scaled_planes
    monkeypatch.setattr(model_client, "scaled_planes", lambda *given: scaled.append(1) or real(*given))
    link = camera_workers["colours"].ask(OpenLink(), LinkAddress, seconds=60)[0]
    agent = SimpleNamespace(ask=lambda *_: (LinkReply(link=link, timeout_s=60), b""))
    frames = ModelFrames(Frame(av.VideoFrame.from_ndarray(plain("blue")).reformat(format="yuv420p"), ""), None)
    for client in (ModelClient("one", agent), ModelClient("other", agent)):
        assert client.infer(frames, Look()).inferred.results[0].label == "blue"
        client.close()
    assert scaled == [1]


def test_closing_waits_for_the_frame_in_hand_and_the_old_key_opens_nothing():
    began, may_end = threading.Event(), threading.Event()
    server = serving(lambda *_: began.set() or (may_end.wait() and ANSWER))
    client = LinkClient(first := server.open(), 60)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(client.infer, Look())
        began.wait()
        closing = pool.submit(server.close)
        until(lambda: server.open().key != first.key)
        assert not closing.done()
        may_end.set()
    assert (answer.result(), client.concurrency, server.take_latencies().count) == (ANSWER, 3, 1)
    assert not client.is_open
    for link in (first, replace(first, key=os.urandom(32))):
        with pytest.raises(LinkBroken, match="cannot connect"):
            LinkClient(link, 60)


@pytest.mark.parametrize("fault", ["hangs", "fails"])
def test_frame_on_which_the_worker_hangs_or_fails_goes_to_the_agent_and_then_the_link_is_used_again(fault):
    is_mended, asked = threading.Event(), []

    def infer(look, payload):
        if fault == "fails" and not is_mended.is_set():
            raise RuntimeError
        return is_mended.wait() and ANSWER

    def ask(request, kind):
        asked.append(kind)
        if kind is LinkReply:
            return LinkReply(link=server.open(), timeout_s=60 if is_mended.is_set() else 0.5), b""
        is_mended.set()
        return FrameReply(answer=replace(ANSWER, version="routed")), b""

    server, client = serving(infer), ModelClient("model", SimpleNamespace(ask=ask))
    frames = ModelFrames(Frame(av.VideoFrame(2, 2), ""), lambda *_: RingFrame(path="", size=(2, 2), yuv=True))
    assert [client.infer(frames, Look()).inferred.version for _ in range(3)] == ["routed", "1", "1"]
    assert asked == [LinkReply, FrameReply, LinkReply]
    client.close()
