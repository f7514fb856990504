"""Frames go straight from the pipeline to a worker, and through the agent whenever that fails."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from multiprocessing.connection import Listener
from types import SimpleNamespace

import av
import pytest
from msgspec.structs import replace

from edgeward_agent.supervision.server import ActiveWorker, WorkloadServer
from edgeward_agent.telemetry.counters import WorkerCounters
from edgeward_inference.pipeline import model_client
from edgeward_inference.pipeline.model_client import ModelClient, ModelFrames
from edgeward_inference.serving import frame_link
from edgeward_inference.serving.frame_link import LinkBroken, LinkClient, LinkServer, ServedModel
from edgeward_inference.sources.frames import Frame
from edgeward_protocol.errors import BadInput, EdgewardError
from edgeward_protocol.histogram import Histogram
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
        ending = pool.submit(server.close)
        until(lambda: server.open().key != first.key)
        assert not ending.done()
        may_end.set()
    assert (answer.result(), client.concurrency, server.take_statistics().latency.count) == (ANSWER, 3, 1)
    assert not client.is_open
    for link in (first, replace(first, key=os.urandom(32))):
        with pytest.raises(LinkBroken, match="cannot connect"):
            LinkClient(link, 60)


@pytest.mark.parametrize(("fault", "errors"), [("hangs", 0), ("refuses", 0), ("fails", 1)])
def test_failed_frame_is_counted_or_sent_again_and_the_link_is_used_once_the_agent_saw_one_succeed(fault, errors):
    is_mended, asked = threading.Event(), []

    def infer(look, payload):
        if fault != "hangs" and not is_mended.is_set():
            raise RuntimeError("now and then") if fault == "fails" else BadInput("not scaled")
        return is_mended.wait() and ANSWER

    def ask(request, kind):
        asked.append(kind)
        if kind is LinkReply:
            return LinkReply(link=server.open(), timeout_s=60 if is_mended.is_set() else 0.5), b""
        statistics = server.take_statistics()
        assert (statistics.errors, statistics.busy_s > 0) == (errors, fault == "hangs")
        is_mended.set()
        return FrameReply(answer=replace(ANSWER, version="routed")), b""

    server, client = serving(infer), ModelClient("model", SimpleNamespace(ask=ask))
    frames = ModelFrames(Frame(av.VideoFrame(2, 2), ""), lambda *_: RingFrame(path="", size=(2, 2), yuv=True))
    if errors:
        with pytest.raises(EdgewardError, match="RuntimeError: now and then"):
            client.infer(frames, Look())
    assert [client.infer(frames, Look()).inferred.version for _ in range(3)] == ["routed", "1", "1"]
    assert asked == [LinkReply, FrameReply, LinkReply]
    client.close()


def test_time_for_which_a_frame_waits_behind_a_long_call_is_no_hang(monkeypatch):
    clock, began, may_end = SimpleNamespace(now_s=0), threading.Event(), threading.Event()
    monkeypatch.setattr(frame_link, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
    server = serving(lambda *_: began.set() or (may_end.wait() and ANSWER))
    with ThreadPoolExecutor() as pool, closing(LinkClient(server.open(), 60)) as client:
        pool.submit(client.infer, Look())
        began.wait()
        clock.now_s = 2
        with server.excusing_frames():
            clock.now_s = 100
        busy_s = server.take_statistics().busy_s
        may_end.set()
    assert (busy_s, server.take_statistics().busy_s) == (2, 0)


def test_worker_that_takes_no_connection_does_not_hold_the_pipeline_for_ever():
    with Listener() as deaf, pytest.raises(LinkBroken, match="no answer"):
        LinkClient(LinkAddress(address=deaf.address, key=b"key"), 0.01)


@pytest.mark.parametrize(("busy_s", "errors"), [(9, 2), (11, 3)])
def test_agent_counts_the_errors_of_linked_frames_and_ends_a_worker_that_hangs_on_one(busy_s, errors):
    measured = Measured(
        cpu_seconds=0, memory_bytes=None, link_latency=Histogram.of({1: 5}), link_errors=2, link_busy_s=busy_s
    )
    manifest = SimpleNamespace(proof=SimpleNamespace(deadline_s=10, max_memory_bytes=None))
    running = ActiveWorker(
        SimpleNamespace(ask=lambda *_, **__: (measured, b"")),
        SimpleNamespace(manifest=manifest, variant=None),
        SimpleNamespace(proof=None),
        WorkerCounters("model", "1", "v"),
        errors_in_a_row=9,
    )
    causes, host = [], SimpleNamespace(capabilities=SimpleNamespace(memory_bytes=None))
    WorkloadServer._check(SimpleNamespace(_host=host, _drop_worker=lambda _, cause: causes.append(cause)), running)
    assert (running.tally.drain().errors, running.errors_in_a_row) == (errors, 0)
    assert causes == ["the worker hung on a camera's frame for 10 s"] * (busy_s > 10)
