"""Keeps a provider to the batch sizes that it has compiled for: a new one can take it many minutes."""

import re
from collections.abc import Callable

import numpy as np

from edgeward_bundles.manifest import Variant
from edgeward_inference.dtypes import Tensors

_BATCH_NAME = re.compile(r"n|b|.*batch.*", re.IGNORECASE)


def has_batch(variant: Variant) -> bool:
    """Only its name tells a batch, whose items are independent, from a sequence."""
    firsts = {spec.shape[0] if spec.shape else None for spec in (*variant.inputs, *variant.outputs)}
    return len(firsts) == 1 and all(isinstance(name, str) and _BATCH_NAME.fullmatch(name) for name in firsts)


def run_in_sizes(run: Callable[[Tensors], Tensors], inputs: Tensors, sizes: set[int]) -> Tensors:
    """In parts of those sizes. The last is padded with copies of its last item."""
    counts = {len(array) for array in inputs.values()}
    if len(counts) != 1 or counts & {0, *sizes}:
        return run(inputs)
    count, start, parts = counts.pop(), 0, []
    while start < count:
        size = min((size for size in sizes if size >= count - start), default=max(sizes))
        places = np.minimum(np.arange(start, start + size), count - 1)
        parts.append(run({name: array[places] for name, array in inputs.items()}))
        start += size
    return {name: np.concatenate([part[name] for part in parts])[:count] for name in parts[0]}
