"""The results of `apply`."""

from typing import Literal

from msgspec import Struct

from edgeward_protocol.api.capacity import Capacity
from edgeward_protocol.api.deployments import Status
from edgeward_protocol.errors import EdgewardError


class Change(Struct, frozen=True, kw_only=True):
    """One entry of the diff. It holds no secret."""

    action: Literal["add", "change", "remove"]
    kind: Literal["bundle", "device", "intervals", "deployment", "source", "alert", "webhook"]
    name: str
    selector: str | None = None
    details: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    """The names of those that it touches."""
    loss: str = ""
    """What makes it destructive, if it is."""


class Applied(Struct, frozen=True, kw_only=True):
    """The diff that `apply` found, and how much of it was applied."""

    changes: tuple[Change, ...]
    done: int = 0
    """How many of the changes, from the first on, have been made."""
    notes: tuple[str, ...] = ()
    problems: tuple[str, ...] = ()
    """Where the fleet is not as described, and applying does not help."""
    webhook_secrets: dict[str, str] = {}
    """Of the webhooks that were added. They are not shown again."""
    deployments: tuple[Status, ...] = ()
    """Those that were waited for."""
    overloaded: tuple[Capacity, ...] = ()
    """The devices that it changed and that cannot carry their cameras, with the versions that serve at its end."""
    error: str = ""

    @property
    def drifted(self) -> bool:
        """Whether the fleet differed from the file."""
        return bool(self.changes or self.problems)


class ApplyFailed(EdgewardError):
    """`apply` failed after the file passed its checks. `applied` says how far it got."""

    def __init__(self, applied: Applied) -> None:
        super().__init__(applied.error)
        self.applied = applied
