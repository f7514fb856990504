"""Which copy of a model gets a call or a frame, and when each is loaded."""

import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from edgeward_bundles.manifest import Variant
from edgeward_bundles.task import Task
from edgeward_inference.serving import model_pool
from edgeward_inference.serving.frame_batcher import NO_BATCHING, Batching, BatchKind
from edgeward_inference.serving.model_pool import UNUSED_S, ModelPool, batching_for, needs_all_cores
from edgeward_protocol.errors import EdgewardError
from edgeward_protocol.serving.tensors import TensorSpec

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

    def __init__(self, monkeypatch, load_replica=None):
        self.now, self.copies, self.loads = 1000.0, weakref.WeakValueDictionary(), []
        monkeypatch.setattr(model_pool, "time", SimpleNamespace(monotonic=lambda: self.now))
        self.pool = ModelPool(variant(), TASK, lambda: self.load("all"), load_replica or (lambda: self.load("one")))

    def load(self, name):
        self.loads.append(name)
        self.copies[name] = copy = Copy(name)
        return copy

    def frame(self, *, takes=0.01, then=0.2, for_throughput=True):
        with self.pool.for_frame(for_throughput=for_throughput) as run:
            by = run({"x": np.zeros(1)})["by"]
            self.now += takes
        self.now += then
        self.settle()
        return by

    def call(self):
        by = self.pool.run({})["by"]
        self.settle()
        return by

    def settle(self):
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


def test_copy_for_calls_is_unloaded_while_only_cameras_come_and_stays_once_it_is_wanted_again(monkeypatch):
    served = Served(monkeypatch)
    served.frame(then=UNUSED_S)
    assert (served.frame(), list(served.copies)) == ("one", ["one"])
    assert served.call() in ("one", "all")
    served.frame(then=2 * UNUSED_S)
    assert (served.frame(), served.call(), served.loads) == ("one", "all", ["all", "one", "all"])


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
    assert ([served.frame(then=UNUSED_S) for _ in range(3)], len(tries)) == (["all"] * 3, 1)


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
