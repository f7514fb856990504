"""Runs an .xmodel: its DPU subgraphs through VART, and those between and after them in NumPy."""

import logging
import os
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import vart
import xir

from edgeward_bundles.folder import BundleFolder
from edgeward_bundles.manifest import Port, Variant
from edgeward_bundles.models.onnx_file import read_onnx
from edgeward_bundles.models.vitis_releases import OPERATORS_SINCE_3, VITIS_AI_3, release_of
from edgeward_bundles.models.xmodel_file import Subgraph, XModel, read_xmodel
from edgeward_bundles.models.xmodel_graph import Operator
from edgeward_inference.runtimes.base import Runtime
from edgeward_inference.runtimes.vart.operators import (
    CONVERSIONS,
    OPERATORS,
    run_operator,
    to_caller,
    to_compiled,
    to_fixed,
    to_real,
)
from edgeward_inference.tensors import Array, Tensors, batch_size, dtype_named
from edgeward_overlays.fingerprint import Fingerprint
from edgeward_overlays.programming.kernel import ROOT_VARIABLE
from edgeward_overlays.xdputil import query_dpus
from edgeward_protocol import capabilities
from edgeward_protocol.errors import EdgewardError
from edgeward_protocol.serving.tensors import TensorSpec

_LIBRARY = "libvart-runner.so."
_LIBRARY_FOLDERS = ("usr/lib", "usr/lib64", "usr/lib/*-linux-gnu*", "usr/local/lib")

log = logging.getLogger(__name__)


class _Job(NamedTuple):
    inputs: list[Array]
    outputs: list[Array]


@dataclass
class _Times:
    dpu_s: float = 0.0
    cpu_s: float = 0.0


class DpuStage:
    """Runs one DPU subgraph through a `vart.Runner` (Vitis-AI, vart/runner/python/runner_py_module.cpp)."""

    def __init__(self, subgraph: Subgraph, runner: Any) -> None:
        self._name, self._runner = subgraph.name, runner
        types = {tensor.name: tensor.dtype for tensor in (*subgraph.inputs, *subgraph.outputs)}
        # The runner has an order of its own, and its first dimension is the hardware's batch, though the file says 1.
        self._inputs, self._outputs = (
            [(each.name, tuple(each.dims), types[each.name], each.get_attr("fix_point")) for each in tensors]
            for tensors in (runner.get_input_tensors(), runner.get_output_tensors())
        )
        self.batch: int = self._inputs[0][1][0]
        # A runner has one set of buffers on the DPU, and its binding files them under a job id that repeats.
        self._lock = threading.Lock()
        self._latest: _Job | None = None
        self._unlike_latest: _Job | None = None

    def run(self, items: Sequence[Tensors]) -> None:
        """Adds the subgraph's outputs to each of up to `batch` items."""
        # VART checks neither the size nor the strides of a buffer.
        inputs = [np.zeros(dims, dtype) for _, dims, dtype, _ in self._inputs]
        for buffer, (name, _, dtype, fix_point) in zip(inputs, self._inputs, strict=True):
            for slot, item in enumerate(items):
                buffer[slot] = to_fixed(item[name][0], fix_point, dtype)
        with self._lock:
            job = self._execute(inputs)
            self._check_not_stuck(job)
        for buffer, (name, _, _, fix_point) in zip(job.outputs, self._outputs, strict=True):
            for slot, item in enumerate(items):
                item[name] = to_real(buffer[slot : slot + 1], fix_point)

    def _execute(self, inputs: list[Array]) -> _Job:
        outputs = [np.zeros(dims, dtype) for _, dims, dtype, _ in self._outputs]
        ticket = self._runner.execute_async(inputs, outputs)
        if status := self._runner.wait(ticket) or ticket[1]:
            raise EdgewardError(f"the DPU failed with status {status} in {self._name}")
        return _Job(inputs, outputs)

    def _check_not_stuck(self, job: _Job) -> None:
        """Raise if the DPU repeats its output, as after a time-out, even on an input known to differ."""
        latest, unlike = self._latest, self._unlike_latest
        if latest and not _are_equal(latest.outputs, job.outputs):
            self._unlike_latest = latest
        elif (
            latest
            and unlike
            and not _are_equal(latest.inputs, job.inputs)
            and _are_equal(self._execute(unlike.inputs).outputs, job.outputs)
        ):
            raise EdgewardError("the DPU gives the same output for every input: it must be programmed again")
        self._latest = job


def _are_equal(ones: Sequence[Array], others: Sequence[Array]) -> bool:
    return all(map(np.array_equal, ones, others))


class _Postprocess:
    """Runs the float operators that follow an .xmodel, such as box decoding, in ONNX Runtime."""

    def __init__(self, path: Path, threads: int | None) -> None:
        # Other .xmodels need no ONNX Runtime, and a 32-bit board has none.
        from edgeward_inference.runtimes.onnx_session import OnnxSession

        self._session, self._inputs = OnnxSession(path, threads=threads), read_onnx(path).inputs

    def run(self, item: Tensors, ports: Mapping[str, Port]) -> Tensors:
        heads = {spec.name: to_caller(item, ports[spec.name], spec.sizes) for spec in self._inputs}
        return self._session.run({name: np.ascontiguousarray(head) for name, head in heads.items()})


class Vart(Runtime):
    """The runtime `vart`."""

    is_reentrant = True

    @staticmethod
    def available() -> capabilities.Runtime:
        return capabilities.Runtime(name="vart", version=_installed_version(), providers=("dpu",))

    def load(self, variant: Variant, release: BundleFolder, *, cache: Path, threads: int | None) -> None:
        if variant.model is None:
            raise EdgewardError(f'variant "{variant.name}" has no model for VART')
        path = release.file(variant.model)
        # XIR aborts the process on a damaged file, so it is read here first.
        self._model = read_xmodel(path)
        if lacking := [name for name in self._model.cpu_operators if name not in OPERATORS]:
            raise EdgewardError(f"{variant.model} needs {', '.join(lacking)} on the CPU: update this device's agent")
        _check_operators_known(self._model)
        _check_fingerprint(self._model)
        self._postprocess = _Postprocess(release.file(variant.postprocess), threads) if variant.postprocess else None
        self._variant, self._ports = variant, {port.name: port for port in variant.ports}
        self._sizes = {tensor.name: tensor.sizes for tensor in self._model.inputs}
        # The subgraphs point into the graph, so it must outlive the runners.
        self._graph = xir.Graph.deserialize(str(path))
        children = {child.get_name(): child for child in self._graph.get_root_subgraph().toposort_child_subgraph()}
        self._stages = {
            subgraph.name: DpuStage(subgraph, vart.Runner.create_runner(children[subgraph.name], "run"))
            for subgraph in self._model.dpu_subgraphs
        }
        self.hardware_batch = min(stage.batch for stage in self._stages.values())
        self.max_batch, self._latest = 1, _Times()

    def run(self, inputs: Tensors) -> Tensors:
        count, times = batch_size(inputs), _Times()
        outputs = {spec.name: _empty(spec, count) for spec in self._variant.outputs}
        for start in range(0, count, self.hardware_batch):
            numbers = range(start, min(start + self.hardware_batch, count))
            items = [self._item(inputs, number) for number in numbers]
            self._run_subgraphs(items, times)
            for number, item in zip(numbers, items, strict=True):
                self._write_outputs(item, {name: array[number : number + 1] for name, array in outputs.items()})
        self._latest = times
        return outputs

    def placement(self) -> float:
        times = self._latest
        return times.dpu_s / (times.dpu_s + times.cpu_s) if times.dpu_s else 0.0

    def _item(self, inputs: Tensors, number: int) -> Tensors:
        item = {}
        for name, array in inputs.items():
            (tensor,) = self._ports[name].tensors
            item[tensor] = to_compiled(array[number], self._ports[name], self._sizes[tensor])
        return item

    def _write_outputs(self, item: Tensors, rows: Tensors) -> None:
        found = self._postprocess.run(item, self._ports) if self._postprocess else None
        for name, row in rows.items():
            row[:] = found[name] if found else to_caller(item, self._ports[name], row.shape)

    def _run_subgraphs(self, items: Sequence[Tensors], times: _Times) -> None:
        for subgraph in self._model.subgraphs:
            if subgraph.device == "DPU":
                started = time.perf_counter()
                self._stages[subgraph.name].run(items)
                times.dpu_s += time.perf_counter() - started
            elif subgraph.device == "CPU":
                for step in subgraph.steps:
                    self._run_step(step, items, times)

    def _run_step(self, step: Operator, items: Sequence[Tensors], times: _Times) -> None:
        """Run a CPU operator, timed by the thread's clock so that a busy machine does not count against it."""
        started = time.thread_time()
        for item in items:
            item[step.output.name] = run_operator(step, [item[source] for source in step.sources])
        if step.type not in CONVERSIONS:
            times.cpu_s += time.thread_time() - started


def _empty(spec: TensorSpec, count: int) -> Array:
    return np.empty((count, *spec.item_sizes), dtype_named(spec.dtype))


def _root() -> Path:
    return Path(os.environ.get(ROOT_VARIABLE, "/"))


def _installed_version() -> str:
    """Read VART's version from the name of its library. The Python module has none."""
    paths = [path for folder in _LIBRARY_FOLDERS for path in _root().glob(f"{folder}/{_LIBRARY}*")]
    versions = [path.name.removeprefix(_LIBRARY) for path in paths]
    return max(versions, key=lambda version: (release_of(version) or (), len(version)), default="unknown")


def _check_operators_known(model: XModel) -> None:
    """Refuse the operators on which this XIR would abort. Matching does too, if the manifest names a release."""
    installed = release_of(_installed_version())
    if installed and installed < VITIS_AI_3 and (newer := OPERATORS_SINCE_3.intersection(model.built_in_operators)):
        raise EdgewardError(
            f"the model uses {', '.join(sorted(newer))}, which VART {installed} lacks: "
            f"compile it with Vitis AI {installed}, or use a board image with VART {VITIS_AI_3}"
        )


def _check_fingerprint(model: XModel) -> None:
    """Compare with the DPU's registers, as an overlay's files can be wrong. VART aborts on a mismatch."""
    if model.fingerprint is None:
        raise EdgewardError("the model has no DPU subgraph with a fingerprint: compile it with vai_c_xir")
    try:
        present = [Fingerprint.parse(core.fingerprint or "") for core in query_dpus(_root(), os.environ)]
    except EdgewardError as error:
        log.warning("the DPU's fingerprint is left for VART to check: %s", error)
        return
    if not present:
        raise EdgewardError(f"the model needs the DPU {model.fingerprint}, and no DPU is loaded")
    if model.fingerprint not in present:
        differences = "; ".join(map(str, model.fingerprint.differences(present[0])))
        raise EdgewardError(
            f"the model needs the DPU {model.fingerprint}, and the one loaded is {present[0]} ({differences}): "
            "compile it for that fingerprint"
        )
