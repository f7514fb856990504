"""Runs a model for several frames at once."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from edgeward_bundles.manifest import Manifest, Variant
from edgeward_inference.dtypes import Tensors
from edgeward_inference.runtimes.seam import Runtime

MAX_LANES = 4
MAX_TWIN_BYTES = 64_000_000
CROWDED_S = 1.0


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def lane_count() -> int:
    return min(MAX_LANES, usable_cores())


def has_room_for_twin(manifest: Manifest, variant: Variant) -> bool:
    """The proof measured the memory of one copy of the model."""
    return manifest.proof.max_memory_bytes is None and sum(file.size for file in variant.files) <= MAX_TWIN_BYTES


class Lanes:
    """A lone frame is quickest on all cores. Frames that crowd get through sooner with a share of the cores each.

    A session's threads are fixed, so those frames go to a twin, which is loaded when first needed.
    """

    def __init__(self, runtime: Runtime, *, is_reentrant: bool, load_twin: Callable[[int], Runtime] | None) -> None:
        self._runtime, self._load_twin = runtime, load_twin
        self._turn: AbstractContextManager[object] = nullcontext() if is_reentrant else threading.Lock()
        self._lock = threading.Lock()
        self._twin: Runtime | None = None
        self._frames = 0
        self._crowded_until = 0.0

    def run(self, inputs: Tensors) -> Tensors:
        with self._turn:
            return self._runtime.run(inputs)

    def run_frame(self, inputs: Tensors) -> Tensors:
        with self._lock:
            if self._frames and self._load_twin:
                self._twin = self._twin or self._load_twin(usable_cores() // lane_count())
                self._crowded_until = time.monotonic() + CROWDED_S
            self._frames += 1
        try:
            return self._twin.run(inputs) if self._twin and time.monotonic() < self._crowded_until else self.run(inputs)
        finally:
            with self._lock:
                self._frames -= 1
