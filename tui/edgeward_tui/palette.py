"""What the command palette offers: screens, actions and devices."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

from textual.command import DiscoveryHit, Hit, Hits, Provider

from edgeward_tui import looks
from edgeward_tui.actions.catalogue import ACTIONS, may
from edgeward_tui.screens.page import PAGES, Page

DEVICES_OFFERED = 20


class Commands(Provider):
    def _commands(self) -> Iterator[tuple[str, str, Callable[[], object]]]:
        page = self.screen
        assert isinstance(page, Page)
        for number, name in enumerate(PAGES, 1):
            yield f"Go to {name}", str(number), partial(page.top.go, name)
        for key, does, action in page.OWN_COMMANDS:
            yield does, key, partial(page.run_action, action)
        for name, one in ACTIONS.items():
            if may(page.top.caller.role, one.role):
                yield one.does, one.key, partial(page.action_act, name)
        yield "Help", "?", page.top.action_help
        yield "Quit", "q", page.top.exit

    async def discover(self) -> Hits:
        for does, key, run in self._commands():
            yield DiscoveryHit(looks.text((f"{key:2}", looks.ACCENT), does), run, does)

    async def search(self, query: str) -> Hits:
        page, matcher, part = self.screen, self.matcher(query), query.strip().casefold()
        assert isinstance(page, Page)
        for does, key, run in self._commands():
            if score := matcher.match(does):
                yield Hit(score, looks.text((f"{key:2}", looks.ACCENT), does), run, does)
        names = (row.device.name for row in page.top.fleet.rows if part in row.device.name.casefold())
        for name in islice(names, DEVICES_OFFERED):
            score = 1000.0 if name.casefold() == part else 1.0
            yield Hit(score, looks.text(f"  Open {name}"), partial(page.top.open_device, name), name)
