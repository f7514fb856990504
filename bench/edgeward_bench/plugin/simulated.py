"""What the fixture `sim_fleet` gives."""

from collections.abc import Mapping
from contextlib import ExitStack

import pytest

from edgeward_bench.plugin.aio import Awaiting
from edgeward_bench.plugin.witness import Witness
from edgeward_protocol.errors import BadInput
from edgeward_sim.boards.catalogue import kinds
from edgeward_sim.fleet.device import SimulatedDevice
from edgeward_sim.fleet.local_fleet import LocalFleet


class WatchedFleet(LocalFleet):
    witnesses: list[Witness]

    @property
    def aio(self) -> Awaiting:
        return Awaiting(self)

    def add(self, kinds: Mapping[str, int], labels: Mapping[str, str] | None = None) -> list[SimulatedDevice]:
        added = super().add(kinds, labels)
        entries = {device.name: device for device in self.client.devices()}
        for device in added:
            witness = Witness(self.client, entries[device.name], device)
            # Such a test is free to do anything to its devices.
            witness.may_be_offline = True
            self.witnesses.append(witness)
        return added


class SimFleet(ExitStack):
    def __init__(self, folders: pytest.TempPathFactory, witnesses: list[Witness]) -> None:
        super().__init__()
        self._folders, self._witnesses = folders, witnesses
        self.aio = Awaiting(self)

    def __call__(
        self, boards: Mapping[str, int] | None = None, /, *, labels: Mapping[str, str] | None = None, **counts: int
    ) -> WatchedFleet:
        """`pynq_z2` stands for `pynq-z2`. The keys of `boards` may also be paths of board files."""
        spelt = {kind.replace("-", "_"): kind for kind in kinds()}
        wanted = {**(boards or {}), **{spelt.get(kind, kind): count for kind, count in counts.items()}}
        for kind, count in wanted.items():
            if not isinstance(count, int) or count < 0:
                raise BadInput(f"sim_fleet: {kind}={count!r} is not a number of devices: write {kind}=2")
        fleet = self.enter_context(WatchedFleet(self._folders.mktemp("fleet")))
        fleet.witnesses = self._witnesses
        fleet.add(wanted, labels)
        return fleet
