"""The queue between a source's decoder and its inference threads."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from edgeward_inference.pipeline.source_session import NumberedFrame


class FrameQueue:
    """A queue of one frame between a decoder and the inference threads. Frames finish in the order taken."""

    def __init__(self) -> None:
        # Each waiter has its own condition, since needless wake-ups cost a small model a share of its frames.
        self._lock = threading.Lock()
        self._has_room, self._has_frame, self._has_finished = (threading.Condition(self._lock) for _ in range(3))
        self._waiting: NumberedFrame | None = None
        self._taken = self._finished = 0
        self.closed = threading.Event()

    def put(self, item: NumberedFrame) -> bool:
        """Queue a frame, and return whether one was dropped. A camera's frame replaces; a file's waits for room."""
        with self._lock:
            if item.place is not None:
                self._has_room.wait_for(lambda: self._waiting is None or self.closed.is_set())
            displaced, self._waiting = self._waiting, item
            self._has_frame.notify_all()
        return displaced is not None and item.place is None

    def refresh(self, item: NumberedFrame) -> None:
        """Put a camera's newer frame in place of the one that waits, if one does."""
        with self._lock:
            self._waiting = self._waiting and item

    def wait_for_frame(self, *, is_serial: bool) -> None:
        """Wait until a frame can be taken, and with `is_serial` also until all earlier ones have finished."""
        with self._lock:
            self._has_finished.wait_for(lambda: self.closed.is_set() or not is_serial or self._taken == self._finished)
            self._has_frame.wait_for(lambda: self.closed.is_set() or self._waiting)

    def take(self) -> tuple[int, NumberedFrame] | None:
        """Wait for a frame, and return it with a ticket that must go to `in_order`. None once closed."""
        with self._lock:
            self._has_frame.wait_for(lambda: self._waiting or self.closed.is_set())
            item, self._waiting = self._waiting, None
            if item is None or self.closed.is_set():
                return None
            self._taken += 1
            self._has_room.notify_all()
            if item.place is not None:
                # A file is read ahead, and that wait is no latency.
                item = replace(item, frame=replace(item.frame, uptime_s=time.monotonic()))
            return self._taken, item

    @contextmanager
    def in_order(self, ticket: int) -> Iterator[None]:
        """Run the block after those of all earlier tickets."""
        with self._lock:
            self._has_finished.wait_for(lambda: self._finished == ticket - 1)
        try:
            yield
        finally:
            with self._lock:
                self._finished = ticket
                self._has_finished.notify_all()

    def wait_until_done(self, seconds: float | None = None) -> None:
        with self._lock:
            self._has_finished.wait_for(
                lambda: self.closed.is_set() or not (self._waiting or self._taken > self._finished), seconds
            )

    def close(self) -> None:
        with self._lock:
            self.closed.set()
            for condition in (self._has_room, self._has_frame, self._has_finished):
                condition.notify_all()
