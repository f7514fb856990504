"""Memory, contiguous memory and disk."""

import shutil
from pathlib import Path, PurePosixPath

from edgeward_agent.probes.tree import Tree, positive, whole_number


def read_meminfo(root: Tree) -> dict[str, int]:
    """The figures of /proc/meminfo, in bytes."""
    sizes = {key: whole_number(value.removesuffix("kB")) for key, value in root.table("proc/meminfo", ":").items()}
    return {key: size * 1024 for key, size in sizes.items() if size is not None and 0 <= size < 2**43}


def memory_limit(root: Tree, total: int | None) -> int | None:
    """The tightest limit of the agent's control group and those above it, if it is below the machine's memory."""
    group = PurePosixPath((root.table("proc/self/cgroup", "::").get("0") or "").lstrip("/").replace("\0", "")[:1024])
    groups = root / "sys/fs/cgroup"
    limits = [positive(groups.number(f"{level}/memory.max")) for level in (group, *group.parents)]
    limits.append(positive(groups.number("memory/memory.limit_in_bytes")))
    return min((limit for limit in limits if limit and (total is None or limit < total)), default=None)


def disk_space(state: Path) -> tuple[int | None, int | None]:
    """Total and free bytes where the state folder is, or will be."""
    for folder in (state, *state.absolute().parents):
        try:
            usage = shutil.disk_usage(folder)
        except OSError:
            continue
        return usage.total, usage.free
    return None, None
