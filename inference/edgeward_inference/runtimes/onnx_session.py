"""ONNX Runtime sessions for tensors of every type, for workers and builds. It also finds the newest IR version and
opset by trial, as ONNX Runtime has no call for them.
"""

import ctypes
import re
import sys
from bisect import bisect_left
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from edgeward_inference.runtimes.onnx_providers import PROVIDERS
from edgeward_inference.tensors import NARROW_FLOATS, Array, Tensors, dtype_named, name_of
from edgeward_protocol.errors import BadInput, EdgewardError

_OLD_IR_VERSION = 7
_OLD_OPSET = 13
_BEYOND_ANY = 100
FATAL_ONLY = 4

_CPU = PROVIDERS["cpu"]
_NARROW_NAMES = {number: name for name, number in NARROW_FLOATS.items()}

_PREAMBLE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:|\S+\.(?:cc|h):\d+ [^(]*\(.*?\) (?:const )?"
)
# ONNX Runtime's onnxruntime_pybind_state.cc has the first wording, and its provider_options_utils.h the second.
_REFUSED_OPTION = re.compile(r"""(?:Invalid \w+ EP option|Unknown provider option): "?(\w+)""")

if sys.platform == "win32":
    # There it also writes events for Windows to collect.
    ort.disable_telemetry_events()


class UnknownOption(EdgewardError):
    """The installed release of a provider has no such option."""

    def __init__(self, provider: str, option: str) -> None:
        super().__init__(
            f'{provider} of ONNX Runtime {ort.__version__} has no option "{option}": '
            "remove it from the variant's options, or install a release that has it"
        )
        self.option = option


def max_ir_version() -> int:
    return _last(_OLD_IR_VERSION, lambda version: _loads(version, _OLD_OPSET))


def max_opset() -> int:
    return _last(_OLD_OPSET, lambda opset: _loads(_OLD_IR_VERSION, opset))


def _last(first: int, works: Callable[[int], bool]) -> int:
    return first - 1 + bisect_left(range(first, _BEYOND_ANY), True, key=lambda number: not works(number))


def _loads(ir_version: int, opset: int) -> bool:
    options = ort.SessionOptions()
    options.log_severity_level = FATAL_ONLY
    options.intra_op_num_threads = 1
    try:
        ort.InferenceSession(_identity(ir_version, opset), options, ["CPUExecutionProvider"], enable_fallback=0)
    except Exception:  # its errors share no other base
        return False
    return True


def _identity(ir_version: int, opset: int) -> bytes:
    """Encode the model y = x by the field numbers of onnx.proto; a device has no `onnx` package."""
    floats = encode_field(2, encode_field(1, encode_integer(1, 1)))
    node = encode_field(1, encode_field(1, b"x"), encode_field(2, b"y"), encode_field(4, b"Identity"))
    x, y = encode_field(11, encode_field(1, b"x"), floats), encode_field(12, encode_field(1, b"y"), floats)
    graph = encode_field(7, node, encode_field(2, b"g"), x, y)
    return encode_integer(1, ir_version) + graph + encode_field(8, encode_integer(2, opset))


def encode_field(number: int, *parts: bytes) -> bytes:
    """Encode a length-delimited protobuf field."""
    return b"".join([_varint(number << 3 | 2), _varint(sum(map(len, parts))), *parts])


def encode_integer(number: int, value: int) -> bytes:
    return _varint(number << 3) + _varint(value)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


_NARROW_TYPES = {f"tensor({name.replace('_', '')})" for name in NARROW_FLOATS}


class OnnxSession:
    """A session that never falls back to the CPU, and raises Edgeward's errors."""

    def __init__(
        self,
        model: Path,
        *,
        provider: str = _CPU,
        options: dict[str, str] | None = None,
        threads: int | None = None,
        profile: Path | None = None,
        device: Any = None,
    ) -> None:
        """Load `model`. A plug-in provider needs its `device`."""
        settings = ort.SessionOptions()
        settings.intra_op_num_threads = threads or 0
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if provider == _CPU:
            # Every error comes back as an exception too. An accelerator's warnings stay, for the log.
            settings.log_severity_level = FATAL_ONLY
        if profile:
            settings.enable_profiling = True
            settings.profile_file_prefix = str(profile)
        try:
            if device:
                settings.add_provider_for_devices([device], options or {})
            providers = None if device else [(provider, options or {})]
            self._session = ort.InferenceSession(str(model), settings, providers, enable_fallback=0)
        except Exception as error:  # its errors share no other base
            if refused := _REFUSED_OPTION.search(str(error)):
                raise UnknownOption(provider, refused[1]) from None
            raise EdgewardError(
                f"ONNX Runtime {ort.__version__} cannot load {model.name}: {_short_message(error)}"
            ) from None
        # A provider that is absent, or whose libraries are, silently gives a CPU session.
        if provider not in self._session.get_providers():
            raise EdgewardError(f"ONNX Runtime {ort.__version__} fell back to the CPU: {provider} did not start")
        self._session.disable_fallback()
        self._provider = provider
        self._outputs = [output.name for output in self._session.get_outputs()]
        self._has_narrow_output = any(output.type in _NARROW_TYPES for output in self._session.get_outputs())

    def run(self, inputs: Tensors) -> Tensors:
        try:
            return dict(zip(self._outputs, self._run(inputs), strict=True))
        except Exception as error:
            # On the CPU a proven model fails only on its input; elsewhere it may be the device.
            is_input = self._provider == _CPU or type(error).__name__ == "InvalidArgument"
            raise (BadInput if is_input else EdgewardError)(
                f"the model cannot run this input: {_short_message(error)}"
            ) from None

    def end_profile(self) -> Path:
        return Path(self._session.end_profiling())

    def _run(self, inputs: Tensors) -> list[Array]:
        if self._has_narrow_output:
            values = {name: _value(array) for name, array in inputs.items()}
            return [_array(value) for value in self._session.run_with_ort_values(None, values)]
        feed = {name: _value(array) if _is_narrow(array) else array for name, array in inputs.items()}
        return list(self._session.run(None, feed))


def _is_narrow(array: Array) -> bool:
    """Whether an array is bfloat16 or float8. Its item size is far quicker to test than its name."""
    return array.itemsize <= 2 and name_of(array) in NARROW_FLOATS


def _value(array: Array) -> Any:
    if number := NARROW_FLOATS.get(name_of(array)):
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(f"u{array.itemsize}"), number)
    return ort.OrtValue.ortvalue_from_numpy(array)


def _array(value: Any) -> Array:
    name = _NARROW_NAMES.get(value.element_type())
    if name is None:
        return np.array(value.numpy())
    array = np.empty(value.shape(), dtype_named(name))
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


def _short_message(error: Exception) -> str:
    """Return an error's text without the status code and the C++ source location."""
    return " ".join(_PREAMBLE.sub("", str(error)).split())[:600]
