"""The operators of an .xmodel. Field numbers are those of Vitis AI's xir/proto/graph_proto_v2.proto."""

from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter
from typing import TypeVar

from msgspec import Struct

from edgeward_bundles.models.protobuf import Message
from edgeward_overlays.formats.parsing import Malformed
from edgeward_protocol.serving.tensors import TensorSpec

GRAPH_NAME, GRAPH_OPS, GRAPH_ROOT, GRAPH_ATTRIBUTES = 1, 5, 10, 11
SUBGRAPH_NAME, SUBGRAPH_OPS, SUBGRAPH_ATTRIBUTES, SUBGRAPH_CHILDREN = 1, 3, 5, 10
OP_NAME, OP_TYPE, OP_ATTRIBUTES, OP_ARGUMENTS, OP_TENSOR = 1, 2, 3, 4, 5
ARGUMENT_NAME, ARGUMENT_OPS = 1, 2
TENSOR_NAME, TENSOR_DIMS, TENSOR_TYPE, TENSOR_BITS, TENSOR_ATTRIBUTES = 1, 2, 5, 6, 10
KEY, VALUE = 1, 2
BOOL, INT32, UINT32, INT64, UINT64, STRING, BYTES, INT32_LIST, INT32_MAP = 4, 5, 6, 7, 8, 11, 12, 14, 22
STRING_MAP = 26

MAX_OPERATORS = 50_000

# xir::DataType. XINT and XUINT, 2 and 3, are the fixed-point forms.
_TYPES = {0: "int", 1: "uint", 2: "int", 3: "uint", 4: "float", 5: "bfloat"}

Attribute = bool | int | str | tuple[int, ...]
T = TypeVar("T")


class Operator(Struct, frozen=True, kw_only=True):
    """One node of an .xmodel's graph."""

    name: str
    type: str
    inputs: tuple[str, ...]
    """The names of the operators that feed it: the argument `input` first, then any other, such as `bias`."""
    sources: tuple[str, ...]
    """The names of their tensors."""
    output: TensorSpec
    attributes: dict[str, Attribute]
    """Those that are flags, integers, texts or lists of integers."""
    data: bytes = b""
    """Of a constant."""


class Graph:
    """An .xmodel's operators, each decoded only on demand: a DPU's hundreds have dozens of attributes each."""

    def __init__(self, graph: Message) -> None:
        self._ops = {op.text(OP_NAME): op for op in graph.children(GRAPH_OPS, MAX_OPERATORS)}
        self.types = {name: op.text(OP_TYPE) for name, op in self._ops.items()}
        self.producers = {name: _producers(op) for name, op in self._ops.items()}
        self.consumers: dict[str, list[str]] = {name: [] for name in self._ops}
        for name, sources in self.producers.items():
            self.require(sources)
            for source in sources:
                self.consumers[source].append(name)
        self.position = {name: index for index, name in enumerate(in_order(self.producers))}
        self._one_of_each = {kind: name for name, kind in self.types.items()}
        self._tensors: dict[str, TensorSpec] = {}

    def require(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._ops:
                raise Malformed(f'it refers to the operator "{name[:80]}", which it lacks')

    def tensors(self, names: Iterable[str]) -> tuple[TensorSpec, ...]:
        """What those operators produce, sorted by name."""
        return tuple(sorted(map(self._tensor, set(names)), key=lambda tensor: tensor.name))

    def built_in_types(self) -> tuple[str, ...]:
        """Return the types that XIR must know. It defines any other from the attributes `shape` and `data_type`."""
        examples = {kind: read_attributes(self._ops[name], OP_ATTRIBUTES) for kind, name in self._one_of_each.items()}
        return tuple(sorted(kind for kind, found in examples.items() if not {"shape", "data_type"} <= found.keys()))

    def operator(self, name: str) -> Operator:
        attributes = read_attributes(self._ops[name], OP_ATTRIBUTES)
        values = {key: _simple(value) for key, value in attributes.items()}
        return Operator(
            name=name,
            type=self.types[name],
            inputs=self.producers[name],
            sources=tuple(self._tensor(source).name for source in self.producers[name]),
            data=attributes["data"].child(BYTES).data(1) if "data" in attributes else b"",
            output=self._tensor(name),
            attributes={key: value for key, value in sorted(values.items()) if value is not None},
        )

    def _tensor(self, name: str) -> TensorSpec:
        if name not in self._tensors:
            tensor = self._ops[name].child(OP_TENSOR)
            kind = _TYPES.get(tensor.integer(TENSOR_TYPE), "unknown")
            fix_point = read_attributes(tensor, TENSOR_ATTRIBUTES).get("fix_point")
            self._tensors[name] = TensorSpec(
                name=tensor.text(TENSOR_NAME),
                dtype=f"{kind}{tensor.integer(TENSOR_BITS)}",
                shape=tuple(tensor.integers(TENSOR_DIMS)),
                fix_point=fix_point.integer(INT32) if fix_point and "float" not in kind else None,
            )
        return self._tensors[name]


def _producers(op: Message) -> tuple[str, ...]:
    arguments = sorted(op.children(OP_ARGUMENTS), key=lambda argument: argument.text(ARGUMENT_NAME) != "input")
    return tuple(source for argument in arguments for source in argument.texts(ARGUMENT_OPS))


def in_order(needs: dict[T, tuple[T, ...]]) -> list[T]:
    try:
        return list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        raise Malformed("its operators or subgraphs form a cycle") from error


def read_attributes(owner: Message, field: int) -> dict[str, Message]:
    return {entry.text(KEY): entry.child(VALUE) for entry in owner.children(field)}


def _simple(value: Message) -> Attribute | None:
    if BOOL in value:
        return bool(value.integer(BOOL))
    if STRING in value:
        return value.text(STRING)
    if INT32_LIST in value:
        return tuple(value.child(INT32_LIST).integers(1))
    return next((value.integer(field) for field in (INT32, UINT32, INT64, UINT64) if field in value), None)
