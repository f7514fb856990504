"""Queues concurrent frames for a model, and joins those that have to wait anyway into batches."""

import logging
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from edgeward_inference.proof.metrics import tensor_error
from edgeward_inference.tensors import Tensors
from edgeward_protocol.errors import BadInput

TRIAL_RUNS = 9
"""Of single frames, and of batches."""
MIN_GAIN = 1.15
"""How many times faster a frame must be in a batch. Less may be noise, and is not worth a frame's longer wait."""
_TOLERANCE = 1e-3
"""Kernels may add in another order for another place in the batch."""

log = logging.getLogger(__name__)


class BatchKind(Enum):
    """What gives a model room for several frames."""

    HARDWARE = auto()
    """The accelerator computes that many rows in any case."""
    FIXED = auto()
    """The model takes exactly that many rows, and a lone frame fills all."""
    FREE = auto()
    """The model takes any number of rows. It must show that a full batch is faster."""


@dataclass(frozen=True)
class Batching:
    """How many frames may run as one."""

    kind: BatchKind = BatchKind.HARDWARE
    size: int = 1


NO_BATCHING = Batching()


def batch_gains(single_s: Sequence[float], per_frame_s: Sequence[float]) -> bool | None:
    """Whether frames are faster in batches than alone, or None if too few of either have been timed."""
    if min(len(single_s), len(per_frame_s)) < TRIAL_RUNS:
        return None
    return statistics.median(single_s) > MIN_GAIN * statistics.median(per_frame_s)


@dataclass(eq=False)
class _Frame:
    """A frame's tensors, until a run answers them. Its thread is woken to take the answer, or to run `batch`."""

    inputs: Tensors
    woken: threading.Event = field(default_factory=threading.Event)
    batch: "list[_Frame] | None" = None
    answer: Tensors | BaseException | None = None


class FrameBatcher:
    """Runs frames in the order of their arrival, on their callers' threads. No frame waits while the model is idle.

    The proof runs one input at a time. So the frames of a batch are also run alone, and get those answers, until a
    batch of that size has agreed with them. `size`, the most frames in a batch, falls to 1 if one does not.

    Args:
        run: Runs the model.
        slots: How many runs may be under way at once.
        batching: The room that the model has for several frames.
        shares_hardware: The slots take turns on one accelerator. A second run then starts only with a full batch,
            since it would gain nothing by starting early.
    """

    def __init__(
        self, run: Callable[[Tensors], Tensors], slots: int, batching: Batching, *, shares_hardware: bool = False
    ) -> None:
        self._run, self._slots, self._shares_hardware = run, slots, shares_hardware
        self.size, self._kind = batching.size, batching.kind
        self._verified_size, self._is_timed = 1, batching.kind is BatchKind.FREE
        self._rows = batching.size if batching.kind is BatchKind.FIXED else 1
        self._lock = threading.Lock()
        self._waiting: deque[_Frame] = deque()
        self._running, self._was_batch = 0, False
        self._single_s: deque[float] = deque(maxlen=TRIAL_RUNS)
        self._per_frame_s: list[float] = []

    def run(self, inputs: Tensors) -> Tensors:
        """Return what the model gives for one frame's tensors, or raise what it raises."""
        frame = _Frame(inputs)
        with self._lock:
            self._waiting.append(frame)
            self._start_batches()
        frame.woken.wait()
        if frame.batch:
            self._lead(frame.batch)
            # The batch holds the frame, and only the garbage collector would free such a cycle.
            frame.batch = None
        if isinstance(frame.answer, BaseException):
            raise frame.answer
        assert frame.answer is not None
        return frame.answer

    def _start_batches(self) -> None:
        while self._waiting and self._running < self._slots and (count := self._next_count()):
            batch = [self._waiting.popleft() for _ in range(count)]
            self._running, self._was_batch = self._running + 1, count > 1
            batch[0].batch = batch
            batch[0].woken.set()

    def _next_count(self) -> int:
        """Return how many of the waiting frames to run now."""
        size, kind = self.size, self._kind
        if self._shares_hardware and self._running and len(self._waiting) < size:
            return 0
        if size == 1 or len(self._waiting) == 1:
            return 1
        count, first = 0, _shapes(self._waiting[0].inputs)
        if all(shape[:1] == (self._rows,) for shape in first.values()):
            while count < min(size, len(self._waiting)) and _shapes(self._waiting[count].inputs) == first:
                count += 1
        # In its trial a free batch takes turns with single frames, so that both meet the same load.
        if kind is BatchKind.FREE and (count < size or (self._is_timed and self._was_batch)):
            return 1
        return max(count, 1)

    def _lead(self, batch: list[_Frame]) -> None:
        answers: Sequence[Tensors | BaseException]
        try:
            answers = self._answer([frame.inputs for frame in batch])
        except BaseException as error:  # each caller raises it, and none may be left waiting
            answers = [error] * len(batch)
        with self._lock:
            self._running -= 1
            self._start_batches()
        for frame, answer in zip(batch, answers, strict=True):
            frame.answer = answer
            frame.woken.set()

    def _answer(self, frames: list[Tensors]) -> Sequence[Tensors | BaseException]:
        started, count = time.perf_counter(), len(frames)
        # A hardware batch is the one that the proof ran, so any other error there is the device's.
        fault = BadInput if self._kind is BatchKind.HARDWARE else Exception
        try:
            answers = [self._run(frames[0])] if count == 1 else self._run_joined(frames)
        except fault:
            if count == 1:
                raise
            # One frame's fault must not fail the others, and nor must a batch that is too large.
            alone = [self._run_alone(frame) for frame in frames]
            if not any(isinstance(answer, Exception) for answer in alone):
                self._stop_batching("the model cannot run them together")
            return alone
        if self._is_timed:
            self._compare_speeds(count, time.perf_counter() - started)
        return answers if count <= self._verified_size else self._compare_answers(frames, answers)

    def _run_alone(self, frame: Tensors) -> Tensors | Exception:
        try:
            return self._run(frame)
        except Exception as error:  # its own caller raises it
            return error

    def _run_joined(self, frames: list[Tensors]) -> list[Tensors]:
        rows = frames + frames[-1:] * (self._rows - len(frames))
        outputs = self._run({name: np.concatenate([row[name][:1] for row in rows]) for name in frames[0]})
        if any(array.shape[:1] != (len(rows),) for array in outputs.values()):
            raise BadInput("the outputs have no row for each frame")
        return [
            {name: array[place : place + 1].repeat(self._rows, axis=0) for name, array in outputs.items()}
            for place in range(len(frames))
        ]

    def _compare_speeds(self, count: int, seconds: float) -> None:
        with self._lock:
            (self._single_s if count == 1 else self._per_frame_s).append(seconds / count)
            gains = batch_gains(self._single_s, self._per_frame_s)
            self._is_timed &= gains is None
        if gains is False:
            self._stop_batching("they are no faster so")

    def _compare_answers(self, frames: list[Tensors], together: list[Tensors]) -> list[Tensors | Exception]:
        """Return the frames' answers when run alone, and trust batches of this size if those are the same."""
        alone = [self._run_alone(frame) for frame in frames]
        expected = [answer for answer in alone if not isinstance(answer, Exception)]
        if len(expected) < len(alone):
            return alone
        if not all(map(_agree, expected, together)):
            self._stop_batching("the model gives other answers in a batch")
        # Frames that all have one answer show nothing.
        elif not all(_agree(expected[0], other) for other in expected[1:]):
            with self._lock:
                self._verified_size = max(self._verified_size, len(frames))
        return alone

    def _stop_batching(self, why: str) -> None:
        log.info("frames are not batched: %s", why)
        with self._lock:
            self.size, self._is_timed = 1, False


def _shapes(tensors: Tensors) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in tensors.items()}


def _agree(expected: Tensors, found: Tensors) -> bool:
    return _shapes(expected) == _shapes(found) and all(
        tensor_error(array, found[name]) <= _TOLERANCE for name, array in expected.items()
    )
