"""A variant whose model is a `torch.export` archive."""

from edgeward_bundles.manifest import Variant
from edgeward_bundles.needs import Needs
from edgeward_bundles.proof import FLOAT_TOLERANCE, HALF_TOLERANCE
from edgeward_compiler.variants.built import Built, Draft
from edgeward_compiler.variants.precision import precision_of
from edgeward_compiler.variants.torch_archive import read_torch_archive
from edgeward_protocol.errors import suggest

_PROVIDERS = ("cpu", "zentorch")
_WORKER_BYTES = 300_000_000


def build_torch(draft: Draft) -> Built:
    keys = draft.keys
    if keys.overlay is not None:
        raise draft.fault('has an overlay, which the runtime "torch" does not use')
    provider = (keys.provider or "cpu").lower()
    if provider not in _PROVIDERS:
        raise draft.fault(f'has the unknown provider "{provider[:80]}"{suggest(provider, _PROVIDERS)}')
    precision = precision_of(draft)
    path = draft.find("model", keys.model)
    archive = read_torch_archive(path)
    file = draft.contents.add(path, f"{draft.name}/model.pt2")
    variant = Variant(
        name=draft.name,
        runtime="torch",
        provider=provider,
        options={"precision": precision},
        model=file.path,
        files=(file,),
        inputs=archive.inputs,
        outputs=archive.outputs,
        # An archive is promised to load in later versions only.
        needs=Needs(min_runtime_version=archive.torch_version, memory_bytes=_WORKER_BYTES + archive.unpacked_bytes),
    )
    dtypes = {spec.dtype for spec in (*archive.inputs, *archive.outputs)}
    is_half = precision == "bf16" or dtypes & {"float16", "bfloat16"}
    return Built(variant, HALF_TOLERANCE if is_half else FLOAT_TOLERANCE)
