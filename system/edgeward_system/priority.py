"""Lowers the scheduling priority of background work."""

import os
import sys
from contextlib import suppress

_NICENESS = 5


def lower_priority(pid: int) -> None:
    """Let other processes go first. On Linux this covers the main thread, and the threads that it starts later."""
    if sys.platform != "win32":
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, pid, _NICENESS)
