"""The modules through which a simulated machine's workers reach its accelerators."""

from edgeward_sim.boards.files import Files
from edgeward_sim.boards.machine import Machine
from edgeward_sim.vendors.gpu.devices import providers_of


def install_accelerators(machine: Machine, packages: str) -> None:
    files: Files = {}
    if machine.board.software.vitis_ai:
        files[f"{packages}/vart.py"] = "from edgeward_sim.vendors.dpu.vart import Runner\n"
        files[f"{packages}/xir.py"] = "from edgeward_sim.vendors.dpu.xir import Graph\n"
    if machine.board.dpu or providers_of(machine.board):
        files[f"{packages}/onnxruntime.py"] = (
            "from edgeward_sim.vendors.gpu.attaching import attach\n\nattach(__file__)\n"
        )
    machine.write(files)
