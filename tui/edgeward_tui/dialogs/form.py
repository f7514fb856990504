"""Says what an action touches, asks for what it needs, and keeps a refusal in sight beside what was typed."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, cast

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, VerticalScroll
from textual.suggester import SuggestFromList
from textual.widget import Widget
from textual.widgets import Button, Input, Static

from edgeward_protocol.errors import BadInput, EdgewardError
from edgeward_tui import looks
from edgeward_tui.calls import call
from edgeward_tui.dialogs.dialog import Dialog
from edgeward_tui.widgets.entry import Entry

if TYPE_CHECKING:
    from edgeward_tui.app import Top


@dataclass(frozen=True)
class Field:
    name: str
    value: str = ""
    hint: str = ""
    choices: Sequence[str] = ()


class Answers(dict[str, str]):
    def number(self, name: str) -> int | None:
        if self[name] and not (self[name].isdecimal() and len(self[name]) < 10):
            raise BadInput(f'{name} is "{self[name]}": write a whole number, such as 3')
        return int(self[name]) if self[name] else None


class Form(Dialog[bool]):
    """`submit` runs in a thread, and returns what to tell the operator."""

    AUTO_FOCUS = ""
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("n", "close"),
        Binding("y", "submit"),
        Binding("down,right", "app.focus_next"),
        Binding("up,left", "app.focus_previous"),
    ]

    def __init__(
        self,
        question: str,
        notes: Sequence[looks.Cell],
        submit: Callable[[Answers], str],
        fields: Sequence[Field] = (),
        *,
        destroys: bool = False,
    ) -> None:
        super().__init__(classes="destroys" if destroys else None)
        self._question, self._notes, self._submit = question, notes, submit
        self._entries = {
            one.name: Entry(one.value, one.hint, SuggestFromList(one.choices) if one.choices else None)
            for one in fields
        }
        self._message = Static(id="message")
        self._yes = Button(looks.title(question), id="yes", compact=True)
        self._no = Button("Cancel", id="no", compact=True)
        self._is_busy = False

    @property
    def answers(self) -> Answers:
        return Answers({name: entry.value.strip() for name, entry in self._entries.items()})

    def compose(self) -> ComposeResult:
        with VerticalScroll(classes="dialog", can_focus=False) as box:
            box.border_title = looks.title(self._question)
            box.border_subtitle = "enter confirms · esc cancels" if self._entries else "y confirms · esc cancels"
            if self._notes:
                yield Static(looks.lines(self._notes), id="notes")
            for name, entry in self._entries.items():
                yield Horizontal(Static(name, classes="name"), entry, classes="field")
            yield from self.below_fields()
            yield self._message
            yield Horizontal(self._no, self._yes, id="buttons")

    def below_fields(self) -> Iterable[Widget]:
        return ()

    def on_mount(self) -> None:
        """A stray Enter must not destroy anything."""
        self.set_focus(next(iter(self._entries.values()), self._no if self.has_class("destroys") else self._yes))

    def say(self, message: looks.Cell) -> None:
        self._message.update(looks.text(message))

    def on_input_submitted(self, _event: Input.Submitted) -> None:
        self.action_submit()

    def on_button_pressed(self, event: Button.Pressed) -> None:
        if event.button is self._yes:
            self.action_submit()
        else:
            self.action_close()

    def action_submit(self) -> None:
        if not self._is_busy and self.is_active:
            self._is_busy = True
            self.say(("Working… closing this does not stop it.", looks.FAINT))
            # The app's worker outlives the dialog, so the outcome is told even after Escape.
            self.app.run_worker(self._attempt(cast("Top", self.app), self.answers))

    async def carry_out(self, top: "Top", answers: Answers) -> None:
        if outcome := await call(self._submit, answers):
            top.tell(outcome)
        self.action_close(True)

    async def _attempt(self, top: "Top", answers: Answers) -> None:
        try:
            await self.carry_out(top, answers)
        except EdgewardError as error:
            if self in top.screen_stack:
                self.say((f"✗ {str(error)[:400]}", looks.BAD))
            else:
                top.tell(str(error), "error")
        finally:
            self._is_busy = False
