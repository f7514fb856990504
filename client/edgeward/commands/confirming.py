"""Asks before a destructive command."""

import sys
from collections.abc import Callable, Sequence
from typing import TypeVar

import click

from edgeward_protocol.errors import EdgewardError
from edgeward_protocol.quantities import counted
from edgeward_system.redaction import printable

F = TypeVar("F", bound=Callable[..., object])

NAMES_SHOWN = 5


def yes_option(command: F) -> F:
    return click.option("-y", "--yes", is_flag=True, help="Do not ask first.")(command)


def count_devices(names: Sequence[str]) -> str:
    """Such as "7 devices (a, b, c, d, e and 2 more)"."""
    more = f" and {len(names) - NAMES_SHOWN:,} more" if len(names) > NAMES_SHOWN else ""
    return f"{counted(len(names))} ({', '.join(names[:NAMES_SHOWN])}{more})"


def confirm(action: str, names: Callable[[], Sequence[str]], *, yes: bool) -> None:
    """`action` reads as "Restart the agent on". Only a terminal is asked, and only then is `names` called."""
    if yes or not sys.stdin.isatty():
        return
    if (found := names()) and not click.confirm(printable(f"{action} {count_devices(found)}?"), err=True):
        raise EdgewardError("nothing was changed")
