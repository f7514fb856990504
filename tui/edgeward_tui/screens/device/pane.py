"""One tab of the device screen."""

from typing import ClassVar

from textual.containers import Vertical

from edgeward import Client
from edgeward_protocol.api.deployments import DeviceStatus
from edgeward_protocol.api.devices import Device
from edgeward_protocol.errors import NotFound
from edgeward_tui.calls import call
from edgeward_tui.models.fleet import Row


class Pane(Vertical):
    TITLE: ClassVar[str]
    EVERY_S: ClassVar[float | None] = None

    def __init__(self, client: Client, row: Row) -> None:
        super().__init__()
        self.client, self.row = client, row

    async def load(self) -> None:
        raise NotImplementedError

    def row_changed(self) -> None:
        pass

    async def described(self) -> Device:
        if found := await call(self.client.devices, f"id={self.row.id}"):
            return found[0]
        raise NotFound(f'device "{self.row.device.name}" has left the fleet')

    async def standings(self) -> dict[str, DeviceStatus]:
        """By workload."""
        found: dict[str, DeviceStatus] = {}
        for workload in self.row.device.workloads:
            status = await call(self.client.status, workload.name, device=self.row.id)
            found.update((status.name, one) for one in status.devices if one.name == self.row.device.name)
        return found
