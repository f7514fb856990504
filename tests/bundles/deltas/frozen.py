"""The two files that version-1.delta lies between. No library's choices go into their bytes."""

import hashlib

import numpy as np


def noise(name, count):
    """Between -1 and 1."""
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(4 * count), "<i4") / 2**31


def field(number, body):
    return bytes([number << 3 | 2, len(body) & 127 | 128, len(body) >> 7 & 127 | 128, len(body) >> 14]) + body


def model(tensors):
    """Only the initializers of an ONNX model, each with four rows."""
    types = {"<f4": 1, "|i1": 3, "<f2": 10}
    graph = b""
    for name, values in tensors.items():
        row = values.size // 4
        dims_and_type = bytes([8, 4, 8, row & 127 | 128, row >> 7, 16, types[values.dtype.str]])
        graph += field(5, dims_and_type + field(8, name.encode()) + field(9, values.tobytes()))
    return field(7, graph)


def frozen_pair():
    factors = np.repeat([0.7, 1.1, 1.3, 1.9], 256)
    old = {
        "same": noise("same", 300).astype("<f4"),
        "tuned": (noise("tuned", 2048) * noise("sizes", 2048)).astype("<f4"),
        "refolded": noise("refolded", 1024).astype("<f4"),
        "half": noise("half", 1024).astype("<f2"),
        "widened": noise("widened", 400).astype("<f2").astype("<f4"),
        "int8": (noise("int8", 1024) * 60).astype("i1"),
        "repeats": noise("repeats", 1200).astype("<f2"),
        "replaced": (noise("replaced", 1000) * 1e9).astype("<f4"),
    }
    new = old | {
        "tuned": (old["tuned"] + noise("steps", 2048) / 2000).astype("<f4"),
        "refolded": (old["refolded"] * factors).astype("<f4"),
        "half": (old["half"] * factors).astype("<f4").astype("<f2"),
        "widened": (old["widened"] + noise("steps", 400) / 50).astype("<f4").astype("<f2").astype("<f4"),
        "int8": np.rint(old["int8"] * factors).astype("i1"),
        "repeats": np.roll(old["repeats"], 5),
        "replaced": noise("other", 1000).astype("<f4"),
    }
    return model(old), model(new)
