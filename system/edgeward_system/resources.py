"""The cores and the memory that this process may use."""

import ctypes
import os
import sys
from contextlib import suppress
from pathlib import Path


def usable_cores() -> int:
    """Count the cores that this process may use. A service or container may be confined to a few."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_bytes() -> int | None:
    """Return the available memory. Reserving more would not fail, but wake the OOM killer."""
    free = []
    with suppress(OSError, IndexError):
        free.append(int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) * 1024)
    with suppress(OSError, ValueError, KeyError, IndexError):
        group = Path("/sys/fs/cgroup" + Path("/proc/self/cgroup").read_text().split("0::")[1].strip())
        used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        free.append(max(0, int((group / "memory.max").read_text()) - int(used["anon"]) - int(used["shmem"])))
    return min(free, default=None)


def return_freed_memory() -> None:
    """Give the system the pages that glibc's allocator keeps after they were freed."""
    if sys.platform == "linux":
        with suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
