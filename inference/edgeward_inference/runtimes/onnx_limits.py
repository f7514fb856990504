"""The newest IR version and opset that the installed ONNX Runtime takes. It has no call for them, so they are tried."""

from bisect import bisect_left
from collections.abc import Callable

import onnxruntime as ort

_OLD_IR_VERSION = 7
_OLD_OPSET = 13
_BEYOND_ANY = 100
FATAL_ONLY = 4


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
    """y = x, by the field numbers of onnx.proto; a device has no `onnx` package. Every number fits one byte."""

    def number(field: int, value: int) -> bytes:
        return bytes([field << 3, value])

    def nested(field: int, body: bytes) -> bytes:
        return bytes([field << 3 | 2, len(body)]) + body

    floats = nested(2, nested(1, number(1, 1)))
    node = nested(1, b"x") + nested(2, b"y") + nested(4, b"Identity")
    graph = (
        nested(1, node) + nested(2, b"g") + nested(11, nested(1, b"x") + floats) + nested(12, nested(1, b"y") + floats)
    )
    return number(1, ir_version) + nested(7, graph) + nested(8, number(2, opset))
