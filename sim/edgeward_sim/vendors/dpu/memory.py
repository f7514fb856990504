"""Contiguous memory, which a machine's workers share and which goes back when one of them ends."""

import os
from pathlib import Path

import psutil

from edgeward_agent.probes.machine import SIMULATOR_FOLDER
from edgeward_sim.boards.board import board_under

_TAKEN = f"{SIMULATOR_FOLDER}/cma"


def free_bytes(root: Path) -> int:
    holders = [path for path in (root / _TAKEN).glob("*") if psutil.pid_exists(int(path.name))]
    return board_under(root).cma_mib * 2**20 - sum(int(size) for path in holders for size in path.read_text().split())


def take(root: Path, size: int) -> bool:
    if size > free_bytes(root):
        return False
    (root / _TAKEN).mkdir(exist_ok=True)
    with (root / _TAKEN / str(os.getpid())).open("a") as file:
        file.write(f"{size}\n")
    return True
