"""Frames that wait are joined, and each gets its own answer."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from onnx.helper import make_node

from edgeward_inference.runtimes.onnx_session import OnnxSession
from edgeward_inference.serving import frame_batcher
from edgeward_inference.serving.frame_batcher import TRIAL_RUNS, Batching, BatchKind, FrameBatcher
from edgeward_protocol.errors import BadInput, EdgewardError
from edgeward_sim.fleet.processes import wait_until
from tests.models import save, tensor


class Queued:
    """A batcher whose model stands still until all the frames of a round have arrived."""

    def __init__(self, model, batching, slots=1, **options):
        self.sizes, self._model, self._go = [], model, threading.Event()
        self.batcher = FrameBatcher(self._run, slots, batching, **options)

    def _run(self, inputs):
        self.sizes.append(len(inputs["x"]))
        self._go.wait()
        return self._model(inputs)

    def round(self, frames):
        self.sizes.clear()
        self._go.clear()
        with ThreadPoolExecutor(len(frames)) as pool:
            futures = []
            try:
                for frame in frames:
                    futures.append(pool.submit(self.batcher.run, {"x": frame}))
                    wait_until(lambda: self._arrived(len(frames[0])) == len(futures), "the frame", 10, 0.001)
            finally:
                self._go.set()
        return [future.exception() or future.result()["y"] for future in futures]

    def _arrived(self, rows):
        return sum(self.sizes) // rows + len(self.batcher._waiting)


def frames(count, rows=1, width=2):
    return [np.full((rows, width), number, np.float32) + np.arange(width, dtype=np.float32) for number in range(count)]


def negate(inputs):
    return {"y": -inputs["x"]}


def verified(queued):
    """Let a full batch agree with its frames alone."""
    queued.round(frames(queued.batcher.size + 1))
    return queued


def in_onnx_runtime(folder, node, first):
    return OnnxSession(save(folder / "m.onnx", [node], [tensor("x", [first, 2])], [tensor("y", [first, 2])])).run


def test_first_frame_starts_at_once_and_those_that_wait_fill_the_hardwares_batch():
    queued = verified(Queued(negate, Batching(BatchKind.HARDWARE, 3)))
    np.testing.assert_array_equal(queued.round(frames(6)), -np.array(frames(6)))
    assert queued.sizes == [1, 3, 2]


def test_second_run_on_one_accelerator_starts_only_with_a_full_batch():
    queued = Queued(negate, Batching(BatchKind.HARDWARE, 3), slots=2, shares_hardware=True)
    verified(queued)
    queued.round(frames(5))
    assert queued.sizes == [1, 3, 1]


def test_frames_of_other_shapes_are_not_joined():
    queued = verified(Queued(negate, Batching(BatchKind.HARDWARE, 3)))
    assert [each.shape[1] for each in queued.round([*frames(3), *frames(1, width=5)])] == [2, 2, 2, 5]
    assert queued.sizes == [1, 2, 1]


@pytest.mark.parametrize(("fault", "failed"), [(BadInput, [2]), (EdgewardError, [1, 2, 3])])
def test_bad_frame_fails_alone_and_a_devices_fault_fails_its_batch(fault, failed):
    def model(inputs):
        if (inputs["x"][:, 0] == 2).any():
            raise fault("no")
        return negate(inputs)

    queued = Queued(model, Batching(BatchKind.HARDWARE, 3))
    assert [place for place, each in enumerate(queued.round(frames(5))) if isinstance(each, fault)] == failed
    assert queued.batcher.size == 3


@pytest.mark.parametrize(("axis", "runs"), [(1, 2), (0, 3)])
def test_fixed_batch_is_filled_only_if_the_model_keeps_its_rows_apart(tmp_path, axis, runs):
    model = in_onnx_runtime(tmp_path, make_node("Softmax", ["x"], ["y"], axis=axis), 3)
    queued, given = Queued(model, Batching(BatchKind.FIXED, 3)), [each**2 / 4 for each in frames(3, rows=3)]
    for _ in range(2):
        np.testing.assert_allclose(queued.round(given), [model({"x": each})["y"] for each in given], rtol=1e-5)
    assert len(queued.sizes) == runs


@pytest.mark.parametrize("kind", [BatchKind.HARDWARE, BatchKind.FREE])
def test_no_size_of_batch_answers_before_it_has_agreed_with_its_frames_alone(kind):
    queued = Queued(lambda inputs: {"y": -inputs["x"][[0, 1, 0][: len(inputs["x"])]]}, Batching(kind, 3))
    for count in (3, 4, 4):
        np.testing.assert_array_equal(queued.round(frames(count)), -np.array(frames(count)))
    assert queued.batcher.size == 1


def test_batch_that_is_under_way_when_another_fails_the_comparison_is_not_trusted():
    def mix(inputs):
        if len(inputs["x"]) > 1 and inputs["x"][0, 0] == 4:
            second_runs.set()
            wait_until(lambda: queued.batcher.size == 1, "the verdict", 10, 0.001)
        elif len(inputs["x"]) > 1:
            assert second_runs.wait(10)
        return {"y": -inputs["x"][::-1]}

    queued, second_runs = Queued(mix, Batching(BatchKind.HARDWARE, 2), slots=2), threading.Event()
    np.testing.assert_array_equal(queued.round(frames(6)), -np.array(frames(6)))


def test_free_batch_that_the_device_cannot_hold_fails_no_frame():
    def model(inputs):
        if len(inputs["x"]) > 1:
            raise EdgewardError("out of memory")
        return negate(inputs)

    queued = Queued(model, Batching(BatchKind.FREE, 2))
    np.testing.assert_array_equal(queued.round(frames(3)), -np.array(frames(3)))
    assert queued.batcher.size == 1


def test_equal_frames_do_not_show_that_rows_stay_apart(tmp_path):
    model = in_onnx_runtime(tmp_path, make_node("Softmax", ["x"], ["y"], axis=0), 3)
    queued = Queued(model, Batching(BatchKind.FIXED, 3))
    queued.round(frames(1, rows=3) * 3)
    np.testing.assert_allclose(queued.round(frames(3, rows=3)), 1 / 3, rtol=1e-5)


@pytest.mark.parametrize(("overhead_s", "sizes"), [(1.0, [1, 4]), (0.1, [1] * 5)])
def test_free_batch_is_kept_only_where_it_was_faster(tmp_path, monkeypatch, overhead_s, sizes):
    session, clock = in_onnx_runtime(tmp_path, make_node("Neg", ["x"], ["y"]), "n"), [0.0]
    monkeypatch.setattr(frame_batcher, "time", SimpleNamespace(perf_counter=lambda: clock[0]))

    def model(inputs):
        clock[0] += overhead_s + len(inputs["x"])
        return session(inputs)

    queued = Queued(model, Batching(BatchKind.FREE, 4))
    for _ in range(TRIAL_RUNS + 2):
        np.testing.assert_array_equal(queued.round(frames(5)), -np.array(frames(5)))
    assert queued.sizes == sizes
