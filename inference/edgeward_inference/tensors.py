"""Tensor element types, and the checks and casts that fit a caller's tensors to a model's inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgeward_protocol.errors import BadInput, suggest
from edgeward_protocol.serving.tensors import TensorSpec

Array = NDArray[Any]
Tensors = dict[str, Array]

STRING = "string"
_INTEGERS = {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_NATIVE = _INTEGERS | {"bool", "float16", "float32", "float64", "complex64", "complex128"}
NARROW_FLOATS = {"bfloat16": 16, "float8_e4m3fn": 17, "float8_e4m3fnuz": 18, "float8_e5m2": 19, "float8_e5m2fnuz": 20}
"""Types that NumPy lacks, with their numbers in onnx.proto."""
DTYPES = frozenset({STRING, *_NATIVE, *NARROW_FLOATS})

_UNNAMED = ({""}, {"arr_0"})
"""A .npy file, and `numpy.savez` without a keyword."""


def dtype_named(name: str) -> "np.dtype[Any]":  # NumPy 1.21 cannot subscript it
    """Return the NumPy type with this name, or raise BadInput."""
    if name not in DTYPES:
        raise BadInput(f'"{name[:40]}" is not a tensor type: choose from {", ".join(sorted(DTYPES))}')
    if name in NARROW_FLOATS:
        import ml_dtypes

        narrow: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return narrow
    return np.dtype(object if name == STRING else name)


def name_of(array: Array) -> str:
    """Return the name of an array's element type."""
    return STRING if array.dtype.kind in "OSUT" else array.dtype.name


def is_float(name: str) -> bool:
    return "float" in name


def is_integer(name: str) -> bool:
    return name in _INTEGERS


def as_real(array: Array) -> Array:
    """Return a complex array's real and imaginary parts along a new last axis, and any other array as it is."""
    return np.stack([array.real, array.imag], axis=-1) if array.dtype.kind == "c" else array


def describe(name: str) -> str:
    """Name a tensor in a message. One from a .npy file has no name."""
    return f'tensor "{name}"' if name else "the tensor"


def fit_inputs(given: Mapping[str, Array], specs: Sequence[TensorSpec]) -> Tensors:
    """Check and cast a caller's tensors for a model's inputs. Raises BadInput, saying how they differ."""
    names = [spec.name for spec in specs]
    if set(given) in _UNNAMED and set(given) != set(names):
        if len(names) != 1:
            raise BadInput(f"one unnamed tensor was given, but {_needs(specs)}: name each, as in a .npz file")
        given = dict(zip(names, given.values(), strict=True))
    for name in given:
        if name not in names:
            raise BadInput(f'the model has no input "{name[:80]}"{suggest(name, names)}')
    for name in names:
        if name not in given:
            raise BadInput(f'input "{name}" is missing: {_needs(specs)}')
    return {spec.name: _cast(_check_shape(given[spec.name], spec), spec) for spec in specs}


def format_shape(shape: Sequence[int | str | None] | None) -> str:
    return "of any shape" if shape is None else f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def _needs(specs: Sequence[TensorSpec]) -> str:
    inputs = ", ".join(f'"{spec.name}" ({spec.dtype} {format_shape(spec.shape)})' for spec in specs)
    return f"the model takes {inputs or 'no input'}"


def _fits(shape: tuple[int, ...], spec: TensorSpec) -> bool:
    return spec.shape is None or (
        len(shape) == len(spec.shape)
        and all(size == needed for size, needed in zip(shape, spec.shape, strict=True) if isinstance(needed, int))
    )


def _check_shape(array: Array, spec: TensorSpec) -> Array:
    if _fits(array.shape, spec):
        return array
    fix = ": add the batch dimension, as in x[None]" if _fits((1, *array.shape), spec) else ""
    raise BadInput(
        f'input "{spec.name}" has the shape {format_shape(array.shape)}, '
        f"but the model needs {format_shape(spec.shape)}{fix}"
    )


def _cast(array: Array, spec: TensorSpec) -> Array:
    """Cast to the input's type. Any number may round to a float or a complex one; nothing else may change its value."""
    if spec.dtype == "float32" and array.dtype == np.float32 and array.flags.c_contiguous:
        return array
    found, needed = name_of(array), spec.dtype
    is_number = is_float(found) or is_integer(found)
    if found == needed == STRING:
        return array.astype(str).astype(object) if array.dtype.kind == "S" else array.astype(object, copy=False)
    may_round = (is_number or "complex" in found) if "complex" in needed else (is_number and is_float(needed))
    if not (found == needed or may_round or (is_integer(found) and needed != STRING)):
        raise BadInput(f'input "{spec.name}" has the type {found}, but the model needs {needed}')
    with np.errstate(all="ignore"):
        cast = array.astype(dtype_named(needed), order="C", copy=False)
        if found != needed and not np.all(np.isfinite(cast) == np.isfinite(array) if may_round else cast == array):
            raise BadInput(
                f'input "{spec.name}" has {found} values outside the range of {needed}, which the model needs'
            )
    return cast


def batch_size(inputs: Tensors) -> int:
    """Return the first dimension that all inputs share, as an accelerator with a fixed batch needs. Raises BadInput."""
    counts = {len(array) for array in inputs.values()}
    if len(counts) != 1 or 0 in counts:
        found = ", ".join(f'"{name}" has {len(array)}' for name, array in inputs.items())
        raise BadInput(f"this accelerator needs one or more items in a batch, and as many in each input: {found}")
    return counts.pop()
