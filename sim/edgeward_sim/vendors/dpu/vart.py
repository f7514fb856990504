"""Simulates VART's runner (Vitis-AI, vart/runner/python/runner_py_module.cpp) and the contiguous memory (CMA) that a
machine's workers share.
"""

import os
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

import psutil

from edgeward_agent.probes.capabilities import SIMULATOR_FOLDER
from edgeward_inference.tensors import Array, Tensors
from edgeward_protocol.serving.tensors import TensorSpec
from edgeward_sim.boards.board_file import read_booted_board
from edgeward_sim.vendors.accelerators.activity import accelerator_busy, machine_root
from edgeward_sim.vendors.accelerators.faults import is_stuck
from edgeward_sim.vendors.dpu.core import Core, read_program
from edgeward_sim.vendors.dpu.xir import Subgraph, Tensor, abort
from edgeward_sim.vendors.fpga.loaded_designs import loaded_dpu

_TAKEN = f"{SIMULATOR_FOLDER}/cma"


def free_cma_bytes(root: Path) -> int:
    holders = [path for path in (root / _TAKEN).glob("*") if psutil.pid_exists(int(path.name))]
    return read_booted_board(root).cma_mib * 2**20 - sum(
        int(size) for path in holders for size in path.read_text().split()
    )


def allocate_cma(root: Path, size: int) -> bool:
    if size > free_cma_bytes(root):
        return False
    (root / _TAKEN).mkdir(exist_ok=True)
    with (root / _TAKEN / str(os.getpid())).open("a") as file:
        file.write(f"{size}\n")
    return True


class Runner:
    """Stands in for `vart.Runner`."""

    @staticmethod
    def create_runner(subgraph: Subgraph, mode: str = "") -> "Runner":
        return Runner(subgraph)

    def __init__(self, subgraph: Subgraph) -> None:
        self._root, graph, read = machine_root(), subgraph.graph, subgraph.read
        if read is None or read.device != "DPU":
            abort(f"{subgraph.get_name()} has no runner: it is no DPU subgraph")
        if (dpu := loaded_dpu(self._root)) is None:
            abort("no DPU is loaded")
        if not allocate_cma(self._root, read.memory_bytes):
            abort(f"cannot allocate {read.memory_bytes} bytes of CMA: {free_cma_bytes(self._root)} are free")
        if (program := read_program(graph.path)) is None:
            from edgeward_sim.vendors.dpu.compiler import program_from_bundle

            program = program_from_bundle(self._root, graph.path, graph.model, read)
        print(f"simulated DPU: {read.name} runs as the ONNX model in int8, on this machine's CPU", file=sys.stderr)
        self._fingerprint, self._batch, self._core = read.fingerprint, dpu.batch, Core(program, read)
        # A real runner's order is its own, so a caller that counts on the file's must fail here too.
        self._inputs, self._outputs = self._tensors(read.inputs[::-1]), self._tensors(read.outputs[::-1])
        subgraphs = graph.model.dpu_subgraphs
        whole = sum(each.operations for each in subgraphs)
        share = read.operations / whole if whole else 1 / len(subgraphs)
        # The model zoo's frames a second count every place of the batch.
        self._seconds = read_booted_board(self._root).speed.seconds(whole / 1e9) * share * dpu.batch
        self._latest: list[Tensors] = []
        self._in_use = threading.Lock()

    def get_input_tensors(self) -> list[Tensor]:
        return self._inputs

    def get_output_tensors(self) -> list[Tensor]:
        return self._outputs

    def execute_async(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> tuple[int, int]:
        """Run a batch. As on a real DPU, the work is done before this returns."""
        # A real runner would mix the two jobs' buffers, with no error.
        if not self._in_use.acquire(blocking=False):
            abort("a runner got a job before its last one was waited for")
        self._check_fingerprint()
        for buffer, tensor in zip((*inputs, *outputs), (*self._inputs, *self._outputs), strict=True):
            if (list(buffer.shape), buffer.dtype.name, buffer.flags.carray) != (tensor.dims, tensor.dtype, True):
                abort(f"the buffer of {tensor.name} is no writable {tensor.dtype} {tensor.dims}")
        with accelerator_busy(self._root, self._seconds):
            if not (self._latest and is_stuck(self._root)):
                named = list(zip(self._inputs, inputs, strict=True))
                self._latest = [
                    self._core.compute({tensor.name: buffer[slot : slot + 1] for tensor, buffer in named})
                    for slot in range(self._batch)
                ]
            for tensor, buffer in zip(self._outputs, outputs, strict=True):
                for slot, item in enumerate(self._latest):
                    if tensor.name in item:
                        buffer[slot] = item[tensor.name][0]
        return 1, 0

    def wait(self, job: tuple[int, int]) -> int:
        self._in_use.release()
        return 0

    def _tensors(self, specs: Sequence[TensorSpec]) -> list[Tensor]:
        return [Tensor(spec.name, [self._batch, *spec.item_sizes], spec.dtype, spec.fix_point) for spec in specs]

    def _check_fingerprint(self) -> None:
        """Abort on a mismatch. VART checks at a run, and not before (dpu_runner_base_imp.cpp)."""
        dpu = loaded_dpu(self._root)
        if dpu is None:
            abort("the DPU has been programmed away")
        if self._fingerprint and self._fingerprint.value != int(dpu.fingerprint, 16):
            abort(f"fingerprint check failure: the model has {self._fingerprint}, and the DPU {dpu.fingerprint}")
