"""Shares the time of a worker, or of the decoders, between sources by start-time fair queueing."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(eq=False)
class Usage:
    """How much time one source has had, on the queue's own clock."""

    seconds: float = 0.0


class FairShare:
    """Lets `slots` frames be worked on at once. A free slot goes to the waiting source that has had least time.

    A source saves nothing up while it needs less than its share, so it cannot shut the others out later.
    """

    def __init__(self, slots: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.slots, self._clock = slots, clock
        self._lock = threading.Lock()
        self._waiting: list[tuple[Usage, threading.Lock]] = []
        self._in_use = 0
        self._virtual_s = 0.0

    def acquire(self, usage: Usage) -> Callable[[], None]:
        """Wait for a slot, and return the function that frees it. Calling that again does nothing."""
        # A lock that the granting thread opens is much cheaper than an event.
        (granted := threading.Lock()).acquire()
        with self._lock:
            usage.seconds = max(usage.seconds, self._virtual_s)
            self._waiting.append((usage, granted))
            self._grant()
        granted.acquire()
        started = [self._clock()]

        def release() -> None:
            with self._lock:
                if started:
                    usage.seconds += self._clock() - started.pop()
                    self._in_use -= 1
                    self._grant()

        return release

    @contextmanager
    def turn(self, usage: Usage) -> Iterator[None]:
        """Hold a slot for a block."""
        release = self.acquire(usage)
        try:
            yield
        finally:
            release()

    def _grant(self) -> None:
        while self._waiting and self._in_use < self.slots:
            usage, granted = first = min(self._waiting, key=lambda waiter: waiter[0].seconds)
            self._waiting.remove(first)
            self._virtual_s, self._in_use = max(self._virtual_s, usage.seconds), self._in_use + 1
            granted.release()
