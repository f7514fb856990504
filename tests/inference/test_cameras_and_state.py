"""Models with several cameras, and models whose outputs feed their next step."""

from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace
from onnx.helper import make_node
from PIL import Image

from edgeward_compiler.builder import build
from edgeward_inference.pipeline.background_jobs import BackgroundJobs
from edgeward_inference.pipeline.companions import FileCompanion, LiveCompanion
from edgeward_inference.pipeline.dispatcher import FrameDispatcher
from edgeward_inference.pipeline.frame_store import FrameStore
from edgeward_inference.pipeline.model_client import ModelClient
from edgeward_inference.pipeline.ring_buffer import RingBuffer
from edgeward_inference.pipeline.source_plan import plan_sources
from edgeward_inference.pipeline.source_session import NumberedFrame, SourceSession
from edgeward_inference.serving import request_handler
from edgeward_inference.sources.frames import Frame
from edgeward_inference.tensor_io import pack, unpack
from edgeward_protocol.errors import BadInput, EdgewardError
from edgeward_protocol.mqtt.sources import Source
from edgeward_protocol.serving.calls import Infer, Inferred
from edgeward_protocol.serving.pipeline import Configure, FrameReply, LinkReply, ModelInputs
from edgeward_protocol.serving.worker import Look, Shadow
from tests import models
from tests.fleet.site import until
from tests.inference.cameras.footage import plain, write_video
from tests.inference.cameras.harness import PipelineHarness, source, start_worker
from tests.inference.cameras.rtsp import Camera, RtspServer, needs_mediamtx
from tests.inference.workers import load

WIRING = 'cameras = { left = "l", right = "r" }\nstate = { count = "next" }'


def stereo_bundle(folder, task='kind = "tensor"', wiring=WIRING):
    """Gives each camera's mean colour, and the number of steps so far."""
    nodes = [
        make_node("ReduceMean", ["l"], ["left_colour"], axes=[2, 3], keepdims=0),
        make_node("ReduceMean", ["r"], ["right_colour"], axes=[2, 3], keepdims=0),
        make_node("Add", ["count", "one"], ["next"]),
        make_node("Identity", ["next"], ["step"]),
    ]
    inputs = [models.tensor("count", [1, 1]), *(models.tensor(name, [1, 3, 16, 16]) for name in "rl")]
    shapes = {"left_colour": [1, 3], "right_colour": [1, 3], "step": [1, 1], "next": [1, 1]}
    models.save(
        folder / "m.onnx", nodes, inputs, [models.tensor(*each) for each in shapes.items()], {"one": np.float32(1)}
    )
    (folder / "bundle.toml").write_text(f'[task]\n{task}\n{wiring}\n[[variant]]\nmodel = "m.onnx"\n')
    return folder


@pytest.fixture
def look(tmp_path):
    ring = RingBuffer(2, tmp_path)
    with ring.holding(Image.fromarray(plain("red"))) as red, ring.holding(Image.fromarray(plain("blue"))) as blue:
        yield Look(frame=red, inputs={"right": blue})


def values(answer):
    return {one.label: one.tensor.values for one in answer.results}


def test_each_camera_feeds_its_input_and_each_stream_has_its_own_state(tmp_path, look):
    loaded = load(stereo_bundle(tmp_path / "p"), tmp_path)
    first = loaded.infer_frame(look, b"")
    assert {name: int(np.argmax(each)) for name, each in values(first).items()} == {
        "left_colour": 0,
        "right_colour": 2,
        "step": 0,
    }

    def step(stream, **more):
        return values(loaded.infer_frame(replace(look, stream=stream, **more), b""))["step"][0]

    assert [step("a"), step("a"), step("b"), step(""), step("")] == [1, 2, 1, 1, 1]
    assert loaded.prove().passed
    assert loaded.prove().passed
    loaded.shadow(Shadow(call=replace(look, stream="c"), served=first), b"")
    assert [step("a"), step("c"), step("a", restart=True)] == [3, 1, 1]
    with pytest.raises(BadInput, match='got nothing of "right"'):
        step("a", inputs={})
    assert step("a") == 2


def test_proof_fails_a_variant_whose_state_does_not_carry_over(tmp_path, monkeypatch):
    for name, colour in (("left", "red"), ("right", "blue")):
        (tmp_path / "samples" / name).mkdir(parents=True)
        for number in range(3):
            Image.fromarray(plain(colour) // (number + 1)).save(tmp_path / "samples" / name / f"{number}.png")
    loaded = load(stereo_bundle(tmp_path / "p"), tmp_path, samples=tmp_path / "samples")
    assert loaded.prove().passed
    monkeypatch.setattr(request_handler, "PROOF_CONTEXT", request_handler.Context())
    assert 'output "step"' in loaded.prove().reason


def test_state_of_a_model_without_pictures_stays_on_the_device_and_recovers_from_nan(tmp_path):
    nodes = [make_node("Add", ["x", "h"], ["total"]), make_node("Identity", ["total"], ["hn"])]
    specs = [models.tensor(name, ["batch", 2]) for name in ("x", "h", "total", "hn")]
    models.save(tmp_path / "m.onnx", nodes, specs[:2], specs[2:])
    (tmp_path / "bundle.toml").write_text(
        '[task]\nkind = "tensor"\nstate = { h = "hn" }\n[[variant]]\nmodel = "m.onnx"'
    )
    loaded = load(tmp_path, tmp_path)

    def call(value):
        tensors, payload = pack({"": np.full((1, 2), value, np.float32)})
        answer, data = loaded.infer(Infer(tensors=tensors, stream="microphone"), payload)
        return {name: array[0, 0] for name, array in unpack(answer.tensors, data).items()}

    assert [call(2), call(3)] == [{"total": 2}, {"total": 5}]
    with pytest.raises(EdgewardError, match="holds NaN"):
        call(np.nan)
    assert call(1) == {"total": 1}


@pytest.mark.parametrize(
    ("wiring", "fault"),
    [
        ("", "name its `cameras` and `state`"),
        ('cameras = ["l", "rr"]', 'no free input; did you mean "r"'),
        ('cameras = ["l", "l"]', "each input once"),
        ('cameras = ["l", "r"]\nstate = { count = "left_colour" }', "which it does not fit"),
        ('cameras = ["l", "r"]', "give real inputs"),
        (WIRING + '\ncharacters = ["a"]', "is for the kind text"),
    ],
)
def test_wiring_that_does_not_fit_is_refused(tmp_path, wiring, fault):
    with pytest.raises(BadInput, match=fault):
        build(stereo_bundle(tmp_path / "p", wiring=wiring), tmp_path)


def test_state_starts_again_with_the_first_frame_of_a_new_connection_while_older_ones_are_under_way(tmp_path):
    restarts = []

    def put(number):
        dispatcher.put(NumberedFrame(Frame(Image.new("RGB", (2, 2)), "", is_patched=True), number))

    def ask(show, kind):
        if kind is LinkReply:
            return LinkReply(), b""
        restarts.append(show.request.restart)
        if len(restarts) == 1:
            put(1)
            dispatcher.restart_state()
        elif len(restarts) < 4:
            put(len(restarts))
        return FrameReply(answer=Inferred(version="1", variant="v", latency_ms=1)), b""

    session = SourceSession(source("/dev/video0"), tmp_path / "scene.json", lambda *_: None, None, "")
    agent = SimpleNamespace(ask=ask)
    client, background = ModelClient("colours", agent), BackgroundJobs(agent, FrameStore(tmp_path / "kept"))
    client.fair_share.slots = 1
    dispatcher = FrameDispatcher({session: None}, lambda _: client, background, tmp_path)
    put(0)
    until(lambda: len(restarts) == 4)
    dispatcher.drain()
    dispatcher.close()
    assert restarts == [True, False, True, False]


def test_live_camera_gives_its_nearest_frame_or_none():
    camera, frames = LiveCompanion(), [Frame(Image.new("RGB", (2, 2)), "", uptime_s=at) for at in (1.0, 1.04, 1.3)]
    assert camera.frame_at(1.0, 0.05) is None
    for frame in frames:
        camera.put(NumberedFrame(frame, 0))
    assert [camera.frame_at(at, 0.05) for at in (1.01, 1.03, 1.2, 1.34, 2)] == [*frames[:2], None, frames[2], None]


def test_file_follows_the_first_camera_also_when_that_starts_again(tmp_path):
    file = FileCompanion(str(write_video(tmp_path / "a.mp4", 6, rate=10)))
    frames = [file.frame_at(at, 0.03) for at in (0.21, 0.25, 0.49, 0.9, 0.0)]
    assert [frame and frame.position_s for frame in frames] == pytest.approx([0.2, None, 0.5, None, 0.0])


@pytest.mark.parametrize(
    ("urls", "why"),
    [
        ({"left": "/a.mp4"}, 'add a source named "right"'),
        ({"front": "/a.mp4"}, "under these names"),
        ({"left": "/a.mp4", "right": "/dev/video0"}, "all must be live or all be files"),
    ],
)
def test_incomplete_set_of_cameras_says_what_is_missing(urls, why):
    sources = [Source(name=name, workload="depth", url=url) for name, url in urls.items()]
    plan = plan_sources(sources, {"depth"}, {"depth": ModelInputs(cameras=("left", "right"))})
    assert not plan.chains
    assert [why in reason for _, reason in plan.idle.values()] == [True] * len(urls)


@pytest.mark.slow
@needs_mediamtx
def test_two_live_cameras_go_in_together_in_order_and_one_that_stalls_is_named(tmp_path):
    server, worker = RtspServer(tmp_path, {"a": "b"}), start_worker(stereo_bundle(tmp_path / "p"), tmp_path)
    stage, right = PipelineHarness(tmp_path, {"rig": worker}), Camera(server.url() + "2", "blue", (96, 64))
    sources = source(server.url("a:b"), "rig", "left"), source(server.url("a:b") + "2", "rig", "right")
    model = ModelInputs(cameras=("left", "right"), max_skew_s=0.1, has_state=True)
    try:
        with server.camera("red"):
            right.start()
            stage.pipeline.configure(Configure(sources=sources, serving=frozenset({"rig"}), models={"rig": model}), {})
            until(lambda: len(stage.seen) >= 30)
            right.colour = None
            until(lambda: 'source "right" has no frame within 100 ms' in stage.reports["left"].reason)
            assert stage.reports["left"].state == "down"
    finally:
        right.off.set()
        for end in (stage.pipeline.stop, stage.spool.close, worker.kill, server.stop):
            end()
    found = [values(frame) for frame in stage.seen]
    assert {frame.source for frame in stage.seen} == {"left"}
    assert {(np.argmax(one["left_colour"]), np.argmax(one["right_colour"])) for one in found} == {(0, 2)}
    assert [one["step"][0] for one in found] == list(range(1, len(found) + 1))
