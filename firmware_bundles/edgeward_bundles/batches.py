"""Whether a model takes a batch."""

import re

from edgeward_bundles.manifest import Variant

_BATCH_NAME = re.compile(r"n|b|.*batch.*", re.IGNORECASE)


def has_batch(variant: Variant) -> bool:
    """Only its name tells a batch, whose items are independent, from a sequence."""
    firsts = {spec.shape[0] if spec.shape else None for spec in (*variant.inputs, *variant.outputs)}
    return len(firsts) == 1 and all(isinstance(name, str) and _BATCH_NAME.fullmatch(name) for name in firsts)
