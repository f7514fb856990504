"""Simulates VART ML's runner for the Versal NPU IP (amd/Vitis-AI, vart_ml_py_api.cpp), with the bundle's ONNX model."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

from edgeward_bundles.models.snapshot_folder import GRAPH, read_snapshot
from edgeward_inference.runtimes.vart.operators import to_caller, to_compiled
from edgeward_inference.tensors import Array, Tensors
from edgeward_sim.boards.board_file import read_booted_board
from edgeward_sim.vendors.accelerators.activity import accelerator_busy, machine_root
from edgeward_sim.vendors.accelerators.operation_count import count_operations
from edgeward_sim.vendors.dpu.compiler import onnx_in_place_of


class Runner:
    """Stands in for `VART.Runner`."""

    def __init__(self, snapshot_dir: str) -> None:
        if "VAISW_INSTALL_DIR" not in os.environ:
            raise RuntimeError("VAISW_INSTALL_DIR is not set.")
        self._root, self._snapshot = machine_root(), read_snapshot(Path(snapshot_dir))
        board = read_booted_board(self._root)
        if self._snapshot.npu_ip != board.software.npu_ip:
            raise RuntimeError(f"the snapshot is for {self._snapshot.npu_ip}, and the IP is {board.software.npu_ip}")
        _, variant, model = onnx_in_place_of(self._root, self._snapshot.folder / GRAPH)
        self._session = InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
        self._inputs, self._outputs = variant.ports[: len(variant.inputs)], variant.ports[len(variant.inputs) :]
        self._shapes = {spec.name: (1, *spec.item_sizes) for spec in variant.inputs}
        self._seconds = board.speed.seconds(count_operations(model, self._shapes) / 1e9) * self._snapshot.batch

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        count, specs = len(inputs[0]), self._snapshot.inputs
        if count > self._snapshot.batch:
            raise RuntimeError(f"a batch of {count} exceeds the snapshot's {self._snapshot.batch}")
        for array, spec in zip(inputs, specs, strict=True):
            if (array.shape, array.dtype.name, array.flags.c_contiguous) != (
                (count, *spec.item_sizes),
                spec.dtype,
                True,
            ):
                raise RuntimeError(f"the input {spec.name} has the wrong strides")
        with accelerator_busy(self._root, self._seconds):
            items = [
                self._run_item({spec.name: array[row : row + 1] for spec, array in zip(specs, inputs, strict=True)})
                for row in range(count)
            ]
        return [
            np.stack([item[spec.name].reshape(spec.item_sizes) for item in items]) for spec in self._snapshot.outputs
        ]

    def _run_item(self, item: Tensors) -> Tensors:
        feed = {port.name: to_caller(item, port, self._shapes[port.name]) for port in self._inputs}
        results = self._session.run([port.name for port in self._outputs], feed)
        return {
            port.tensors[0]: to_compiled(result[0], port, (-1,))
            for port, result in zip(self._outputs, results, strict=True)
        }
