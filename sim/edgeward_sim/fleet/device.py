"""One simulated device: a machine's files, and the real agent running on them."""

import threading
import zlib
from collections.abc import Mapping
from pathlib import Path

from edgeward import Client, Inference
from edgeward.inference import Input
from edgeward_agent.store.folder import StateFolder
from edgeward_sim.boards.board import Board
from edgeward_sim.boards.machine import Machine
from edgeward_sim.fleet.processes import Child
from edgeward_sim.vendors.installing import install_vendors


class SimulatedDevice:
    def __init__(self, client: Client, board: Board, name: str, folder: Path, labels: Mapping[str, str]) -> None:
        self.name, self.kind, self.folder = name, board.kind, folder
        self.state = StateFolder(folder / "state")
        self.machine = Machine(board, folder / "root", zlib.crc32(name.encode()))
        self.agent: Child | None = None
        self.lock = threading.RLock()
        """Keeps time from passing on the machine while it boots."""
        self._client, self._labels = client, labels

    @property
    def is_on(self) -> bool:
        return self.agent is not None and self.agent.is_running

    def power_on(self, token: str | None = None) -> None:
        if self.is_on:
            return
        with self.lock:
            self.machine.boot()
            install_vendors(self.machine)
        arguments: list[str | Path] = [
            "run",
            "--state",
            self.state.path,
            "--root",
            self.machine.root,
            "--name",
            self.name,
        ]
        arguments += [f"--label={key}={value}" for key, value in self._labels.items()]
        self.agent = Child("edgeward_agent", arguments, self.folder / "agent.log", {"EDGEWARD_JOIN": token or ""})

    def shut_down(self) -> None:
        if self.agent:
            self.agent.stop()
        self.agent = None

    def cut_power(self) -> None:
        if self.agent:
            self.agent.kill()
        self.agent = None

    def infer(self, name: str, given: Input) -> Inference:
        return self._client.infer(self.name, name, given)
