"""Memory over 100,000 frames, through a real agent with tracking, a zone and a line.

    python benchmarks/frames_memory.py VIDEO [MODEL.onnx]

Without a detector of your own, a tiny one makes the run take minutes. Its box moves with the picture's colours.
Target: flat, which is taken as under 2 MB of growth in each process after the first tenth.
"""

import statistics
import sys
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
import onnx
from fleet_rig import DEVICE, one_device
from frames_rig import encode, follow, processes
from onnx import helper, numpy_helper

from edgeward import CountingLine, SettingsChange, Zone

FRAMES, STEPS, TARGET_MB = 100_000, 100, 2.0
SETTINGS = SettingsChange(
    loop=True,
    zones=(Zone(name="left", points=((0, 0), (0.5, 0), (0.5, 1), (0, 1))),),
    lines=(CountingLine(name="middle", start=(0.5, 0), end=(0.5, 1)),),
)


def tiny_detector(folder: Path) -> Path:
    shift = np.array([[20, 0, 20, 0, 0, 0], [0, 20, 0, 20, 0, 0], [10, 10, 10, 10, 0, 0]], np.float32)
    constants = {"shift": shift, "start": np.array([[[0, 0, 20, 20, 0.9, 0], *[[0] * 6] * 299]], np.float32)}
    nodes = [
        helper.make_node("ReduceMean", ["image"], ["colour"], axes=[2, 3], keepdims=0),
        helper.make_node("MatMul", ["colour", "shift"], ["moved"]),
        helper.make_node("Add", ["moved", "start"], ["boxes"]),
    ]
    image, boxes = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        for name, shape in (("image", [1, 3, 64, 64]), ("boxes", [1, 300, 6]))
    )
    weights = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "tiny", [image], [boxes], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), folder / "tiny.onnx")
    return folder / "tiny.onnx"


def main(original: Path, model: Path | None = None) -> int:
    readings: dict[str, list[float]] = {}
    with one_device() as rig:
        video = encode(original, rig.folder / "small.mp4", (160, 90), 500)
        rig.client.deploy(model or tiny_detector(rig.folder), to=DEVICE, name="model", task="detect", wait=True)
        with closing(follow(rig, "model", video, SETTINGS)) as frames:
            for step in range(1, STEPS + 1):
                found = sum(len(frame["results"]) for frame in islice(frames, FRAMES // STEPS))
                for name, process in processes(rig).items():
                    readings.setdefault(name, []).append(process.memory_info().rss / 1e6)
                if step % 10 == 0:
                    now = ", ".join(f"{name} {each[-1]:.1f} MB" for name, each in readings.items())
                    print(f"{step * FRAMES // STEPS:7} frames, {found} results lately: {now}", flush=True)
    growth = {name: statistics.median(each[-10:]) - statistics.median(each[10:20]) for name, each in readings.items()}
    print("growth:", ", ".join(f"{name} {megabytes:+.1f} MB" for name, megabytes in growth.items()))
    return int(max(growth.values()) >= TARGET_MB)


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])) if len(sys.argv) in (2, 3) else __doc__)
