"""Runs a model for calls, which want a quick answer, and for camera frames, which want to cost little."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from edgeward_bundles.manifest import Manifest, Variant
from edgeward_bundles.task import Task
from edgeward_inference.resources import free_bytes, return_freed_memory, usable_cores
from edgeward_inference.runtimes.base import Runtime
from edgeward_inference.serving.frame_batcher import NO_BATCHING, Batching, BatchKind, FrameBatcher
from edgeward_inference.tensors import Tensors

MAX_CONCURRENCY = 64
MAX_INFERENCE_THREADS = 16
MAX_PREPARING_THREADS = 8
SMALL_MODEL_BYTES = 64_000_000
UNUSED_S = 60.0
"""After this long without use, one of two copies of a model is unloaded."""
WINDOW_S = 2.0
SATURATED_SHARE = 0.85
SLOW_FRAME_S = 0.5

log = logging.getLogger(__name__)

Run = Callable[[Tensors], Tensors]


def inference_threads() -> int:
    """Return how many frames of one source may be inferred at once."""
    return min(MAX_INFERENCE_THREADS, usable_cores())


def has_room_for_replica(manifest: Manifest, variant: Variant) -> bool:
    """Whether a second copy of the model surely fits in memory. The proof measured only one against its limit."""
    size = sum(file.size for file in variant.files)
    return manifest.proof.max_memory_bytes is None and size <= max(SMALL_MODEL_BYTES, (free_bytes() or 0) // 16)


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


class _Copy:
    """One copy of the model. It loads in the background, so that the other copy serves meanwhile."""

    def __init__(self, load: Callable[[], Runtime], runtime: Runtime | None = None) -> None:
        self.runtime, self.used_at = runtime, time.monotonic()
        self._load, self._may_load, self._was_unloaded = load, runtime is None, False

    def wanted(self) -> Runtime | None:
        """Note a use, and return the runtime if it is loaded."""
        self.used_at = time.monotonic()
        if self._may_load:
            self._may_load = False
            threading.Thread(target=self._load_or_give_up, name="model-loader").start()
        return self.runtime

    def unload_if_unused(self) -> bool:
        """Unload it at most once: a copy that was wanted again is used now and then, and must be ready."""
        if self.runtime is None or self._was_unloaded or time.monotonic() - self.used_at < UNUSED_S:
            return False
        self.runtime, self._may_load, self._was_unloaded = None, True, True
        return True

    def _load_or_give_up(self) -> None:
        try:
            self.runtime = self._load()
        except Exception as error:  # memory may be short, and the other copy still works
            log.warning("calls and frames share one copy of the model, since a second did not load: %s", error)


class ModelPool:
    """Gives a call all the threads that the model was loaded with, and each frame one, which costs less in all.

    A runtime's threads are fixed when it loads. So on the CPU frames go to a replica, which is loaded when first
    needed, and whichever copy then goes unused is unloaded.

    Args:
        load: Loads the model for calls.
        load_replica: Loads it with one thread, or is None if frames are to share the first copy. It is not used with
            a runtime that is not reentrant.
    """

    def __init__(
        self,
        variant: Variant,
        task: Task | None,
        load: Callable[[], Runtime],
        load_replica: Callable[[], Runtime] | None,
    ) -> None:
        runtime = load()
        self._variant, self._task = variant, task
        self._is_on_cpu = variant.provider == "cpu" and runtime.is_reentrant
        self._first = _Copy(load, runtime)
        self._replica = _Copy(load_replica) if load_replica and self._is_on_cpu else None
        self._run_lock: AbstractContextManager[object] = nullcontext() if runtime.is_reentrant else threading.Lock()
        self._slots = min(usable_cores(), MAX_CONCURRENCY) if self._is_on_cpu else 2 if runtime.is_reentrant else 1
        self._lock = threading.Lock()
        self._batcher: FrameBatcher | None = None
        self._frames = 0
        self._arrivals: deque[float] = deque()
        self._overlapped_at = self._timed_at = -math.inf
        self._one_thread_s: deque[float] = deque([0.0], maxlen=5)

    @property
    def runtime(self) -> Runtime:
        """The copy that answers calls."""
        return self._choose(wants_replica=False)

    @property
    def concurrency(self) -> int:
        """How many frames should be in hand at once, to keep the processor or the accelerator busy.

        It falls if batching turns out not to gain.
        """
        size = self._frame_batcher().size
        if self._is_on_cpu:
            return min(MAX_CONCURRENCY, self._slots if size == 1 else (self._slots + 1) * size)
        preparing = max(2, size, min(usable_cores(), MAX_PREPARING_THREADS))
        return min(MAX_CONCURRENCY, self._slots * size + preparing)

    def run(self, inputs: Tensors) -> Tensors:
        """Run a call's tensors as quickly as possible."""
        runtime = self.runtime
        with self._run_lock:
            return runtime.run(inputs)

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
            is_alone = now - self._overlapped_at >= WINDOW_S
            # A time that was taken in a busy spell must not keep frames on all cores for good.
            one_thread_s = min(self._one_thread_s) if now - self._timed_at < UNUSED_S / 2 else 0.0
            is_urgent = not for_throughput or needs_all_cores(len(self._arrivals), one_thread_s)
        try:
            if self._replica and is_alone and is_urgent:
                yield self.run
            else:
                is_timed = is_alone and self._replica is not None and self._replica.runtime is not None
                yield self._frame_batcher().run
                if is_timed:
                    with self._lock:
                        self._timed_at = time.monotonic()
                        self._one_thread_s.append(self._timed_at - now)
        finally:
            with self._lock:
                self._frames -= 1

    def _frame_batcher(self) -> FrameBatcher:
        """Return the queue of frames. It is made late, since a runtime may learn its batch in the warm-up."""
        with self._lock:
            if self._batcher is None:
                assert self._first.runtime
                batching = batching_for(self._first.runtime, self._variant, self._task)
                self._batcher = FrameBatcher(
                    self._run_frames, self._slots, batching, shares_hardware=not self._is_on_cpu
                )
            return self._batcher

    def _run_frames(self, inputs: Tensors) -> Tensors:
        runtime = self._choose(wants_replica=True)
        with self._run_lock:
            return runtime.run(inputs)

    def _choose(self, *, wants_replica: bool) -> Runtime:
        """Return the wanted copy, or the other while that one is not loaded."""
        if self._replica is None:
            assert self._first.runtime
            return self._first.runtime
        wanted, other = (self._replica, self._first) if wants_replica else (self._first, self._replica)
        with self._lock:
            if (runtime := wanted.wanted()) is None:
                runtime = other.runtime
            elif other.unload_if_unused():
                return_freed_memory()
        assert runtime
        return runtime
