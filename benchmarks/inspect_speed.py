"""`edgeward inspect` on a 100 MB file of each large kind, as a whole process. The target is 0.5 s.

Each row also gives the ratio to `edgeward inspect` on a tiny file, which is what starting the command costs.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from edgeward_bundles.inspection import inspect_file
from edgeward_overlays.formats import xclbin
from edgeward_overlays.formats.kinds import XCLBIN_MAGIC
from edgeward_protocol.serving.tensors import TensorSpec
from edgeward_sim.stand_ins.design import Design
from edgeward_sim.stand_ins.overlay import write_overlay
from edgeward_sim.stand_ins.xmodel import OnCpu, OnDpu, write_xmodel

TARGET_SECONDS = 0.5
SIZE = 100_000_000
LAYERS = 1000
RUNS = 5
EDGEWARD = Path(sys.executable).with_name("edgeward")


def write_onnx(path: Path) -> Path:
    side = int((SIZE / LAYERS / 4) ** 0.5) + 1
    weights = [numpy_helper.from_array(np.ones((side, side), np.float32), f"w{n}") for n in range(LAYERS)]
    nodes = [helper.make_node("Gemm", [f"t{n}", f"w{n}"], [f"t{n + 1}"], alpha=1.0, transB=1) for n in range(LAYERS)]
    first, last = (helper.make_tensor_value_info(f"t{n}", onnx.TensorProto.FLOAT, [1, side]) for n in (0, LAYERS))
    onnx.save(helper.make_model(helper.make_graph(nodes, "chain", [first], [last], weights)), path)
    return path


def write_xclbin(path: Path, bit: bytes) -> Path:
    start = xclbin.HEADER.size + xclbin.SECTION.size
    header = xclbin.HEADER.pack(XCLBIN_MAGIC, start + len(bit), b"", bytes(16), b"", 1)
    path.write_bytes(header + xclbin.SECTION.pack(xclbin.BITSTREAM, b"", start, len(bit)) + bit)
    return path


def write_files(folder: Path) -> list[Path]:
    filler, design = os.urandom(SIZE), Design(part="xck26")
    images = [write_overlay(folder / name, design, (), filler=filler) for name in ("a.bit", "a.bin", "a.pdi")]
    tensors = [TensorSpec(name=f"t{n}", dtype="int8", shape=(1, 8), fix_point=4) for n in range(LAYERS // 4)]
    layout = [stage for tensor in tensors[1:] for stage in (OnDpu((tensor,)), OnCpu(("tanh",), 4))]
    return [
        *images,
        write_xclbin(folder / "a.xclbin", images[0].read_bytes()),
        write_xmodel(folder / "a.xmodel", "0x101000056010407", tensors[:1], layout, filler=filler),
        write_onnx(folder / "a.onnx"),
    ]


def seconds(work) -> float:
    times = []
    for _ in range(RUNS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def run(*command) -> float:
    return seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))


def children_cpu() -> float:
    times = os.times()
    return times.children_user + times.children_system


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        files = write_files(Path(name))
        tiny = run(EDGEWARD, "inspect", write_overlay(Path(name, "tiny.bit"), Design(part="xck26"), ()), "--json")
        print(f"tiny      {tiny:.3f} s")
        slowest = 0.0
        for path in files:
            before = children_cpu()
            whole, reader = run(EDGEWARD, "inspect", path, "--json"), seconds(lambda path=path: inspect_file(path))
            cpu = (children_cpu() - before) / RUNS
            slowest = max(slowest, whole)
            print(f"{path.suffix:8}  {whole:.3f} s  {whole / tiny:.2f} x tiny  CPU {cpu:.3f} s  reader {reader:.4f} s")
        loading = run(sys.executable, "-c", "import onnx, sys; onnx.load(sys.argv[1])", files[-1])
        print(f"onnx.load {loading:.3f} s  {loading / whole:.1f} x inspect")
    print(f"slowest {slowest:.3f} s: target of {TARGET_SECONDS} s {'met' if slowest < TARGET_SECONDS else 'MISSED'}")
    return slowest >= TARGET_SECONDS


if __name__ == "__main__":
    sys.exit(main())
