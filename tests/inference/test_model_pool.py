"""Which copy of a model gets a call or a frame, and when each is loaded."""

import io
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

from edgeward_agent.supervision.health import leak
from edgeward_bundles.manifest import Variant
from edgeward_bundles.task import Task
from edgeward_inference.runtimes.onnx_runtime import OnnxRuntime
from edgeward_inference.serving import model_pool, request_handler
from edgeward_inference.serving.frame_batcher import NO_BATCHING, Batching, BatchKind
from edgeward_inference.serving.model_pool import (
    FrameMemory,
    ModelPool,
    batching_for,
    frame_memory,
    has_room_for_replica,
    needs_all_cores,
)
from edgeward_protocol.errors import EdgewardError
from edgeward_protocol.serving.tensors import TensorSpec
from edgeward_protocol.serving.worker import Look
from tests.inference.workers import release
from tests.models import colour_classifier

MB = 10**6
TASK = Task(kind="classify", size=(8, 8))


def variant(first=1, **keys):
    specs = (TensorSpec(name="x", dtype="float32", shape=(first, 3, 8, 8)),)
    return Variant(name="v", runtime="r", files=(), inputs=specs, outputs=specs, **keys)


class Copy:
    is_reentrant, hardware_batch, max_batch = True, 1, 4

    def __init__(self, name):
        self.name = name

    def run(self, inputs):
        return {"by": self.name}


class Served:
    """A pool on a clock that the test moves."""

    def __init__(self, monkeypatch, load_replica=None, model=None, memory=None):
        self.now, self.loads = 1000.0, []
        monkeypatch.setattr(model_pool, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(model_pool, "usable_cores", lambda: 4)
        load_replica = load_replica or (lambda: self.load("one"))
        self.pool = ModelPool(model or variant(), TASK, self.load("all"), load_replica, memory or FrameMemory())

    def load(self, name):
        self.loads.append(name)
        return Copy(name)

    def frame(self, *, takes=0.01, then=0.2, for_throughput=True):
        with self.pool.for_frame(for_throughput=for_throughput) as run:
            by = run({"x": np.zeros(1)})["by"]
            self.now += takes
        self.now += then
        settle()
        return by

    def call(self):
        return self.pool.run({})["by"]


def settle():
    for thread in threading.enumerate():
        if thread.name == "model-loader":
            thread.join()


def test_frames_get_one_thread_and_calls_all(monkeypatch):
    served = Served(monkeypatch)
    assert (served.call(), served.frame(for_throughput=False), served.loads) == ("all", "all", ["all"])
    served.frame()
    assert (served.frame(), served.call(), served.frame(for_throughput=False)) == ("one", "all", "all")
    with served.pool.for_frame(for_throughput=False):
        assert served.frame(for_throughput=False) == "one"


def test_call_after_an_hour_of_only_frames_still_gets_all_threads(monkeypatch):
    served = Served(monkeypatch)
    served.frame(then=3600)
    assert (served.frame(), served.call(), served.loads) == ("one", "all", ["all", "one"])


@pytest.mark.parametrize(
    ("room", "concurrency", "by", "overlap"), [(1600, 20, "one", 900), (400, 4, "one", 300), (250, 2, "all", 100)]
)
def test_no_more_frames_run_at_once_than_memory_allows(monkeypatch, room, concurrency, by, overlap):
    served = Served(monkeypatch, model=variant("n", independent_rows=True), memory=FrameMemory(100, room))
    served.frame()
    assert (served.pool.concurrency, served.frame(), served.pool.overlap_bytes) == (concurrency, by, 0)
    with ExitStack() as in_hand:
        for _ in range(10):
            in_hand.enter_context(served.pool.for_frame(for_throughput=True))
    assert served.pool.overlap_bytes == overlap


@pytest.mark.parametrize(
    ("limit", "free", "runs", "has_room"),
    [(None, 8000, 20, True), (None, 300, 1, False), (750, 8000, 3, False), (250, 8000, 1, False)],
)
def test_room_is_the_bundles_limit_or_half_of_what_is_free(monkeypatch, limit, free, runs, has_room):
    monkeypatch.setattr(model_pool, "free_bytes", lambda: free * MB)
    manifest = SimpleNamespace(proof=SimpleNamespace(max_memory_bytes=limit and limit * MB))
    assert frame_memory(manifest, 100 * MB, 200 * MB).runs == runs
    assert has_room_for_replica(manifest, SimpleNamespace(files=[SimpleNamespace(size=60 * MB)])) == has_room


def test_frames_that_run_at_once_are_no_leak_until_the_machine_is_full():
    assert leak(3000 * MB, None, 300 * MB, 64_000 * MB)
    assert not leak(3000 * MB, None, 300 * MB, 64_000 * MB, overlap=2000 * MB)
    assert leak(3000 * MB, None, 300 * MB, 3000 * MB, overlap=2000 * MB)
    assert leak(3000 * MB, 2000 * MB, 300 * MB, 64_000 * MB, overlap=2000 * MB)


@pytest.mark.parametrize(("is_right", "users"), [(True, {"other"}), (False, {"own"})])
def test_replica_gets_frames_only_if_it_passes_the_proof(tmp_path, monkeypatch, is_right, users):
    ran = []
    monkeypatch.setattr(model_pool, "free_bytes", lambda: None)

    class Own(OnnxRuntime):
        name = "own"

        def run(self, inputs):
            ran.append(self.name)
            return {key: y if is_right or self.name == "own" else -y for key, y in super().run(inputs).items()}

    class Other(Own):
        name = "other"

    monkeypatch.setattr(request_handler, "find_runtime", {"onnxruntime": Own, "other": Other}.get)
    request = release(colour_classifier(tmp_path / "m.onnx"), tmp_path, task="classify")
    loaded = request_handler.LoadedVariant(replace(request, frame_runtime="other"))
    assert loaded.prove().overlaps_frames
    Image.new("RGB", (8, 8), "red").save(picture := io.BytesIO(), "png")
    for _ in range(2):
        ran.clear()
        loaded.infer_frame(Look(for_throughput=True), picture.getvalue())
        settle()
    assert set(ran) == users


def test_lone_source_that_one_thread_holds_back_gets_all_cores_until_that_ends(monkeypatch):
    served = Served(monkeypatch)
    assert [served.frame(takes=0.1, then=0) for _ in range(30)][-5:] == ["all"] * 5
    assert [served.frame(takes=0.05, then=0.5) for _ in range(5)][-1] == "one"


def test_slow_spell_is_forgotten(monkeypatch):
    served = Served(monkeypatch)
    assert [served.frame(takes=0.6, then=1) for _ in range(8)][-1] == "all"
    assert [served.frame(then=1) for _ in range(40)][-5:] == ["one"] * 5


@pytest.mark.parametrize(
    ("frames", "seconds", "needs"), [(10, 0.02, False), (50, 0.03, False), (20, 0.1, True), (1, 0.6, True)]
)
def test_all_cores_are_for_frames_that_are_held_back_or_late(frames, seconds, needs):
    assert needs_all_cores(frames, seconds) == needs


def test_frames_go_on_with_one_model_if_its_replica_does_not_load(monkeypatch):
    tries = []

    def load():
        tries.append(1)
        raise EdgewardError("out of memory")

    served = Served(monkeypatch, load)
    assert ([served.frame(then=60) for _ in range(3)], len(tries)) == (["all"] * 3, 1)


@pytest.mark.parametrize(
    ("hardware", "model", "task", "expected"),
    [
        (1, variant(), TASK, NO_BATCHING),
        (6, variant("batch"), TASK, Batching(BatchKind.HARDWARE, 6)),
        (1, variant(3), TASK, Batching(BatchKind.FIXED, 3)),
        (1, variant("n", independent_rows=True), TASK, Batching(BatchKind.FREE, 4)),
        (1, variant("n", independent_rows=False), TASK, NO_BATCHING),
        (1, variant("n"), TASK, NO_BATCHING),
        (6, variant("batch"), Task(kind="tensor", state=(("h", "next"),)), NO_BATCHING),
        (1, variant(3), Task(kind="custom", code="tiles.py"), NO_BATCHING),
    ],
)
def test_only_rows_that_stay_apart_are_batched(hardware, model, task, expected):
    assert batching_for(SimpleNamespace(hardware_batch=hardware, max_batch=4), model, task) == expected
