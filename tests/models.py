"""Small ONNX models whose right answers can be told by eye. Each builder writes `path` and returns it."""

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info

COLOURS = ("red", "green", "blue")


def tensor(name, shape, element=TensorProto.FLOAT):
    return make_tensor_value_info(name, element, shape)


def save(path, nodes, inputs, outputs, weights=None, *, opset=17, ir_version=8, metadata=None, external=None):
    """`weights` maps names to arrays. `external` names a file beside the model to hold them."""
    initializers = [numpy_helper.from_array(np.asarray(value), name) for name, value in (weights or {}).items()]
    domains = sorted({node.domain for node in nodes} - {""})
    model = make_model(
        make_graph(nodes, "test", inputs, outputs, initializers),
        opset_imports=[make_opsetid("", opset), *(make_opsetid(domain, 1) for domain in domains)],
        ir_version=ir_version,
    )
    onnx.helper.set_model_props(model, metadata or {})
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=bool(external), location=external, size_threshold=0)
    return path


def affine(path, factor=2.0, **options):
    """y = x * factor, for float32 [batch, 4]."""
    nodes = [make_node("Mul", ["x", "factor"], ["y"])]
    weights = {"factor": np.full(4, factor, np.float32)}
    return save(path, nodes, [tensor("x", ["batch", 4])], [tensor("y", ["batch", 4])], weights, **options)


def identity(path, element=TensorProto.FLOAT, shape=None, **options):
    """y = x, of any type; with no shape, of any rank."""
    nodes = [make_node("Identity", ["x"], ["y"])]
    return save(path, nodes, [tensor("x", shape, element)], [tensor("y", shape, element)], **options)


def dense(path, size=256, seed=0, **options):
    """y = x @ w, for float32 [batch, size]. The file has 4 * size**2 bytes of seeded weights."""
    weights = {"w": np.random.default_rng(seed).standard_normal((size, size), np.float32)}
    nodes = [make_node("MatMul", ["x", "w"], ["y"])]
    return save(path, nodes, [tensor("x", ["batch", size])], [tensor("y", ["batch", size])], weights, **options)


def colour_classifier(path, *, mix=None, layout="NCHW", size=32, names=("image", "logits"), **options):
    """Logits of COLOURS: the mean of each channel of a picture, times the 3 by 3 matrix `mix`."""
    source, logits = names
    shape, axes = ([1, 3, size, size], [2, 3]) if layout == "NCHW" else ([1, size, size, 3], [1, 2])
    nodes = [
        make_node("ReduceMean", [source], ["means"], axes=axes, keepdims=0),
        make_node("MatMul", ["means", "mix"], [logits]),
    ]
    weights = {"mix": np.asarray(2 * np.eye(3) if mix is None else mix, np.float32)}
    return save(path, nodes, [tensor(source, shape)], [tensor(logits, [1, 3])], weights, **options)


def fixed_outputs(path, outputs, *, shape=(1, 3, 64, 64), **options):
    """Gives the arrays in `outputs`, by name, for every picture."""
    nodes = [make_node("Identity", [f"{name}.value"], [name]) for name in outputs]
    described = [
        tensor(name, value.shape, onnx.helper.np_dtype_to_tensor_dtype(value.dtype)) for name, value in outputs.items()
    ]
    weights = {f"{name}.value": value for name, value in outputs.items()}
    return save(path, nodes, [tensor("image", shape)], described, weights, **options)


def slow_affine(path, **options):
    """The same as `affine`, after a large product whose result is thrown away."""
    nodes = [
        make_node("ReduceSum", ["x"], ["total"], keepdims=0),
        make_node("Expand", ["total", "square"], ["large"]),
        make_node("MatMul", ["large", "large"], ["product"]),
        make_node("ReduceMin", ["product"], ["least"], keepdims=0),
        make_node("Min", ["least", "zero"], ["nothing"]),
        make_node("Add", ["x", "x"], ["twice"]),
        make_node("Add", ["twice", "nothing"], ["y"]),
    ]
    weights = {"square": np.array([700, 700]), "zero": np.float32(0)}
    return save(path, nodes, [tensor("x", ["batch", 4])], [tensor("y", ["batch", 4])], weights, **options)


def spot_detector(path, *, level=0.6, size=64):
    """One row of a box, a score and the class 0, around all that is brighter than `level` in a picture from 0 to 1."""
    nodes = [
        make_node("Greater", ["image", "level"], ["is_bright"]),
        make_node("Cast", ["is_bright"], ["bright"], to=1),
    ]
    for name, axes in (("x", [1, 2]), ("y", [1, 3])):
        nodes.append(make_node("ReduceMax", ["bright"], [name], axes=axes, keepdims=0))
        for last in (0, 1):
            nodes.append(make_node("ArgMax", [name], [f"{name}{last}"], axis=1, select_last_index=last))
    nodes += [
        make_node("Concat", ["x0", "y0", "x1", "y1"], ["edges"], axis=1),
        make_node("Cast", ["edges"], ["box"], to=1),
        make_node("ReduceMax", ["x"], ["score"], axes=[1]),
        make_node("Concat", ["box", "score", "zero"], ["row"], axis=1),
        make_node("Add", ["row", "past_the_end"], ["boxes"]),
    ]
    weights = {"level": np.float32(level), "zero": np.zeros((1, 1), np.float32)}
    weights["past_the_end"] = np.array([[[0, 0, 1, 1, 0, 0]]], np.float32)
    return save(path, nodes, [tensor("image", [1, 3, size, size])], [tensor("boxes", [1, 1, 6])], weights)
