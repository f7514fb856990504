"""Runs a model on several frames at once, with a second copy of it where that is faster."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from edgeward_bundles.manifest import Manifest, Variant
from edgeward_bundles.task import Task
from edgeward_inference.runtimes.base import Runtime
from edgeward_inference.runtimes.onnx_normalisation import PIXELS, fold_normalisation
from edgeward_inference.tasks.preprocessing import layout_of, normalisation
from edgeward_inference.tensors import Tensors
from edgeward_protocol.errors import EdgewardError
from edgeward_protocol.serving.tensors import TensorSpec

log = logging.getLogger(__name__)

MAX_REPLICA_BYTES = 64_000_000

MAX_INFERENCE_THREADS = 4
REPLICA_HOLD_S = 1.0


@dataclass(frozen=True)
class ModelReplica:
    """A second copy of an ONNX model on the CPU, with fewer threads, for concurrent frames."""

    run: Callable[[Tensors], Tensors]
    inputs: Sequence[TensorSpec]
    task: Task
    """With no normalisation, if that is folded into the model."""


def has_room_for_replica(manifest: Manifest, variant: Variant) -> bool:
    """Whether the model is small and has no memory limit. The proof measured only one copy."""
    return manifest.proof.max_memory_bytes is None and sum(file.size for file in variant.files) <= MAX_REPLICA_BYTES


def load_replica(model: Path, variant: Variant, task: Task, threads: int, *, may_fold: bool = True) -> ModelReplica:
    """Load a replica, with the task's normalisation folded into the model where that is possible."""
    from edgeward_inference.runtimes.onnx_session import OnnxSession

    spec, *others = variant.inputs
    # Weights in a file of their own are found only from the model's path.
    if may_fold and spec.dtype == "float32" and not others and not task.cameras and len(variant.files) == 1:
        shape = (-1, 1, 1) if layout_of(spec, task.layout) == "NCHW" else (-1,)
        gains, offsets = (np.reshape(each, shape) for each in normalisation(task))
        try:
            folded = fold_normalisation(model.read_bytes(), spec.name, gains, offsets)
            return ModelReplica(
                OnnxSession(model, content=folded, threads=threads).run,
                (replace(spec, name=PIXELS, dtype="uint8"),),
                replace(task, scale=(1.0,), mean=(0.0,), deviation=(1.0,)),
            )
        except (EdgewardError, OSError, ValueError) as error:
            log.warning("normalisation stays outside the model: %s", error)
    return ModelReplica(OnnxSession(model, threads=threads).run, variant.inputs, task)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def inference_threads() -> int:
    """Return how many frames may be inferred at once."""
    return min(MAX_INFERENCE_THREADS, usable_cores())


class ModelPool:
    """Runs a lone frame on all cores, and concurrent frames on a share of the cores each, which is faster.

    A session's threads are fixed, so concurrent frames go to a replica, which is loaded when first needed.
    """

    def __init__(
        self, runtime: Runtime, *, is_reentrant: bool, load_replica: Callable[[int], ModelReplica] | None
    ) -> None:
        self._runtime, self._load_replica = runtime, load_replica
        self._run_lock: AbstractContextManager[object] = nullcontext() if is_reentrant else threading.Lock()
        self._lock = threading.Lock()
        self._replica: ModelReplica | None = None
        self._frames = 0
        self._replica_until = 0.0

    @property
    def concurrency(self) -> int:
        """How many frames should be in hand at once, to keep the processor or the accelerator busy."""
        return inference_threads()

    def run(self, inputs: Tensors) -> Tensors:
        with self._run_lock:
            return self._runtime.run(inputs)

    @contextmanager
    def for_frame(self) -> Iterator[ModelReplica | None]:
        """Yield the replica if this frame should use it, or None if it should use `run`."""
        with self._lock:
            if self._frames and self._load_replica:
                self._replica = self._replica or self._try_replica(self._load_replica)
                self._replica_until = time.monotonic() + REPLICA_HOLD_S
            self._frames += 1
        try:
            yield self._replica if time.monotonic() < self._replica_until else None
        finally:
            with self._lock:
                self._frames -= 1

    def _try_replica(self, load: Callable[[int], ModelReplica]) -> ModelReplica | None:
        """Load the replica, or give it up for good. Memory may be short, and the first copy still works."""
        try:
            return load(usable_cores() // inference_threads())
        except (EdgewardError, MemoryError) as error:
            log.warning("frames share one copy of the model, since a second did not load: %s", error)
            self._load_replica = None
            return None
