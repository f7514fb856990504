"""The app: the feed, the stack of screens, and the way out."""

import asyncio
import os
import signal
import sys
import time
from contextlib import suppress
from pkgutil import resolve_name
from typing import ClassVar

from textual.app import App
from textual.binding import Binding, BindingType
from textual.notifications import SeverityLevel
from textual.screen import Screen

from edgeward import Client, EdgewardError
from edgeward_protocol.api.access import Caller
from edgeward_protocol.api.live import LiveUpdate
from edgeward_system.redaction import printable
from edgeward_tui import feed, looks
from edgeward_tui.actions.catalogue import ACTIONS, Subject, perform
from edgeward_tui.calls import call
from edgeward_tui.garbage import Collector
from edgeward_tui.models.fleet import Fleet
from edgeward_tui.screens.fleet import FleetScreen
from edgeward_tui.screens.page import PAGES, Page

COUNT_ALERTS_EVERY_S = 3


class Top(App[None]):
    TITLE = "edgeward top"
    CSS_PATH = "top.tcss"
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (120, "-wide")]  # noqa: RUF012 - Textual's declaration
    VERTICAL_BREAKPOINTS = [(0, "-short"), (30, "-tall")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+c", "quit", priority=True)]

    def __init__(self, client: Client, caller: Caller, *, selector: str = "", welcome: str = "") -> None:
        plain = bool(os.environ.get("NO_COLOR"))
        # Textual would take an empty NO_COLOR for a set one, against no-color.org.
        if not plain:
            os.environ.pop("NO_COLOR", None)
        # Unless the app keeps to the terminal's own colours, Textual answers NO_COLOR with shades of grey.
        super().__init__(ansi_color=plain or None)
        self.register_theme(looks.THEME)
        self.theme = "ansi-dark" if plain else looks.THEME.name
        self.animation_level = "none"
        self.client, self.caller, self.welcome = client, caller, welcome
        self.fleet = Fleet()
        self.trouble = ""
        """Why the feed is down."""
        self.alerts = 0
        """Those that fire and are not silenced."""
        self._alerts_changed = asyncio.Event()
        self.is_acting = False
        self._selector = selector
        self._collector: Collector | None = None
        """Only if the app has the process to itself."""

    def show(self) -> int:
        """Runs until the operator quits, and returns the exit status."""
        self._collector = Collector(time.monotonic())
        self.run()
        return self.return_code or 0

    def get_default_screen(self) -> Screen[None]:
        return FleetScreen(self._selector)

    def on_ready(self) -> None:
        self.run_worker(feed.follow(self.client, self._heard, self._lost))
        self.run_worker(self._count_alerts())
        if self._collector and sys.platform != "win32":
            # So that the terminal is put right, and a demo cleans up.
            for number in (signal.SIGTERM, signal.SIGHUP):
                asyncio.get_running_loop().add_signal_handler(number, self.exit)
        if self.welcome:
            self.tell("The commands for a second terminal are under ?", "information")

    @property
    def pages(self) -> list[Page]:
        return [screen for screen in self.screen_stack if isinstance(screen, Page)]

    def tell(self, message: str, severity: SeverityLevel = "information") -> None:
        sign = "" if severity == "information" else "! "
        self.notify(sign + printable(message[:600]), severity=severity, markup=False, timeout=8 if sign else 4)

    def go(self, page: str, *arguments: str) -> None:
        """The fleet always lies at the bottom of the stack, with its filter and marks."""
        while len(self.screen_stack) > 1:
            self.pop_screen()
        if place := PAGES[page]:
            self.push_screen(resolve_name(place)(*arguments))

    def open_device(self, name: str | None) -> None:
        from edgeward_tui.screens.device.screen import DeviceScreen

        if row := self.fleet.named(name or ""):
            self.push_screen(DeviceScreen(row))
        elif name:
            self.tell(f'There is no device "{name}" in the fleet now.', "warning")

    def act(self, name: str, subject: Subject) -> None:
        """One at a time, so that keys typed ahead of a dialog start nothing else."""

        async def run() -> None:
            try:
                await perform(self, ACTIONS[name], subject)
            finally:
                self.is_acting = False

        if not self.is_acting:
            self.is_acting = True
            self.run_worker(run())

    def action_page(self, index: int) -> None:
        self.go(list(PAGES)[index])

    def action_help(self) -> None:
        from edgeward_tui.screens.help import HelpScreen

        self.push_screen(HelpScreen(self.welcome))

    def action_command_palette(self) -> None:
        from textual.command import CommandPalette

        from edgeward_tui.palette import Commands

        if isinstance(self.screen, Page):
            self.push_screen(CommandPalette([Commands], placeholder="A command, a screen or a device"))

    def _heard(self, update: LiveUpdate) -> None:
        returned, self.trouble = bool(self.trouble), ""
        was_complete = self.fleet.complete
        self.fleet.apply(update)
        everything = returned or self.fleet.complete != was_complete
        if everything or "alerts" in update.changed:
            self._alerts_changed.set()
        if returned:
            self.tell("The controller is back.")
        for page in self.pages:
            page.heard(update, everything=everything)
        if self._collector:
            self._collector.after_update(time.monotonic(), is_loading=not was_complete)

    async def _count_alerts(self) -> None:
        while await self._alerts_changed.wait():
            self._alerts_changed.clear()
            with suppress(EdgewardError):
                alerts = await call(self.client.alerts)
                self.alerts = sum(not alert.silenced for alert in alerts)
                for page in self.pages:
                    page.show_standing()
            await asyncio.sleep(COUNT_ALERTS_EVERY_S)

    def _lost(self, why: str) -> None:
        self.trouble = why
        for page in self.pages:
            page.show_standing()
