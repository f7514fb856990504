"""The CPU's part of running an .xmodel: fixed-point conversion, tensor layouts, and the operators that Vitis AI's
compiler leaves to it, as xir/src/xir/op/built_in_ops.cpp defines them.

Values are real numbers throughout; a fixed-point tensor holds only those that its integers can stand for.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from edgeward_bundles.manifest import Port
from edgeward_bundles.models.xmodel_graph import Operator
from edgeward_inference.tasks.decoders.base import sigmoid, softmax
from edgeward_inference.tensors import Array
from edgeward_protocol.errors import EdgewardError

ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "DPU_ROUND": lambda values: np.floor(values + 0.5),
    "STD_ROUND": lambda values: np.trunc(values + np.copysign(0.5, values)),
    "PY3_ROUND": np.rint,
}
"""By XIR's `round_mode`: halves go up, away from zero, or to the even number."""

Compute = Callable[[Operator, Sequence[Array]], Any]

_RESHAPING = ("reshape", "reshape-fix", "flatten", "squeeze", "identity", "download", "upload")
CONVERSIONS = frozenset({"fix2float", "float2fix", "fix", *_RESHAPING})
"""They change how a tensor is stored, and compute nothing."""


def to_fixed(values: Array, fix_point: int, dtype: str = "int8", rounding: str = "DPU_ROUND") -> Array:
    """Quantize to a DPU's integers. VART's own conversion truncates and wraps (tensor_buffer.cpp)."""
    limits = np.iinfo(dtype)
    with np.errstate(all="ignore"):
        scaled = ROUNDINGS[rounding](values.astype(np.float32, copy=False) * np.float32(2.0**fix_point))
        fixed: Array = np.clip(scaled, limits.min, limits.max).astype(dtype)
    return fixed


def to_real(values: Array, fix_point: int | None) -> Array:
    real: Array = values.astype(np.float32) * np.float32(2.0 ** -(fix_point or 0))
    return real


def to_compiled(item: Array, port: Port, sizes: Sequence[int]) -> Array:
    """Lay out one item of a caller's batch as the .xmodel's tensor."""
    return (np.moveaxis(item, 0, -1) if port.channels_first else item).reshape(sizes)


def to_caller(tensors: Mapping[str, Array], port: Port, sizes: Sequence[int]) -> Array:
    """Lay out the .xmodel's tensors as one item of the caller's output."""
    parts = [tensors[name] for name in port.tensors]
    item = parts[0][0] if len(parts) == 1 else np.concatenate([part.reshape(-1, part.shape[-1]) for part in parts])
    if port.sigmoid_from is not None:
        item[:, port.sigmoid_from :] = sigmoid(item[:, port.sigmoid_from :])
    return (np.moveaxis(item, -1, 0) if port.channels_first else item).reshape(sizes)


def _attribute(step: Operator, name: str, default: Any = None) -> Any:
    return step.attributes.get(name, default)


def _constant(step: Operator, _: Sequence[Array]) -> Array:
    return to_real(np.frombuffer(step.data, step.output.dtype), step.output.fix_point)


def _each(function: Callable[[Array], Any]) -> Compute:
    return lambda _, inputs: function(inputs[0])


def _between(function: Callable[[Array, Array], Any]) -> Compute:
    return lambda _, inputs: reduce(function, inputs)


def _along(function: Callable[..., Any]) -> Compute:
    return lambda step, inputs: function(inputs[0], axis=_attribute(step, "axis"))


def _choice(step: Operator, name: str, default: str, choices: Mapping[str, Any]) -> Any:
    if (value := _attribute(step, name, default)) not in choices:
        raise EdgewardError(f"{step.type} with {name} {value} cannot run on the CPU: replace it in the model")
    return choices[value]


def _strided_slice(step: Operator, inputs: Sequence[Array]) -> Array:
    def is_set(mask: str, axis: int) -> bool:
        return bool(_attribute(step, mask, 0) >> axis & 1)

    bounds = zip(*(_attribute(step, name) for name in ("begin", "end", "strides")), strict=True)
    index = tuple(
        begin
        if is_set("shrink_axis_mask", axis)
        else slice(None if is_set("begin_mask", axis) else begin, None if is_set("end_mask", axis) else end, stride)
        for axis, (begin, end, stride) in enumerate(bounds)
    )
    return np.asarray(inputs[0][index])


def _elementwise(step: Operator, inputs: Sequence[Array]) -> Any:
    combine = _choice(step, "type", "ADD", {"ADD": np.add, "SUB": np.subtract, "MUL": np.multiply})
    limits = {"": (-np.inf, np.inf), "NONE": (-np.inf, np.inf), "RELU": (0, np.inf), "RELU6": (0, 6)}
    return np.clip(reduce(combine, inputs), *_choice(step, "nonlinear", "NONE", limits))


def _pad(step: Operator, inputs: Sequence[Array]) -> Any:
    mode = _choice(step, "mode", "CONSTANT", {name: name.lower() for name in ("CONSTANT", "SYMMETRIC", "REFLECT")})
    return np.pad(inputs[0], np.reshape(_attribute(step, "paddings"), (-1, 2)), mode)


def _pool(step: Operator, inputs: Sequence[Array]) -> Any:
    """Pool an NHWC tensor. XIR lists the width before the height."""
    is_max = _choice(step, "type", "MAX", {"MAX": True, "AVG": False})
    (width, height), (across, down) = _attribute(step, "kernel"), _attribute(step, "stride")
    left, right, top, bottom = _attribute(step, "pad", (0, 0, 0, 0))
    _, rows, columns, _ = step.output.sizes
    # One more stride of padding holds the last window of an output whose size was rounded up.
    pads = ((0, 0), (top, bottom + down), (left, right + across), (0, 0))
    padded = np.pad(inputs[0], pads, constant_values=-np.inf if is_max else 0)
    windows = sliding_window_view(padded, (height, width), (1, 2))[:, ::down, ::across][:, :rows, :columns]
    return windows.max((-2, -1)) if is_max else windows.sum((-2, -1)) * _dpu_reciprocal(height, width)


def _dpu_reciprocal(height: int, width: int) -> float:
    """Return the fraction by which a DPU averages a window (vai_library/cpu_task/ops/pool-fix)."""
    squares, area = {3: 7 / 64, 5: 10 / 256, 6: 7 / 256, 7: 21 / 1024, 14: 21 / 4096}, height * width
    if height == width and height in squares:
        return squares[height]
    fractions = [round((1 << shift) / area) / (1 << shift) for shift in range(math.ceil(math.log2(area * 128)))]
    return min(fractions, key=lambda fraction: abs(fraction - 1 / area))


def _matmul(step: Operator, inputs: Sequence[Array]) -> Any:
    left, right = (
        values.swapaxes(-1, -2) if _attribute(step, name) else values
        for name, values in zip(("transpose_a", "transpose_b"), inputs[:2], strict=True)
    )
    return sum(inputs[2:], left @ right)


ADDED_OPERATORS: dict[str, Compute] = {
    **dict.fromkeys(("strided_slice", "strided_slice-fix"), _strided_slice),
    "eltwise-fix": _elementwise,
    "hard-sigmoid": _each(lambda values: np.clip(values / 6 + 0.5, 0, 1)),
    # A DPU's sixth is 2731 / 2**14.
    "hard-sigmoid-fix": _each(lambda values: np.clip((values + 3) * (2731 / 2**14), 0, 1)),
    "pad-fix": _pad,
    "pool-fix": _pool,
    "matmul": _matmul,
}
"""Those that only an agent with the feature `vart.operators.v2` has."""

OPERATORS: dict[str, Compute] = {
    **ADDED_OPERATORS,
    **dict.fromkeys(CONVERSIONS, _each(np.asarray)),
    **dict.fromkeys(("const", "const-fix"), _constant),
    **dict.fromkeys(("concat", "concat-fix"), lambda step, inputs: np.concatenate(inputs, _attribute(step, "axis"))),
    "transpose": lambda step, inputs: inputs[0].transpose(_attribute(step, "order")),
    "softmax": lambda step, inputs: softmax(inputs[0], _attribute(step, "axis", -1)),
    "sigmoid": _each(sigmoid),
    "swish": _each(lambda values: values * sigmoid(values)),
    "tanh": _each(np.tanh),
    "exp": _each(np.exp),
    "neg": _each(np.negative),
    "relu": _each(lambda values: np.maximum(values, 0)),
    "relu6": _each(lambda values: np.clip(values, 0, 6)),
    "add": _between(np.add),
    "sub": _between(np.subtract),
    "mul": _between(np.multiply),
    "div": _between(np.divide),
    "reduction_max": _along(np.max),
    "reduction_mean": _along(np.mean),
    "reduction_sum": _along(np.sum),
}


def run_operator(step: Operator, inputs: Sequence[Array]) -> Array:
    """Run an operator on one item of a batch, which is what the shapes in an .xmodel describe."""
    with np.errstate(all="ignore"):
        result: Array = np.asarray(OPERATORS[step.type](step, inputs), np.float32).reshape(step.output.sizes)
    fix_point, dtype = step.output.fix_point, step.output.dtype
    if step.type == "fix":
        fix_point, dtype = _attribute(step, "fix_point"), f"int{_attribute(step, 'bit_width', 8)}"
    if fix_point is None:
        return result
    return to_real(to_fixed(result, fix_point, dtype, _attribute(step, "round_mode", "DPU_ROUND")), fix_point)
