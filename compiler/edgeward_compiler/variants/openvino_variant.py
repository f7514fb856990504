"""An ONNX variant that only OpenVINO runs."""

from dataclasses import replace

from msgspec import structs

from edgeward_bundles.proof import HALF_TOLERANCE
from edgeward_compiler.variants.built import Built, Draft
from edgeward_compiler.variants.onnx_variant import build_onnx
from edgeward_compiler.variants.precision import precision_of


def build_openvino(draft: Draft) -> Built:
    if (draft.keys.provider or "cpu").lower() != "cpu":
        raise draft.fault("has a provider, and OpenVINO runs only on the CPU: leave the key out")
    precision = precision_of(draft)
    built = build_onnx(replace(draft, keys=structs.replace(draft.keys, options={"precision": precision})))
    return replace(built, tolerance=max(built.tolerance, HALF_TOLERANCE)) if precision == "bf16" else built
