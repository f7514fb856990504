"""Frames a second on 1080p H.264: a real agent, with its controller on the same cores, against the usual loop.

    python benchmarks/frames.py VIDEO MODEL.onnx

MODEL is YOLOX-nano or FastestDet, and the usual loop needs opencv-python-headless.
Targets: 1.5 times the usual loop, and a share of the ceiling, which is the number of cores divided by the CPU time of
decoding and inference alone: 90% for YOLOX-nano, and 85% for FastestDet. The agent plays the video in a loop, and is
timed from the third pass on, since a new source first loads a second copy of the model and stores its reference frames.
"""

import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from pathlib import Path

import av
import cv2
import numpy as np
import psutil
from fleet_rig import DEVICE, Rig, one_device
from frames_rig import cpu_s, encode, follow, processes

from edgeward import SettingsChange
from edgeward_system.resources import usable_cores

import onnxruntime as ort  # isort: skip (the rig turns its telemetry off first)

TARGET_RATIO, YOLOX_SHARE, FASTESTDET_SHARE = 1.5, 0.9, 0.85
FRAMES, WARM_UP, ROUNDS = 150, 20, 3
AGENT_FRAMES = 2 * (WARM_UP + FRAMES)
"""Two passes: to warm up, and again to be timed."""
SCORE, IOU = 0.3, 0.45


def has_yolox_head(session: ort.InferenceSession) -> bool:
    return len(session.get_outputs()[0].shape) == 3


def usual_loop(video: Path, model: Path) -> float:
    """As the models' own examples have it: OpenCV, NumPy, and ONNX Runtime's defaults."""
    session, capture = ort.InferenceSession(model), cv2.VideoCapture(str(video))
    name, side = session.get_inputs()[0].name, session.get_inputs()[0].shape[-1]
    is_yolox = has_yolox_head(session)
    strides = (8, 16, 32) if is_yolox else (16,)
    cells = np.array([(x, y, n) for n in strides for y in range(side // n) for x in range(side // n)], np.float32)
    for number in range(WARM_UP + FRAMES):
        if number == WARM_UP:
            started = time.perf_counter()
        picture = capture.read()[1]
        if is_yolox:
            ratio = side / max(picture.shape[:2])
            scaled = cv2.resize(picture, (int(picture.shape[1] * ratio), int(picture.shape[0] * ratio)))
            padded = np.full((side, side, 3), 114, np.uint8)
            padded[: scaled.shape[0], : scaled.shape[1]] = scaled
            rows = session.run(None, {name: np.ascontiguousarray(padded.transpose(2, 0, 1)[None], np.float32)})[0][0]
            centres, sizes = (rows[:, :2] + cells[:, :2]) * cells[:, 2:], np.exp(rows[:, 2:4]) * cells[:, 2:]
            scores = rows[:, 4] * rows[:, 5:].max(axis=1)
        else:
            tensor = np.ascontiguousarray(cv2.resize(picture, (side, side)).transpose(2, 0, 1)[None], np.float32) / 255
            rows = session.run(None, {name: tensor})[0].reshape(-1, len(cells)).T
            centres, sizes = (np.tanh(rows[:, 1:3]) + cells[:, :2]) * 16, side / (1 + np.exp(-rows[:, 3:5]))
            scores = rows[:, 0] ** 0.6 * rows[:, 5:].max(axis=1) ** 0.4
        good = scores > SCORE
        cv2.dnn.NMSBoxes(np.hstack([centres - sizes / 2, sizes])[good].tolist(), scores[good].tolist(), SCORE, IOU)
    return FRAMES / (time.perf_counter() - started)


def bare_inference(model: Path) -> Callable[[], object]:
    """Warm, and on one thread."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model, options)
    feed = {each.name: np.random.default_rng(0).random(each.shape, np.float32) for each in session.get_inputs()}
    session.run(None, feed)
    return lambda: session.run(None, feed)


def bare_costs(video: Path, model: Path) -> dict[str, float]:
    """Milliseconds of CPU for one frame, each on one thread."""
    with av.open(str(video)) as container:
        container.streams.video[0].thread_count = 1
        started = time.process_time()
        count = sum(1 for _ in container.decode(video=0))
        decoding = (time.process_time() - started) / count
    infer, started = bare_inference(model), time.process_time()
    for _ in range(FRAMES // 3):
        infer()
    return {"decoding": decoding * 1000, "inference": (time.process_time() - started) * 1000 / (FRAMES // 3)}


def bare_together(video: Path, model: Path) -> float:
    """Frames a second of nothing but decoding and inference, in turn, on every core at once."""
    infer = bare_inference(model)

    def lane(_: int) -> float:
        with av.open(str(video)) as container:
            container.streams.video[0].thread_count = 1
            started = time.perf_counter()
            for _frame in islice(container.decode(video=0), FRAMES // 3):
                infer()
            return FRAMES // 3 / (time.perf_counter() - started)

    with ThreadPoolExecutor(usable_cores()) as pool:
        return sum(pool.map(lane, range(usable_cores())))


def through_the_agent(rig: Rig, video: Path) -> tuple[float, dict[str, float]]:
    """With where the cores went: each process's milliseconds of CPU for one frame."""
    with closing(follow(rig, "model", video, SettingsChange(threshold=SCORE, loop=True))) as frames:
        first = list(islice(frames, AGENT_FRAMES))[-1]
        running = processes(rig)
        before = {name: cpu_s(process.pid) for name, process in running.items()}
        machine = psutil.cpu_times()
        last = list(islice(frames, AGENT_FRAMES))[-1]
        costs = {name: (cpu_s(each.pid) - before[name]) * 1000 / AGENT_FRAMES for name, each in running.items()}
        spent = {name: ms - getattr(machine, name) for name, ms in psutil.cpu_times()._asdict().items()}
    spare = {name: spent.get(name, 0) * 1000 / AGENT_FRAMES for name in ("idle", "steal")}
    costs |= {"other programs": sum(spent.values()) * 1000 / AGENT_FRAMES - sum((costs | spare).values()), **spare}
    assert last["frame"] - first["frame"] == AGENT_FRAMES
    finished = [frame["time"] + frame["latency_ms"] / 1000 for frame in (first, last)]
    return AGENT_FRAMES / (finished[1] - finished[0]), costs


def main(original: Path, model: Path) -> int:
    rounds, target = [], YOLOX_SHARE if has_yolox_head(ort.InferenceSession(model)) else FASTESTDET_SHARE
    with one_device() as rig:
        video = encode(original, rig.folder / "1080p.mp4", (1920, 1080), WARM_UP + FRAMES)
        rig.client.deploy(model, to=DEVICE, name="model", task="detect", wait=True)
        for _ in range(ROUNDS):
            usual, bare = usual_loop(video, model), bare_costs(video, model)
            together, (ours, costs) = bare_together(video, model), through_the_agent(rig, video)
            ceiling = usable_cores() * 1000 / sum(bare.values())
            rounds.append((ours / usual, ours / ceiling, together / ceiling))
            spent = ", ".join(f"{name} {ms:.1f}" for name, ms in (bare | costs).items())
            print(f"usual {usual:.1f}, agent {ours:.1f}, ceiling {ceiling:.1f} frames/s; ms of CPU a frame: {spent}")
    ratio, share, bare_share = map(statistics.median, zip(*rounds, strict=True))
    print(f"median: {ratio:.2f} times the usual loop, {share:.0%} of the ceiling (target {target:.0%})")
    print(f"decoding and inference alone, on {usable_cores()} cores at once, reach {bare_share:.0%} of the ceiling")
    return int(ratio < TARGET_RATIO or share < target)


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])) if len(sys.argv) == 3 else __doc__)
