"""Every key and sign."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Static

from edgeward_tui import looks
from edgeward_tui.actions.catalogue import ACTIONS

_MOVING = {
    "1-5": "Screens",
    "↑↓ j k": "Move",
    "← →": "Tabs",
    "tab": "Next panel",
    "enter": "Open",
    "v": "Whole line",
    "esc": "Back",
    ":": "Commands",
    "q": "Quit",
}
_FLEET = {
    "/": "Filter",
    "s": "Sort",
    "g": "Group",
    "z": "Fold groups",
    "space": "Mark",
    "a": "Mark all shown",
    "esc": "Unfilter, unmark",
}
_NOTES = (
    "An action touches the marked devices, or else the one or the group under the cursor.",
    "A filter is a selector, as in site=berlin,kind!=radeon, or part of a name. "
    "It also knows state, workload, version, variant, fps, p99, temp and power, as in temp>80.",
    "Mouse: a click on a title sorts, one left of a name marks, and a double click opens.",
)


def _keys(heading: str, keys: dict[str, str]) -> Static:
    width = max(map(len, keys)) + 2
    rows: list[looks.Cell] = [[(key.ljust(width), looks.ACCENT), (does, looks.PLAIN)] for key, does in keys.items()]
    return Static(looks.lines([(heading, looks.BOLD), *rows]))


class HelpScreen(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,question_mark,q,enter", "dismiss")]

    def __init__(self, welcome: str) -> None:
        super().__init__()
        self._welcome = welcome

    def compose(self) -> ComposeResult:
        with VerticalScroll(classes="dialog") as box:
            box.border_title, box.border_subtitle = "Help", "esc closes"
            if self._welcome:
                yield Static(looks.lines([*self._welcome.splitlines(), ""]))
            actions = {action.key: action.does for action in ACTIONS.values()}
            yield Horizontal(_keys("Everywhere", _MOVING), _keys("Fleet", _FLEET), _keys("Actions", actions))
            # The blank of braille keeps each sign on the line of its word.
            signs = [(f"{sign}\u2800{name}  ", style) for name, (sign, style) in looks.STATES.items()]
            yield Static(looks.lines([*_NOTES, [*signs, ("sim: simulated", looks.VIOLET)]]))
