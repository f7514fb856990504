"""Runs a snapshot on the NPU IP of a Versal AI Edge, through VART ML (amd/Vitis-AI, vart_ml_py_api.cpp)."""

import os
from pathlib import Path

import numpy as np
import VART

from edgeward_bundles.folder import BundleFolder
from edgeward_bundles.manifest import VART_ML, Variant
from edgeward_bundles.models.snapshot_folder import read_snapshot
from edgeward_inference.runtimes.base import Runtime
from edgeward_inference.tensors import Tensors, batch_size, dtype_named
from edgeward_protocol import capabilities
from edgeward_protocol.errors import EdgewardError


class VartMl(Runtime):
    """The runtime `vart-ml`. Its providers are the configurations of the NPU IP that the board has."""

    @staticmethod
    def available() -> capabilities.Runtime | None:
        providers = tuple(os.environ[name].lower() for name in ("NPU_IP", "NPU_IP2") if os.environ.get(name))
        return capabilities.Runtime(name=VART_ML, version="unknown", providers=providers) if providers else None

    def load(self, variant: Variant, release: BundleFolder, *, cache: Path, threads: int | None) -> None:
        if variant.model is None:
            raise EdgewardError(f'variant "{variant.name}" has no snapshot for VART ML')
        self._snapshot = read_snapshot(release.file(variant.model).parent)
        try:
            self._runner = VART.Runner(snapshot_dir=str(self._snapshot.folder))
        except RuntimeError as error:
            raise EdgewardError(
                f"VART ML refused the snapshot ({str(error).strip()}): "
                "compile it with the release of Vitis AI that the board's image is from"
            ) from None
        self._variant, self.hardware_batch = variant, self._snapshot.batch
        self._inputs, self._outputs = variant.ports[: len(variant.inputs)], variant.ports[len(variant.inputs) :]

    def run(self, inputs: Tensors) -> Tensors:
        count, batch = batch_size(inputs), self._snapshot.batch
        parts = [
            self._run_batch({name: array[start : start + batch] for name, array in inputs.items()})
            for start in range(0, count, batch)
        ]
        return {
            spec.name: np.concatenate([part[spec.name] for part in parts])
            .astype(dtype_named(spec.dtype), copy=False)
            .reshape(count, *spec.item_sizes)
            for spec in self._variant.outputs
        }

    def placement(self) -> float | None:
        """Return None if a part runs on the CPU, since the Python API does not time the subgraphs."""
        return None if self._snapshot.has_cpu_subgraphs else 1.0

    def _run_batch(self, inputs: Tensors) -> Tensors:
        given = {
            port.tensors[0]: np.moveaxis(inputs[port.name], 1, -1) if port.channels_first else inputs[port.name]
            for port in self._inputs
        }
        # VART takes the inputs in the snapshot's order, and reads past an array that is too short.
        arrays = [
            np.ascontiguousarray(given[spec.name], np.float32).reshape(len(given[spec.name]), *spec.item_sizes)
            for spec in self._snapshot.inputs
        ]
        found = dict(zip((spec.name for spec in self._snapshot.outputs), self._runner(arrays), strict=True))
        return {
            port.name: np.moveaxis(found[port.tensors[0]], -1, 1) if port.channels_first else found[port.tensors[0]]
            for port in self._outputs
        }
