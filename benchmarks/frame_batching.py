"""Frames a second through a real worker with many cameras, against one frame at a time on each core or accelerator.

    python benchmarks/frame_batching.py

The DPUs are simulated: they keep the board's pace and batch, and the worker's own work is real. The models are made
up. Targets: no case is slower with many frames in hand, and a fixed or hardware batch is at least twice as fast.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from msgspec.structs import replace
from onnx import helper, numpy_helper
from worker_rig import lay_out

from edgeward_agent.probes.worker_environment import worker_environment
from edgeward_protocol.serving.frames import pack_frame, read_frame
from edgeward_protocol.serving.worker import WORKER_MODULE, Failed, Load, Look, WorkerReply
from edgeward_protocol.wire import decode
from edgeward_sim import Machine, load_board
from edgeward_sim.boards.board_file import Speed
from edgeward_sim.mixed_bundle import write_mixed_bundle
from edgeward_sim.vendors.install import install_vendors
from edgeward_system.resources import usable_cores

CAMERAS, FRAMES, ROUNDS = 18, 108, 5
DPU_FRAMES_A_SECOND = 190
"""YOLOv3 on a VCK190, by AMD's model zoo."""


def classifier(path: Path, batch: int | str, side: int, channels: int, classes: int) -> Path:
    """A convolution, and a dense layer whose weights a batch reads only once."""
    random, cells = np.random.default_rng(0), channels * (side // 16) ** 2
    weights = {
        "kernel": random.normal(0, 1e-4, (channels, 3, 16, 16)),
        "head": random.normal(0, 0.01, (classes, cells)),
    }
    nodes = [
        helper.make_node("Conv", ["x", "kernel"], ["map"], strides=[16, 16]),
        helper.make_node("Flatten", ["map"], ["flat"]),
        helper.make_node("Gemm", ["flat", "head"], ["y"], transB=1),
    ]
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [batch, *shape])
        for name, shape in (("x", (3, side, side)), ("y", (classes,)))
    )
    constants = [numpy_helper.from_array(array.astype(np.float32), name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "classifier", [x], [y], constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


@contextmanager
def serving(load: Load, environment: dict[str, str] | None) -> Iterator[subprocess.Popen[bytes]]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-m", WORKER_MODULE], env=environment, **pipes) as worker:
        rate(worker, [pack_frame(load)], 1, 1)
        yield worker


def rate(worker: subprocess.Popen[bytes], requests: list[bytes], in_hand: int, count: int = FRAMES) -> float:
    started = time.perf_counter()
    for number in range(count + in_hand):
        if number >= in_hand and isinstance(reply := decode(read_frame(worker.stdout)[0], WorkerReply, "it"), Failed):
            raise reply.failure.error()
        if number < count:
            worker.stdin.write(requests[number % len(requests)])
            worker.stdin.flush()
    return count / (time.perf_counter() - started)


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        folder, cores, failed = Path(scratch), usable_cores(), False

        def on_cpu(batch: int | str, side: int, *sizes: int) -> tuple[Load, None, int, int]:
            return (
                lay_out(classifier(folder / "m.onnx", batch, side, *sizes), folder, task="classify"),
                None,
                cores,
                side,
            )

        def on_dpu(batch: int) -> tuple[Load, dict[str, str], int, int]:
            board = load_board("vck190")
            pace = Speed(points=((1e-6, DPU_FRAMES_A_SECOND), (100, DPU_FRAMES_A_SECOND)))
            machine = Machine(
                replace(board, speed=pace, dpu=replace(board.dpu, batch=batch)), folder / f"{batch}", seed=1
            )
            machine.boot()
            install_vendors(machine)
            model = classifier(folder / "m.onnx", 1, 224, 4, 10)
            recipe = write_mixed_bundle(model, folder / f"mixed-{batch}", ["vck190"], name="m", task="classify")
            return lay_out(recipe, folder, "vck190"), worker_environment(folder / f"{batch}", os.environ), 1, 224

        cases = [
            ("CPU, a fixed batch of 4", on_cpu(4, 224, 256, 10), 2),
            ("CPU, a free batch, mostly a dense layer", on_cpu("n", 96, 256, 1000), 0.9),
            ("CPU, a free batch, mostly a convolution", on_cpu("n", 224, 1024, 2), 0.9),
            ("simulated DPU, a batch of 1", on_dpu(1), 1),
            ("simulated DPU, a batch of 6", on_dpu(6), 2),
        ]
        for name, (load, environment, few, side), target in cases:
            look, random = Look(scaled_from=(1920, 1080), for_throughput=True), np.random.default_rng(0)
            frames = [pack_frame(look, random.bytes(3 * side * side)) for _ in range(CAMERAS)]
            with serving(load, environment) as worker:
                rate(worker, frames, CAMERAS)
                rates = [(rate(worker, frames, CAMERAS), rate(worker, frames, few, FRAMES // 4)) for _ in range(ROUNDS)]
            ratio = statistics.median(many / alone for many, alone in rates)
            print(f"{name}: {statistics.median(many for many, _ in rates):.0f} frames/s, {ratio:.2f} times")
            failed |= ratio < target
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
