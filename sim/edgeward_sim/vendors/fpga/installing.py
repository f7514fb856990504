"""The files through which the agent reaches a simulated machine's programmable logic."""

import shlex
import sys
from pathlib import Path

from edgeward_overlays.programming.kernel import KERNEL_VARIABLE, SEARCH_PATH
from edgeward_sim.boards.files import Files
from edgeward_sim.boards.machine import Machine
from edgeward_sim.vendors.fpga import dfx_mgr
from edgeward_sim.vendors.fpga.kernel import KERNEL_LOG, SimulatedKernel

_CLIENT = "usr/bin/dfx-mgr-client"


def install_fpga(machine: Machine, packages: str, pynq_python: Path | None) -> dict[str, str]:
    """Returns the workers' settings."""
    board, root = machine.board, machine.root.absolute()
    if board.fpga is None:
        return {}
    files: Files = {SEARCH_PATH: "\n", KERNEL_LOG: ""}
    settings = {KERNEL_VARIABLE: f"{SimulatedKernel.__module__}:{SimulatedKernel.__name__}"}
    if board.software.dfx_mgr and sys.platform == "win32":
        # Windows runs no shell script, so the board goes without.
        (root / _CLIENT).unlink(missing_ok=True)
    elif board.software.dfx_mgr:
        files[_CLIENT] = f'#!/bin/sh\nexec {shlex.join([sys.executable, "-m", dfx_mgr.__name__, str(root)])} "$@"\n'
        files["usr/bin/journalctl"] = f"#!/bin/sh\nexec cat {shlex.quote(str(root / dfx_mgr.JOURNAL))}\n"
        dfx_mgr.start(root)
    if board.software.pynq:
        files[f"{packages}/pynq/__init__.py"] = "from edgeward_sim.vendors.fpga.small_pynq import Device, Overlay\n"
    machine.write(files)
    return settings
