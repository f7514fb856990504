"""Builds a [[variant]] with the module for its runtime."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePath

from msgspec import structs

from edgeward_bundles.manifest import VART_ML
from edgeward_bundles.matching import REGISTERS
from edgeward_compiler.recipes.bundle_toml import VariantKeys
from edgeward_compiler.recipes.files import Origin
from edgeward_compiler.variants.base import BuiltVariant, BundleFiles, VariantDraft
from edgeward_compiler.variants.dma_variant import DMA, build_dma
from edgeward_compiler.variants.onnx_variant import build_onnx, build_openvino
from edgeward_compiler.variants.registers_variant import build_registers
from edgeward_compiler.variants.snapshot_variant import build_snapshot
from edgeward_compiler.variants.torch_variant import build_torch
from edgeward_compiler.variants.xmodel_variant import build_xmodel
from edgeward_inference.runtimes.registry import runtime_names
from edgeward_protocol.errors import suggest
from edgeward_protocol.names import check_word

BUILDERS: dict[str, Callable[[VariantDraft], BuiltVariant]] = {
    "onnxruntime": build_onnx,
    "openvino": build_openvino,
    "torch": build_torch,
    "vart": build_xmodel,
    VART_ML: build_snapshot,
    REGISTERS: build_registers,
    DMA: build_dma,
}
"""By runtime. A runtime that another package adds is given an ONNX model."""

_RUNTIMES_BY_SUFFIX = {".pt2": "torch", ".xmodel": "vart"}


def build_variant(keys: VariantKeys, origin: Origin, contents: BundleFiles) -> BuiltVariant:
    if keys.overlay is not None and keys.model is None and keys.runtime is None:
        keys = structs.replace(keys, runtime=REGISTERS if keys.stream is None else DMA)
    runtime = (
        keys.runtime or _RUNTIMES_BY_SUFFIX.get(PurePath(keys.model or "").suffix.lower(), "onnxruntime")
    ).lower()
    name = check_word("portable" if keys.name is None else keys.name, f"{origin.path}: variant name")
    draft = VariantDraft(name, runtime, keys, origin, contents)
    if runtime not in BUILDERS and runtime not in (installed := runtime_names()):
        raise draft.fault(f'has the unknown runtime "{runtime[:80]}"{suggest(runtime, {*BUILDERS, *installed})}')
    if runtime != DMA and keys.stream is not None:
        raise draft.fault('has "stream", which is for a variant with an overlay and no model')
    if runtime == DMA and keys.registers is not None:
        raise draft.fault('has a stream and "registers": list what to write as "before" in the stream')
    if runtime != REGISTERS and keys.registers is not None:
        raise draft.fault('has a model, and "registers" proves only an overlay without one')
    if keys.overlay is None and (keys.static is not None or keys.region is not None):
        raise draft.fault('has "static" or "region", and no overlay')
    has_names = keys.tensors and runtime != VART_ML
    if runtime != "vart" and (has_names or keys.layout is not None or keys.sigmoid_from is not None):
        raise draft.fault('has "tensors", "layout" or "sigmoid_from", which are for an .xmodel')
    built = BUILDERS.get(runtime, build_onnx)(draft)
    return built if keys.tolerance is None else replace(built, tolerance=keys.tolerance)
