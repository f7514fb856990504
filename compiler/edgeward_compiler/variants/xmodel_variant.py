"""Builds a variant whose model is an .xmodel, with its own overlay or for the DPU that is loaded."""

import logging
from functools import partial
from pathlib import Path

from msgspec import structs

from edgeward_bundles.manifest import QUANTIZED_TOLERANCE, Needs, Variant
from edgeward_bundles.models.onnx_file import OnnxModel
from edgeward_bundles.models.xmodel_file import XModel, read_xmodel
from edgeward_bundles.overlay_files import disagreements
from edgeward_compiler.variants.base import BuiltVariant, VariantDraft
from edgeward_compiler.variants.onnx_variant import WORKER_BYTES, read_servable
from edgeward_compiler.variants.overlay_settings import DraftOverlay, add_overlay
from edgeward_compiler.variants.ports import fits_shape, list_tensors, map_to_reference
from edgeward_inference.runtimes.vart.operators import ADDED_OPERATORS, OPERATORS
from edgeward_overlays.fingerprint import DPU_TYPES, Fingerprint
from edgeward_protocol import features
from edgeward_protocol.serving.tensors import TensorSpec

POSTPROCESS_SUFFIX = ".postprocess.onnx"
"""Of the file beside an .xmodel that computes the reference's outputs from the .xmodel's."""

_LAYOUTS = ("NCHW", "NHWC")
_TRANSFORMER_OPERATORS = ("layernorm", "gelu")

log = logging.getLogger(__name__)


def build_xmodel(draft: VariantDraft) -> BuiltVariant:
    keys = draft.keys
    if (keys.provider or "dpu").lower() != "dpu" or keys.options or keys.gfx:
        raise draft.fault(f'has a provider, options or gfx, which the runtime "{draft.runtime}" does not use')
    if keys.layout is not None and keys.layout.upper() not in _LAYOUTS:
        raise draft.fault(f'has layout = "{keys.layout[:80]}": choose from {", ".join(_LAYOUTS)}')
    path = draft.find("model", keys.model)
    model = read_xmodel(path)
    fingerprint = _check_runnable(draft, model)
    added = _add_agreeing_overlay(draft, model) if keys.overlay is not None else None
    kind = _overlay_kind(model, fingerprint)
    file = draft.contents.add(path, f"{draft.name}/model.xmodel")
    variant = Variant(
        name=draft.name,
        runtime=draft.runtime,
        provider="dpu",
        model=file.path,
        # An overlay's own files show only that it holds a DPU. The model compiled for that DPU shows what it runs.
        overlay=structs.replace(added.overlay, kind=kind) if added else None,
        files=(file, *(added.files if added else ())),
        needs=Needs(
            memory_bytes=WORKER_BYTES + file.size,
            cma_bytes=sum(subgraph.memory_bytes for subgraph in model.dpu_subgraphs),
            min_runtime_version=str(model.min_vart) if model.min_vart else None,
            fingerprint=str(fingerprint),
            overlay_kind=kind,
            stand_in=model.stand_in,
        ),
    )
    requires = added.requires if added else ()
    if ADDED_OPERATORS.keys() & model.cpu_operators:
        requires += (features.DPU_OPERATORS,)
    postprocess = None
    if (beside := path.with_suffix(POSTPROCESS_SUFFIX)).is_file():
        postprocess = read_servable(beside)
        variant = _with_postprocess(draft, variant, beside, postprocess)
        requires += (features.DPU_POSTPROCESS,)
    fit = partial(_fit, draft, model, postprocess, variant)
    return BuiltVariant(variant, QUANTIZED_TOLERANCE, requires=requires, fit=fit)


def _with_postprocess(draft: VariantDraft, variant: Variant, path: Path, model: OnnxModel) -> Variant:
    is_fixed = all(spec.sizes == spec.shape and spec.shape[:1] == (1,) for spec in (*model.inputs, *model.outputs))
    if not is_fixed or model.external_files or any(spec.dtype != "float32" for spec in model.inputs):
        raise draft.fault(
            f"has the post-processing {path.name}, which must be one file, with float32 inputs, fixed shapes "
            "and a batch of 1: export it so"
        )
    file = draft.contents.add(path, f"{draft.name}/model{POSTPROCESS_SUFFIX}")
    needs = structs.replace(variant.needs, ir_version=model.ir_version, opset=model.opset)
    return structs.replace(variant, postprocess=file.path, files=(*variant.files, file), needs=needs)


def _check_runnable(draft: VariantDraft, model: XModel) -> Fingerprint:
    has = f"has the model {draft.keys.model}, which"
    if not model.dpu_subgraphs:
        cause = "no part of it was compiled for a DPU" if model.subgraphs else "it is the quantizer's output"
        raise draft.fault(f"{has} has 0 DPU subgraphs, as {cause}: compile it with vai_c_xir")
    fingerprints = {subgraph.fingerprint for subgraph in model.dpu_subgraphs}
    if len(fingerprints) > 1 or not (model.fingerprint and model.fingerprint.value):
        found = " and ".join(sorted(str(each or "none") for each in fingerprints))
        raise draft.fault(f"{has} needs one DPU fingerprint and has {found}: compile it again for one arch.json")
    if lacking := [name for name in model.cpu_operators if name not in OPERATORS]:
        names = ", ".join(f'"{name[:80]}"' for name in lacking[:24])
        raise draft.fault(
            f"{has} leaves {names} to the CPU, where the VART runtime has no such operator: "
            "replace it with one that the DPU runs, or cut the model before it"
        )
    return model.fingerprint


def _add_agreeing_overlay(draft: VariantDraft, model: XModel) -> DraftOverlay:
    added = add_overlay(draft)
    holder = next((layer for layer in added.layers if layer.overlay.fingerprint), added.layers[0])
    if differences := disagreements(model, holder):
        raise draft.fault(
            f"has the model {draft.keys.model}, which does not run on the overlay {draft.keys.overlay} "
            f"({'; '.join(map(str, differences))}): compile the model with that design's arch.json"
        )
    for warning in (warning for layer in added.layers for warning in layer.warnings):
        log.warning('variant "%s": %s', draft.name, warning)
    return added


def _overlay_kind(model: XModel, fingerprint: Fingerprint) -> str:
    if fingerprint.dpu_type not in DPU_TYPES.values():
        return "custom"
    on_dpu = " ".join(kind for subgraph in model.dpu_subgraphs for kind in subgraph.operators).lower()
    return "transformer" if any(word in on_dpu for word in _TRANSFORMER_OPERATORS) else "cnn"


def _fit(
    draft: VariantDraft, model: XModel, postprocess: OnnxModel | None, variant: Variant, reference: OnnxModel
) -> Variant:
    heads = postprocess.inputs if postprocess else reference.outputs
    keys = draft.keys
    inputs, outputs = map_to_reference(
        draft, (reference.inputs, heads), (model.inputs, model.outputs), keys.layout and keys.layout.upper()
    )
    if keys.sigmoid_from is not None and all(port.sigmoid_from is None for _, port in outputs):
        raise draft.fault("has sigmoid_from, which is for a detector's heads that are joined into one output")
    return structs.replace(
        variant,
        inputs=tuple(spec for spec, _ in inputs),
        outputs=_outputs_of(draft, postprocess, reference) if postprocess else tuple(spec for spec, _ in outputs),
        ports=tuple(port for _, port in (*inputs, *outputs)),
    )


def _outputs_of(draft: VariantDraft, postprocess: OnnxModel, reference: OnnxModel) -> tuple[TensorSpec, ...]:
    """Return the reference's outputs, with the sizes that the post-processing gives them."""
    made, outputs = {spec.name: spec.item_sizes for spec in postprocess.outputs}, []
    for spec in reference.outputs:
        if spec.name not in made or (spec.shape and not fits_shape(spec.shape[1:], made[spec.name])):
            raise draft.fault(
                f"has post-processing that gives {list_tensors(postprocess.outputs)}, and not the reference's "
                f"{list_tensors([spec])}: cut it from the reference, or remove the {POSTPROCESS_SUFFIX} file"
            )
        outputs.append(structs.replace(spec, shape=(spec.shape[0] if spec.shape else None, *made[spec.name])))
    return tuple(outputs)
