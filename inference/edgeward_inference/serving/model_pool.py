"""Runs a model for calls, which want a quick answer, and for camera frames, which want to cost little."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from edgeward_bundles.manifest import Manifest, Variant
from edgeward_bundles.task import Task
from edgeward_inference.runtimes.base import Runtime
from edgeward_inference.serving.frame_batcher import NO_BATCHING, Batching, BatchKind, FrameBatcher
from edgeward_inference.tensors import Tensors
from edgeward_system.resources import free_bytes, usable_cores

MAX_CONCURRENCY = 64
MAX_INFERENCE_THREADS = 16
MAX_PREPARING_THREADS = 8
SMALL_MODEL_BYTES = 64_000_000
TIMING_VALID_S = 30.0
WINDOW_S = 2.0
SATURATED_SHARE = 0.85
SLOW_FRAME_S = 0.5

log = logging.getLogger(__name__)

Run = Callable[[Tensors], Tensors]


class FrameMemory(NamedTuple):
    """The memory that one run of the model takes, and how much all runs together may take."""

    run_bytes: int = 0
    room_bytes: int | None = None

    @property
    def runs(self) -> int:
        """How many runs there is room for. One is always allowed, since the proof has checked that."""
        return max(1, self.room_bytes // self.run_bytes) if self.run_bytes and self.room_bytes is not None else 2**31


def inference_threads() -> int:
    """Return how many requests to send a worker at once while it has not said how many keep it busy."""
    return min(MAX_INFERENCE_THREADS, usable_cores())


def has_room_for_replica(manifest: Manifest, variant: Variant) -> bool:
    """Whether a second copy of the model surely fits in memory. The proof measured only one against its limit."""
    size, free = sum(file.size for file in variant.files), free_bytes()
    largest = SMALL_MODEL_BYTES if free is None else max(min(SMALL_MODEL_BYTES, free // 8), free // 16)
    return manifest.proof.max_memory_bytes is None and size <= largest


def frame_memory(manifest: Manifest, before: int | None, after: int | None) -> FrameMemory:
    """Return what runs take and may take, from the worker's resident bytes before and after its warm-up."""
    if before is None or after is None:
        return FrameMemory()
    limit, free = manifest.proof.max_memory_bytes, free_bytes()
    rooms = ([] if limit is None else [limit - before]) + ([] if free is None else [free // 2])
    # ONNX Runtime plans its memory in the first run, and allocates by that plan in the second.
    return FrameMemory(2 * max(0, after - before), min(rooms, default=None))


def batching_for(runtime: Runtime, variant: Variant, task: Task | None) -> Batching:
    """Return the room that a model has for several frames. Only a frame that is one picture and no more has any."""
    if task is None or task.state or task.cameras or len(variant.inputs) != 1:
        return NO_BATCHING
    if runtime.hardware_batch > 1:
        return Batching(BatchKind.HARDWARE, runtime.hardware_batch)
    if variant.independent_rows:
        return Batching(BatchKind.FREE, runtime.max_batch) if runtime.max_batch > 1 else NO_BATCHING
    # A bundle's own code may put anything in the other rows, such as the tiles of one frame.
    shape = variant.inputs[0].shape or ()
    if len(shape) == 4 and isinstance(shape[0], int) and shape[0] > 1 and not task.code:
        return Batching(BatchKind.FIXED, shape[0])
    return NO_BATCHING


def needs_all_cores(recent_frames: int, one_thread_s: float) -> bool:
    """Whether frames that come one at a time, so many in `WINDOW_S`, would be held back or late on one thread."""
    return one_thread_s > SLOW_FRAME_S or recent_frames * one_thread_s > SATURATED_SHARE * WINDOW_S


class ModelPool:
    """Gives a call all the threads that the model was loaded with, and each frame one, which costs less in all.

    A runtime's threads are fixed when it loads. So on the CPU frames go to a replica, which is loaded in the background
    when first needed. Calls never go to it.

    Args:
        runtime: The model, loaded for calls and warmed up, since a runtime may learn its batch in the warm-up.
        load_replica: Loads it with one thread and proves it, or is None if frames are to share `runtime`. It is used
            only with a reentrant runtime on the CPU, and only if there is memory for a run on each core.
    """

    def __init__(
        self,
        variant: Variant,
        task: Task | None,
        runtime: Runtime,
        load_replica: Callable[[], Runtime] | None,
        memory: FrameMemory,
    ) -> None:
        self._runtime, self._memory = runtime, memory
        self._is_on_cpu = variant.provider == "cpu" and runtime.is_reentrant
        self._run_lock: AbstractContextManager[object] = nullcontext() if runtime.is_reentrant else threading.Lock()
        cores = min(usable_cores(), MAX_CONCURRENCY)
        self._slots = min(cores, memory.runs) if self._is_on_cpu else 2 if runtime.is_reentrant else 1
        self.uses_each_core = self._is_on_cpu and self._slots == cores
        self._load_replica = load_replica if self.uses_each_core else None
        self._replica: Runtime | None = None
        batching = batching_for(runtime, variant, task)
        if self._is_on_cpu and batching.kind is BatchKind.FREE and self._slots * batching.size > memory.runs:
            batching = NO_BATCHING
        self._batcher = FrameBatcher(self._run_frames, self._slots, batching, shares_hardware=not self._is_on_cpu)
        self._most_runs = self._slots * (batching.size if batching.kind is BatchKind.FREE else 1)
        self._lock = threading.Lock()
        self._frames = self._most_frames = 0
        self._arrivals: deque[float] = deque()
        self._overlapped_at = self._timed_at = -math.inf
        self._one_thread_s: deque[float] = deque([0.0], maxlen=5)

    @property
    def concurrency(self) -> int:
        """How many frames should be in hand at once, to keep the processor or the accelerator busy.

        It falls if batching turns out not to gain.
        """
        size = self._batcher.size
        if self._is_on_cpu:
            return min(MAX_CONCURRENCY, self._slots if size == 1 else (self._slots + 1) * size)
        preparing = max(2, size, min(usable_cores(), MAX_PREPARING_THREADS))
        return min(MAX_CONCURRENCY, self._slots * size + preparing)

    @property
    def overlap_bytes(self) -> int:
        """The memory that frames may have taken by running at once, beyond the one run that the proof measured."""
        return max(0, min(self._most_frames, self._most_runs) - 1) * self._memory.run_bytes

    def run(self, inputs: Tensors) -> Tensors:
        """Run a call's tensors as quickly as possible."""
        with self._run_lock:
            return self._runtime.run(inputs)

    @contextmanager
    def for_frame(self, *, for_throughput: bool) -> Iterator[Run]:
        """Yield the function with which to run one frame. The block should hold its pre- and postprocessing too."""
        with self._lock:
            now = time.monotonic()
            self._arrivals.append(now)
            while self._arrivals[0] < now - WINDOW_S:
                self._arrivals.popleft()
            if self._frames:
                self._overlapped_at = now
            self._frames += 1
            self._most_frames = max(self._most_frames, self._frames)
            is_alone = now - self._overlapped_at >= WINDOW_S
            # A time that was taken in a busy spell must not keep frames on all cores for good.
            one_thread_s = min(self._one_thread_s) if now - self._timed_at < TIMING_VALID_S else 0.0
            is_urgent = not for_throughput or needs_all_cores(len(self._arrivals), one_thread_s)
        try:
            if (self._replica or self._load_replica) and is_alone and is_urgent:
                yield self.run
            else:
                is_timed = is_alone and self._replica is not None
                yield self._batcher.run
                if is_timed:
                    with self._lock:
                        self._timed_at = time.monotonic()
                        self._one_thread_s.append(self._timed_at - now)
        finally:
            with self._lock:
                self._frames -= 1

    def _run_frames(self, inputs: Tensors) -> Tensors:
        with self._lock:
            load, self._load_replica = self._load_replica, None
        if load:
            threading.Thread(target=self._try_replica, args=(load,), name="model-loader").start()
        return self._replica.run(inputs) if self._replica else self.run(inputs)

    def _try_replica(self, load: Callable[[], Runtime]) -> None:
        try:
            self._replica = load()
        except Exception as error:  # memory may be short, and the first copy still works
            log.warning("calls and frames share one copy of the model, since a second cannot be used: %s", error)
