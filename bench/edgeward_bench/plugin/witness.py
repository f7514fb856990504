"""Watches one device during one test: what it ran, whether it died, and what it logged."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any

from edgeward import Client, Device, EdgewardError, Status
from edgeward_bench.plugin.evidence import PROPERTY, Ran, Tried, evidence_of, what_serves
from edgeward_protocol.api.devices import Event
from edgeward_protocol.wire import encode
from edgeward_sim.fleet.device import SimulatedDevice
from edgeward_system.deadline import last_lines
from edgeward_system.redaction import printable

LINES_SHOWN = 200
EVENTS_READ = 10_000


class DeviceDied(EdgewardError):
    """It went offline, and the test had done nothing to bring that about."""

    partial: Any = None
    """The results of the replay that it broke off, if it did."""


class Witness:
    def __init__(self, client: Client, device: Device, simulator: SimulatedDevice | None) -> None:
        self.device = device
        self.may_be_offline = False
        self.tried: list[Tried] = []
        self.console_text: Callable[[], str] | None = None
        self._client, self._simulator = client, simulator
        self._ran: dict[Ran, None] = {}
        self._last_event = max((event.id for event in client.events(device=device.id, limit=1)), default=0)

    def look(self) -> Device:
        """As it last was, if the controller no longer says."""
        with suppress(EdgewardError, IndexError):
            self.device = self._client.devices(f"id={self.device.id}")[0]
        return self.device

    def note(self, status: Status) -> None:
        for row in status.devices:
            if row.name == self.device.name and (ran := what_serves(self._client, status.name, row)):
                self._ran[ran] = None

    def properties(self) -> list[tuple[str, object]]:
        for name in self.look().workloads:
            with suppress(EdgewardError):
                self.note(self._client.status(name))
        return [(PROPERTY, encode(evidence_of(self.device, self._ran, self.tried)).decode())]

    def death(self) -> DeviceDied | None:
        if self.may_be_offline:
            return None
        # A controller that has just restarted calls every device offline, and records no event.
        causes = [] if self.look().online else [one.message for one in self.events() if one.kind == "offline"][-1:]
        if self._simulator and not self._simulator.is_on:
            causes.append(f"its agent ended after: {last_lines(self._simulator.log.read_bytes(), 2)}")
        return DeviceDied(f'device "{self.device.name}" died during the test: {"; ".join(causes)}') if causes else None

    def check_alive(self, failure: BaseException | None = None) -> None:
        """`failure` is what a call or the test has just raised, which a death would explain."""
        __tracebackhide__ = True
        if not isinstance(failure, DeviceDied) and (death := self.death()):
            death.partial = getattr(failure, "partial", None)
            raise death from failure

    def sections(self) -> list[tuple[str, str]]:
        events = (f"{one.time.astimezone():%H:%M:%S} {one.kind}: {one.message}" for one in self.events()[-LINES_SHOWN:])
        parts = {"logs": self._logs(), "events": "\n".join(map(printable, events)), "console": self._console()}
        return [(f"{part} of {self.device.name}", text) for part, text in parts.items() if text]

    def events(self) -> list[Event]:
        with suppress(EdgewardError):
            newest = self._client.events(device=self.device.id, limit=EVENTS_READ)
            return [event for event in newest if event.id > self._last_event]
        return []

    def _logs(self) -> str:
        try:
            lines = self._client.logs(self.device.name, lines=LINES_SHOWN).lines
        except EdgewardError as error:
            if self._simulator is None:
                return f"none: {error}"
            return _tail(self._simulator.log.read_text(encoding="utf-8", errors="replace"))
        return _tail(
            "\n".join(
                f"{datetime.fromtimestamp(one.time):%H:%M:%S} {one.level} {one.origin}: {one.text}" for one in lines
            )
        )

    def _console(self) -> str:
        try:
            return _tail(self.console_text()) if self.console_text else ""
        except EdgewardError as error:
            return _tail(str(error))


def _tail(text: str) -> str:
    return "\n".join(map(printable, text.splitlines()[-LINES_SHOWN:]))
