"""Faults of programming. Each is a flag file on the machine's disk, so it outlives a reboot."""

import os
import shutil
import time
from pathlib import Path
from typing import NoReturn

from edgeward_agent.probes.machine import SIMULATOR_FOLDER
from edgeward_agent.probes.tree import Tree

_FLAGS = "var/lib/simulator/fpga-faults"
_FROZEN = f"{SIMULATOR_FOLDER}/frozen"
_BOOT_ID = "proc/sys/kernel/random/boot_id"
_LOOK_EVERY_S = 0.05


def fail_programming(root: Path, *, once: bool = False, design: str | None = None) -> None:
    """The FPGA manager reports a write error. `design` is a `Design.name`; without it every design is hit."""
    _set(root, "fail-once" if once else "fail", design)


def hang_programming(root: Path, *, design: str | None = None) -> None:
    """The call never returns. The rest of the board lives on."""
    _set(root, "hang", design)


def freeze_on(root: Path, design: str | None = None) -> None:
    """Programming this design blocks, as does all programming after it until the next boot. See `is_frozen`."""
    _set(root, "freeze", design)


def is_frozen(root: Path) -> bool:
    """Whether the board waits for its power to be cycled."""
    return (root / _FROZEN).exists()


def clear_faults(root: Path) -> None:
    shutil.rmtree(root / _FLAGS, ignore_errors=True)


def strikes(root: Path, design: str) -> bool:
    """Whether programming this design fails. It may never return."""
    if _is_set(root, "freeze", design):
        (root / _FROZEN).touch()
    if is_frozen(root) or _is_set(root, "hang", design):
        _block(Tree(root))
    if _is_set(root, "fail-once", design):
        (root / _FLAGS / "fail-once").unlink()
        return True
    return _is_set(root, "fail", design)


def _set(root: Path, flag: str, design: str | None) -> None:
    (root / _FLAGS).mkdir(parents=True, exist_ok=True)
    (root / _FLAGS / flag).write_text(design or "", encoding="utf-8")


def _is_set(root: Path, flag: str, design: str) -> bool:
    path = root / _FLAGS / flag
    return path.exists() and path.read_text(encoding="utf-8") in ("", design)


def _block(root: Tree) -> NoReturn:
    """No process outlives the power of its board, or the simulator that started it."""
    boot, parent = root.line(_BOOT_ID), os.getppid()
    while root.line(_BOOT_ID) == boot and os.getppid() == parent:
        time.sleep(_LOOK_EVERY_S)
    os._exit(1)
