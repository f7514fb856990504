"""The int8 ONNX program that replaces a DPU subgraph's machine code, and the core that runs it."""

import math
from collections.abc import Mapping
from pathlib import Path

import msgspec
import numpy as np
import onnxruntime as ort
from msgspec import Struct
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

from edgeward_agent.probes.cpu_and_memory import probe_cpu
from edgeward_agent.probes.sysfs import SysfsPath
from edgeward_bundles.manifest import Port
from edgeward_bundles.models import xmodel_graph as xir
from edgeward_bundles.models.protobuf import Message
from edgeward_bundles.models.xmodel_file import Subgraph
from edgeward_inference.runtimes.onnx_session import FATAL_ONLY
from edgeward_inference.runtimes.vart.operators import to_caller, to_compiled, to_fixed, to_real
from edgeward_inference.tensors import Array, Tensors
from edgeward_overlays.formats.kinds import STAND_IN_MARK, FileKind
from edgeward_overlays.formats.parsing import map_file

_MARK = b"EDGEWARD-PROGRAM:"

_NEAREST_TO_CERTAIN = 1e-7


class Program(Struct, frozen=True, kw_only=True):
    """What a simulated DPU runs in place of a subgraph's machine code."""

    model: bytes
    """ONNX, quantized to 8 bits."""
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    """From its tensors to the subgraph's."""
    shapes: dict[str, tuple[int, ...]]
    """Of its inputs."""


def as_filler(program: Program) -> bytes:
    """Encode a program for a stand-in .xmodel, which carries it where a real one has its weights."""
    return _MARK + msgspec.msgpack.encode(program)


def read_program(xmodel: Path) -> Program | None:
    with map_file(xmodel, FileKind.XMODEL) as contents:
        attributes: Mapping[str, Message] = xir.read_attributes(Message.of(contents), xir.GRAPH_ATTRIBUTES)
        filler = attributes[STAND_IN_MARK].child(xir.BYTES).data(1) if STAND_IN_MARK in attributes else b""
    return msgspec.msgpack.decode(filler[len(_MARK) :], type=Program) if filler.startswith(_MARK) else None


class Core:
    """The arithmetic of a simulated DPU, from one item's integers to its outputs."""

    def __init__(self, program: Program, subgraph: Subgraph) -> None:
        options = ort.SessionOptions()
        options.log_severity_level = FATAL_ONLY
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # Sums of 8-bit products saturate on an x86 processor that lacks VNNI. The cure halves the speed.
        if not any("vnni" in name for name in probe_cpu(SysfsPath(Path("/"))).instruction_sets):
            options.add_session_config_entry("session.x64quantprecision", "1")
        # Not `ort.InferenceSession`, which on a simulated board has the pace of the board's processor.
        self._session = InferenceSession(program.model, options, ["CPUExecutionProvider"])
        self._inputs, self._outputs, self._shapes = program.inputs, program.outputs, program.shapes
        self._specs = {tensor.name: tensor for tensor in (*subgraph.inputs, *subgraph.outputs)}
        self._for_zeros: Tensors | None = None

    def compute(self, item: Mapping[str, Array]) -> Tensors:
        """Run one item. Unused slots of a batch hold zeros, whose result is computed only once."""
        if any(array.any() for array in item.values()):
            return self._compute(item)
        self._for_zeros = self._for_zeros or self._compute(item)
        return self._for_zeros

    def _compute(self, item: Mapping[str, Array]) -> Tensors:
        real = {name: to_real(array, self._specs[name].fix_point) for name, array in item.items()}
        feed = {port.name: to_caller(real, port, self._shapes[port.name]) for port in self._inputs}
        results = self._session.run([port.name for port in self._outputs], feed)
        return {
            name: to_fixed(values, self._specs[name].fix_point or 0, self._specs[name].dtype)
            for port, result in zip(self._outputs, results, strict=True)
            for name, values in self._split(result[0], port).items()
        }

    def _split(self, item: Array, port: Port) -> Tensors:
        shapes = [self._specs[name].sizes for name in port.tensors]
        cells = to_compiled(item, port, (-1, shapes[0][-1]))
        if port.sigmoid_from is not None:
            shares = np.clip(cells[:, port.sigmoid_from :], _NEAREST_TO_CERTAIN, 1 - _NEAREST_TO_CERTAIN)
            cells[:, port.sigmoid_from :] = np.log(shares / (1 - shares))
        parts = np.split(cells, np.cumsum([math.prod(shape[:-1]) for shape in shapes])[:-1])
        return {name: part.reshape(shape) for name, part, shape in zip(port.tensors, parts, shapes, strict=True)}
