"""OpenVINO on the CPU. It reads ONNX files, so autotune also tries it on ONNX Runtime's variants."""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from edgeward_bundles.folder import BundleFolder
from edgeward_bundles.manifest import Variant
from edgeward_inference.runtimes.base import Runtime
from edgeward_inference.tensors import NARROW_FLOATS, STRING, Array, Tensors, dtype_named, name_of
from edgeward_protocol import capabilities
from edgeward_protocol.errors import BadInput, EdgewardError
from edgeward_system.resources import usable_cores

_SOURCE_LOCATION = re.compile(r"(Exception from|Check '.*?' failed at) \S+:\d+:")

log = logging.getLogger(__name__)


class OpenVino(Runtime):
    """The runtime `openvino`.

    With one thread, runs go side by side in streams that share the weights. Each stream holds a copy of the graph, so
    their number grows only when more runs overlap than ever before.
    """

    is_reentrant = True

    @staticmethod
    def available() -> capabilities.Runtime | None:
        # Listing the devices would start the drivers of GPUs and NPUs too.
        if not ov.Core().get_versions("CPU"):
            return None
        return capabilities.Runtime(name="openvino", version=ov.__version__.split("-")[0], providers=("cpu",))

    def load(self, variant: Variant, release: BundleFolder, *, cache: Path, threads: int | None) -> None:
        if variant.model is None or variant.provider != "cpu":
            raise EdgewardError(f'variant "{variant.name}" is not an ONNX model for the CPU, which OpenVINO needs')
        # With 2026.5, a model that passed strings through aborted the process.
        if any(spec.dtype == STRING for spec in (*variant.inputs, *variant.outputs)):
            raise EdgewardError(f'variant "{variant.name}" has string tensors, which only ONNX Runtime serves')
        self._path, self._threads, self._outputs = release.file(variant.model), threads, variant.outputs
        # By position, since a tensor that passes straight through ends up with one name for both.
        self._inputs = [spec.name for spec in variant.inputs]
        self._settings = {
            "PERFORMANCE_HINT": "LATENCY",
            # Left alone, it computes in bf16 on Zen 4 and in f16 on Arm, and quantizes some activations as it runs.
            "INFERENCE_PRECISION_HINT": variant.options.get("precision", "f32"),
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
            # Every worker would be pinned to the same first cores.
            "ENABLE_CPU_PINNING": False,
        }
        self._changed = threading.Condition()
        self._max_streams, self._is_growing = usable_cores() if threads == 1 else 1, False
        self._streams, self._idle = 1, self._compile(1)

    def run(self, inputs: Tensors) -> Tensors:
        tensors = [_tensor(inputs[name]) for name in self._inputs]
        with self._idle_request() as (request, is_only_stream):
            try:
                if is_only_stream:
                    request.infer(tensors, share_inputs=True, share_outputs=True)
                else:
                    # `infer` would tie this thread to one stream for good, though that one may be busy.
                    request.start_async(tensors, share_inputs=True)
                    request.wait()
            except RuntimeError as error:
                raise BadInput(f"the model cannot run this input: {_short_message(error)}") from None
            found = zip(self._outputs, request.output_tensors, strict=True)
            return {spec.name: _array(tensor, spec.dtype) for spec, tensor in found}

    def placement(self) -> None:
        return None

    @contextmanager
    def _idle_request(self) -> Iterator[tuple[Any, bool]]:
        """Lend a request, and say whether its model has only one stream."""
        with self._changed:
            while not self._idle:
                if self._streams < self._max_streams and not self._is_growing:
                    self._is_growing = True
                    threading.Thread(target=self._add_streams, name="openvino-streams").start()
                self._changed.wait()
            home, request, is_only_stream = self._idle, self._idle.pop(), self._streams == 1
        try:
            yield request, is_only_stream
        finally:
            with self._changed:
                home.append(request)
                self._changed.notify()

    def _add_streams(self) -> None:
        streams = min(2 * self._streams, self._max_streams)
        try:
            requests = self._compile(streams)
        except EdgewardError as error:
            log.warning("OpenVINO stays at %d streams: %s", self._streams, error)
            return
        with self._changed:
            self._streams, self._idle, self._is_growing = streams, requests, False
            self._changed.notify_all()

    def _compile(self, streams: int) -> list[Any]:
        """Compile the model, and return a request for each stream."""
        settings = self._settings | {"NUM_STREAMS": streams, "INFERENCE_NUM_THREADS": streams * (self._threads or 0)}
        try:
            core = ov.Core()
            model = core.read_model(self._path)
            compiled = core.compile_model(model, "CPU", settings)
            requests = [compiled.create_infer_request() for _ in range(streams)]
        except Exception as error:  # its errors share no other base
            raise EdgewardError(
                f"OpenVINO {ov.__version__} cannot load {self._path.name}: {_short_message(error)}"
            ) from None
        if len(model.inputs) != len(self._inputs):
            self._inputs = [name for name in self._inputs if any(name in port.names for port in model.inputs)]
        return requests


def _tensor(array: Array) -> Array:
    """Widen ml_dtypes, which OpenVINO does not know. It casts any other array to the input's type itself."""
    return array.astype(np.float32) if name_of(array) in NARROW_FLOATS else array


def _array(tensor: Any, dtype: str) -> Array:
    # Narrow floats come as their bits, under another type of the same width.
    return np.array(tensor.data.view(dtype_named(dtype)) if dtype in NARROW_FLOATS else tensor.data, dtype_named(dtype))


def _short_message(error: Exception) -> str:
    return " ".join(_SOURCE_LOCATION.sub("", str(error)).split())[:600]
