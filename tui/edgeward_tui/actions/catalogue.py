"""Every action, with its key and the role that it needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, get_args

from edgeward_protocol.errors import BadInput, EdgewardError, Forbidden
from edgeward_protocol.quantities import counted
from edgeward_protocol.selectors import selector_of_ids
from edgeward_protocol.tokens import Role
from edgeward_tui.models.fleet import Row

if TYPE_CHECKING:
    from edgeward_tui.app import Top

_NAMES_SHOWN = 6


@dataclass(frozen=True)
class Subject:
    """What the screen points at when the key is pressed. Later updates do not change it."""

    devices: Sequence[Row] = ()
    is_marked: bool = False
    workload: str | None = None
    """An action on a rollout then concerns all its devices."""
    bundle: str = ""
    rule: str = ""
    silence: tuple[str, str] | None = None
    """Its id, and whom it silences."""

    @property
    def selector(self) -> str:
        """By id: a name or a label can pass to another device between the question and the answer."""
        if not self.devices:
            raise BadInput("No device is chosen: put the cursor on one, or mark some in the fleet.")
        return selector_of_ids([row.id for row in self.devices])

    @property
    def count(self) -> str:
        return counted(len(self.devices))

    @property
    def names(self) -> str:
        return listed([row.device.name for row in self.devices])


def listed(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


@dataclass(frozen=True)
class Action:
    key: str
    does: str
    module: str
    function: str
    role: Role = "operator"


ACTIONS = {
    action.function: action
    for action in (
        Action("d", "Deploy", "rollouts", "deploy"),
        Action("p", "Pause a rollout", "rollouts", "pause"),
        Action("u", "Resume a rollout", "rollouts", "resume"),
        Action("A", "Abort a rollout", "rollouts", "abort"),
        Action("b", "Roll back", "rollouts", "roll_back"),
        Action("l", "Label", "devices", "label"),
        Action("r", "Restart", "devices", "restart"),
        Action("x", "Quarantine", "devices", "quarantine"),
        Action("X", "Lift a quarantine", "devices", "unquarantine"),
        Action("m", "Silence alerts", "devices", "silence"),
        Action("M", "End a silence", "devices", "unsilence"),
        Action("R", "Revoke", "access", "revoke", "admin"),
        Action("t", "Make a token", "access", "make_token", "admin"),
    )
}


def may(role: Role, needed: Role) -> bool:
    roles = get_args(Role)
    return roles.index(role) >= roles.index(needed)


def check_role(role: Role, needed: Role, does: str) -> None:
    """The controller decides, but nobody should fill in a form to hear no."""
    if not may(role, needed):
        raise Forbidden(
            f"{does} needs the role {needed}, and your token's is {role}: "
            f"ask an admin for `edgeward token create --role {needed}`"
        )


async def perform(top: "Top", action: Action, subject: Subject) -> None:
    try:
        check_role(top.caller.role, action.role, action.does)
        await resolve_name(f"edgeward_tui.actions.{action.module}:{action.function}")(top, subject)
    except EdgewardError as error:
        top.tell(str(error), "error")
