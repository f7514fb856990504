"""Maps a compiled model's tensors, which a compiler renames and may put channels last, to the reference's."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec import structs

from edgeward_bundles.manifest import Port
from edgeward_compiler.variants.base import VariantDraft
from edgeward_inference.tensors import format_shape, is_float
from edgeward_protocol.errors import BadInput, suggest
from edgeward_protocol.serving.tensors import TensorSpec

Sizes = tuple[int, ...]
MappedPorts = list[tuple[TensorSpec, Port]]
TensorSpecs = Sequence[TensorSpec]

_COMPILERS_MARKS = re.compile(r"^quant_|(_fix)*_?$")

_NAME_THEM = 'say which is which, as in tensors = { "name in the reference" = "name in the compiled model" }'


@dataclass(frozen=True)
class Hints:
    """What the author wrote, for what shapes and names cannot tell."""

    tensors: Mapping[str, str | tuple[str, ...]]
    layout: str | None
    sigmoid_from: int | None


def map_to_reference(
    draft: VariantDraft,
    wanted: tuple[TensorSpecs, TensorSpecs],
    compiled: tuple[TensorSpecs, TensorSpecs],
    layout: str | None,
) -> tuple[MappedPorts, MappedPorts]:
    """Map the reference's inputs and outputs to those of a compiled model, with the hints in the variant's keys."""
    keys, names = draft.keys, [spec.name for specs in wanted for spec in specs]
    for name in keys.tensors:
        if name not in names:
            raise draft.fault(f'has "{name[:80]}" in tensors, which the reference lacks{suggest(name, names)}')
    hints = Hints(keys.tensors, layout, keys.sigmoid_from)
    try:
        return _map_ports("input", wanted[0], compiled[0], hints), _map_ports("output", wanted[1], compiled[1], hints)
    except BadInput as error:
        raise draft.fault(f"does not fit the reference: {error}") from None


def _map_ports(role: str, wanted: TensorSpecs, compiled: TensorSpecs, hints: Hints) -> MappedPorts:
    """Map the reference's inputs or outputs, as `role` says. Every size but the batch comes back fixed."""
    by_name = {tensor.name: tensor for tensor in compiled}
    chosen = {spec.name: _written(spec.name, hints, by_name) for spec in wanted if spec.name in hints.tensors}
    for spec in wanted:
        if not is_float(spec.dtype):
            raise BadInput(f'the reference\'s {role} "{spec.name}" is {spec.dtype}, and only floats are mapped')
        if spec.name not in chosen and (named := _named_alike(spec, compiled)):
            chosen[spec.name] = named
    taken = [tensor for tensors in chosen.values() for tensor in tensors]
    free = [tensor for tensor in compiled if tensor not in taken]
    chosen |= {spec.name: _by_shape(role, spec, free) for spec in wanted if spec.name not in chosen}
    used = [tensor.name for tensors in chosen.values() for tensor in tensors]
    if twice := next((name for name in used if used.count(name) > 1), None):
        raise BadInput(
            f'the {role} "{twice}" of the compiled model would stand for two of the reference\'s: {_NAME_THEM}'
        )
    if role == "input" and (unfed := [tensor for tensor in compiled if tensor.name not in used]):
        raise BadInput(
            f"the compiled model takes {list_tensors(unfed)}, which the reference does not: use the one it came from"
        )
    return [_port(role, spec, chosen[spec.name], hints) for spec in wanted]


def list_tensors(tensors: TensorSpecs) -> str:
    return ", ".join(f'"{tensor.name}" {format_shape(tensor.shape)}' for tensor in tensors[:8]) or "nothing else"


def _written(name: str, hints: Hints, compiled: Mapping[str, TensorSpec]) -> list[TensorSpec]:
    written = hints.tensors[name]
    names = (written,) if isinstance(written, str) else written
    for each in names or ("",):
        if each not in compiled:
            hint = suggest(each, compiled)
            raise BadInput(f'tensors gives "{each[:200]}" for "{name}", not in the compiled model{hint}')
    return [compiled[each] for each in names]


def _named_alike(spec: TensorSpec, compiled: TensorSpecs) -> list[TensorSpec]:
    alike = [each for each in compiled if spec.name in (each.name, _COMPILERS_MARKS.sub("", each.name))]
    return alike if len(alike) == 1 and _readings(spec, alike[0].sizes) else []


def _by_shape(role: str, spec: TensorSpec, free: TensorSpecs) -> list[TensorSpec]:
    fitting = [tensor for tensor in free if _readings(spec, tensor.sizes)]
    if len(fitting) == 1:
        return fitting
    wanted = f"the reference's {role} {list_tensors([spec])}"
    if fitting:
        raise BadInput(f"{wanted} could be any of {list_tensors(fitting)}: {_NAME_THEM}")
    heads = sorted(free, key=lambda tensor: -math.prod(tensor.sizes))
    is_ordered = len({head.sizes for head in heads}) == len(heads) > 1
    if role == "output" and is_ordered and _readings(spec, _joined(heads)):
        return heads
    raise BadInput(
        f"{wanted} is not in the compiled model, which has {list_tensors(free)}: "
        "export the reference with the inputs and outputs that were quantized"
    )


def _joined(tensors: TensorSpecs) -> Sizes:
    shapes = [tensor.sizes for tensor in tensors]
    if len(shapes) == 1:
        return shapes[0]
    if len({shape[-1:] for shape in shapes}) > 1 or min(map(len, shapes)) < 3:
        return ()
    return (1, sum(math.prod(shape[1:-1]) for shape in shapes), shapes[0][-1])


def _readings(spec: TensorSpec, sizes: Sizes) -> dict[bool, Sizes]:
    """The sizes after the batch that callers would see, by whether they have the channels first."""
    if not sizes or spec.shape == ():
        return {}
    last = sizes[1:]
    # With one channel, or one pixel, both layouts are the same bytes.
    first = (*last[-1:], *last[:-1])
    is_order_moot = math.prod(last) in (1, *last[-1:]) or last[-1] == 1
    wanted = (None,) * len(last) if spec.shape is None else spec.shape[1:]
    readings = {is_first: shape for is_first, shape in ((False, last), (True, first)) if fits_shape(wanted, shape)}
    if readings:
        return dict(list(readings.items())[:1]) if is_order_moot else readings
    # A classifier's [1, 1000] is often [1, 1, 1, 1000] once compiled.
    fixed = tuple(size for size in wanted if isinstance(size, int))
    is_padded = fixed == wanted and [size for size in fixed if size != 1] == [size for size in last if size != 1]
    return {False: fixed} if is_padded else {}


def fits_shape(wanted: Sequence[int | str | None], sizes: Sizes) -> bool:
    return len(wanted) == len(sizes) and all(
        size == found for size, found in zip(wanted, sizes, strict=True) if isinstance(size, int)
    )


def _port(role: str, spec: TensorSpec, tensors: TensorSpecs, hints: Hints) -> tuple[TensorSpec, Port]:
    is_joined = len(tensors) > 1
    readings = {} if is_joined and role == "input" else _readings(spec, _joined(tensors))
    if not readings:
        raise BadInput(
            f"the reference's {role} {list_tensors([spec])} does not have the shape of {list_tensors(tensors)}"
        )
    if len(readings) > 1 and hints.layout is None:
        raise BadInput(
            f"the reference's {role} {list_tensors([spec])} fits {list_tensors(tensors)} "
            'with its channels first or last: give the reference\'s layout, as layout = "NCHW" or "NHWC"'
        )
    channels_first = hints.layout == "NCHW" if len(readings) > 1 else next(iter(readings))
    sigmoid_from = hints.sigmoid_from if is_joined else None
    if sigmoid_from is not None and sigmoid_from >= (channels := _joined(tensors)[-1]):
        raise BadInput(f'sigmoid_from is {sigmoid_from}, but "{spec.name}" has only {channels} channels')
    port = Port(
        name=spec.name,
        tensors=tuple(tensor.name for tensor in tensors),
        channels_first=channels_first,
        sigmoid_from=sigmoid_from,
    )
    return structs.replace(spec, shape=(spec.shape[0] if spec.shape else None, *readings[channels_first])), port
