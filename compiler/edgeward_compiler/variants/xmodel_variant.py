"""A variant whose model is an .xmodel, with the overlay that holds its DPU or for the DPU that is loaded."""

import logging
from functools import partial

from msgspec import structs

from edgeward_bundles.manifest import Variant
from edgeward_bundles.models.onnx_file import OnnxModel
from edgeward_bundles.models.xmodel_file import XModel, read_xmodel
from edgeward_bundles.needs import Needs
from edgeward_bundles.overlay_files.agreement import disagreements
from edgeward_bundles.proof import QUANTIZED_TOLERANCE
from edgeward_compiler.variants.built import Built, Draft
from edgeward_compiler.variants.onnx_variant import WORKER_BYTES
from edgeward_compiler.variants.overlay_keys import DraftOverlay, add_overlay
from edgeward_compiler.variants.xmodel_ports import Hints, connect
from edgeward_inference.runtimes.vart.operators import OPERATORS
from edgeward_overlays.fingerprint import DPU_TYPES, Fingerprint
from edgeward_protocol.errors import BadInput, suggest

_LAYOUTS = ("NCHW", "NHWC")
_TRANSFORMER_OPERATORS = ("layernorm", "gelu")

log = logging.getLogger(__name__)


def build_xmodel(draft: Draft) -> Built:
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
            fingerprint=str(fingerprint),
            overlay_kind=kind,
            stand_in=model.stand_in,
        ),
    )
    requires = added.requires if added else ()
    return Built(variant, QUANTIZED_TOLERANCE, requires=requires, fit=partial(_fit, draft, model, variant))


def _check_runnable(draft: Draft, model: XModel) -> Fingerprint:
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


def _add_agreeing_overlay(draft: Draft, model: XModel) -> DraftOverlay:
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


def _fit(draft: Draft, model: XModel, variant: Variant, reference: OnnxModel) -> Variant:
    keys, names = draft.keys, [spec.name for spec in (*reference.inputs, *reference.outputs)]
    for name in keys.tensors:
        if name not in names:
            raise draft.fault(f'has "{name[:80]}" in tensors, which the reference lacks{suggest(name, names)}')
    hints = Hints(keys.tensors, keys.layout and keys.layout.upper(), keys.sigmoid_from)
    try:
        inputs = connect("input", reference.inputs, model.inputs, hints)
        outputs = connect("output", reference.outputs, model.outputs, hints)
    except BadInput as error:
        raise draft.fault(f"does not fit the reference: {error}") from None
    if keys.sigmoid_from is not None and all(port.sigmoid_from is None for _, port in outputs):
        raise draft.fault("has sigmoid_from, which is for a detector's heads that are joined into one output")
    return structs.replace(
        variant,
        inputs=tuple(spec for spec, _ in inputs),
        outputs=tuple(spec for spec, _ in outputs),
        ports=tuple(port for _, port in (*inputs, *outputs)),
    )
