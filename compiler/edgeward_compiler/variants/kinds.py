"""Builds a [[variant]] with the module for its runtime."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePath

from edgeward_compiler.contents import Contents
from edgeward_compiler.recipes.places import Origin
from edgeward_compiler.recipes.recipe import VariantKeys
from edgeward_compiler.variants.built import Built, Draft
from edgeward_compiler.variants.onnx_variant import build_onnx
from edgeward_inference.runtimes.registry import runtime_names
from edgeward_protocol.errors import suggest
from edgeward_protocol.names import check_word

BUILDERS: dict[str, Callable[[Draft], Built]] = {"onnxruntime": build_onnx}
"""By runtime. A runtime that another package adds is given an ONNX model."""

_RUNTIMES_BY_SUFFIX = {".xmodel": "vart"}


def build_variant(keys: VariantKeys, origin: Origin, contents: Contents) -> Built:
    runtime = (
        keys.runtime or _RUNTIMES_BY_SUFFIX.get(PurePath(keys.model or "").suffix.lower(), "onnxruntime")
    ).lower()
    name = check_word("portable" if keys.name is None else keys.name, f"{origin.path}: variant name")
    draft = Draft(name, runtime, keys, origin, contents)
    if runtime not in BUILDERS and runtime not in (installed := runtime_names()):
        raise draft.fault(f'has the unknown runtime "{runtime[:80]}"{suggest(runtime, {*BUILDERS, *installed})}')
    built = BUILDERS.get(runtime, build_onnx)(draft)
    return built if keys.tolerance is None else replace(built, tolerance=keys.tolerance)
