"""Processor time for one 1080p frame in a worker, from decoded pixels to boxes, against a tuned OpenVINO loop.

    python benchmarks/frame_cost.py VIDEO yolox_nano.onnx

It needs the extra `openvino` and opencv-python-headless. The loop has one thread for each stream, leaves layout and
type to OpenVINO's own preprocessing, and scales before it converts colours. Target: Edgeward's cheaper runtime, which
autotune picks, costs less than the loop.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import av
import cv2
import numpy as np
from msgspec.structs import replace
from worker_rig import lay_out

from edgeward_inference.pipeline.ring_buffer import RingBuffer
from edgeward_inference.serving.request_handler import LoadedVariant
from edgeward_protocol.serving.worker import Look
from edgeward_system.resources import usable_cores

import openvino as ov  # isort: skip (the rig turns its telemetry off first)

FRAMES, ROUNDS = 12, 25
SIDE, HEIGHT, SCORE, IOU = 416, 234, 0.3, 0.45
PEER = "OpenVINO's AsyncInferQueue"


def openvino_loop(model: Path, frame: av.VideoFrame) -> Callable[[], object]:
    core, cores = ov.Core(), usable_cores()
    steps = ov.preprocess.PrePostProcessor(core.read_model(model))
    steps.input().tensor().set_element_type(ov.Type.u8).set_layout(ov.Layout("NHWC"))
    steps.input().model().set_layout(ov.Layout("NCHW"))
    settings = {"NUM_STREAMS": cores, "INFERENCE_NUM_THREADS": cores, "INFERENCE_PRECISION_HINT": "f32"}
    queue = ov.AsyncInferQueue(core.compile_model(steps.build(), "CPU", settings), cores)
    cells = np.array([(x, y, n) for n in (8, 16, 32) for y in range(SIDE // n) for x in range(SIDE // n)], np.float32)
    scaler, canvas = av.video.reformatter.VideoReformatter(), np.full((1, SIDE, SIDE, 3), 114, np.uint8)

    def decode(request: ov.InferRequest, _: object) -> None:
        rows = request.get_output_tensor().data[0]
        grid, rows = cells[likely := rows[:, 4] > SCORE], rows[likely]
        centres, sizes = (rows[:, :2] + grid[:, :2]) * grid[:, 2:], np.exp(rows[:, 2:4]) * grid[:, 2:]
        scores = rows[:, 4] * rows[:, 5:].max(axis=1)
        cv2.dnn.NMSBoxes(np.hstack([centres - sizes / 2, sizes]).tolist(), scores.tolist(), SCORE, IOU)

    def run() -> None:
        for _ in range(FRAMES):
            scaled = scaler.reformat(frame, SIDE, HEIGHT, "bgr24", interpolation="POINT", threads=1)
            canvas[0, :HEIGHT] = scaled.to_ndarray()
            queue.start_async([canvas])
        queue.wait_all()

    queue.set_callback(decode)
    return run


def main(video: Path, model: Path) -> int:
    with av.open(str(video)) as container:
        frame = next(container.decode(video=0)).reformat(1920, 1080, "yuv420p")
    with tempfile.TemporaryDirectory() as scratch, RingBuffer(1, Path(scratch)).holding(frame) as held:
        load = lay_out(model, Path(scratch), task="detect")
        threads = ThreadPoolExecutor(usable_cores())

        def side_by_side(loaded: LoadedVariant) -> None:
            assert all(threads.map(lambda _: loaded.infer_frame(look, b"").results, range(FRAMES)))

        def as_calls(loaded: LoadedVariant) -> None:
            for _ in range(FRAMES):
                loaded.infer_frame(Look(frame=held), b"")

        look = Look(frame=held, for_throughput=True)
        ours = {
            f"Edgeward, {name}": partial(side_by_side, LoadedVariant(replace(load, frame_runtime=name)))
            for name in ("onnxruntime", "openvino")
        }
        loops = {
            PEER: openvino_loop(model, frame),
            **ours,
            "all cores on each frame": partial(as_calls, LoadedVariant(load)),
        }
        costs: dict[str, list[float]] = {name: [] for name in loops}
        for _ in range(ROUNDS):
            for name, loop in loops.items():
                started = time.process_time()
                loop()
                costs[name].append((time.process_time() - started) * 1000 / FRAMES)
    ratios = {name: statistics.median(np.divide(costs[PEER], each)) for name, each in costs.items()}
    for name, each in costs.items():
        print(
            f"{name}: {statistics.median(each):.1f} ms of CPU a frame, {ratios[name]:.2f} times cheaper than the loop"
        )
    return int(max(ratios[name] for name in ours) <= 1)


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])) if len(sys.argv) == 3 else __doc__)
