"""`edgeward apply` and `edgeward describe`."""

import signal
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from edgeward.cameras.capacity import summarise_capacity
from edgeward.client import Client
from edgeward.commands.options import PATH, key_option, wait_options, yes_option
from edgeward.commands.status import headline, wait_argument
from edgeward.device_names import count_devices
from edgeward.fleet_file.plan import on_devices
from edgeward.fleet_file.results import Applied, ApplyFailed, Change
from edgeward_protocol.errors import Conflict, EdgewardError
from edgeward_protocol.quantities import counted
from edgeward_protocol.selectors import brief
from edgeward_system.commandline import json_option, print_json, print_line
from edgeward_system.durable import write_durably
from edgeward_system.redaction import redact

_SIGNS = {"add": "+", "change": "~", "remove": "-"}
_DETAILS_SHOWN = 40


@click.command()
@click.argument("file", type=PATH)
@click.option("--dry-run", is_flag=True, help="Show the diff, and change nothing.")
@click.option("--check", is_flag=True, help="As --dry-run, but exit 1 if the fleet differs.")
@click.option("--prune", is_flag=True, help="Also remove what the file does not have.")
@click.option("--no-secrets", is_flag=True, help="Compare all but passwords and webhooks: a viewer's token will do.")
@yes_option
@key_option
@wait_options
@json_option
def apply(
    file: Path,
    dry_run: bool,
    check: bool,
    prune: bool,
    no_secrets: bool,
    yes: bool,
    key: Path | None,
    as_json: bool,
    **waits: Any,
) -> None:
    """Change the fleet to match FILE: devices, intervals, deployments, sources, alert rules and webhooks.

    All of it is checked first, and only what differs is changed. `edgeward describe` writes a file to start from.
    """
    dry_run, waiting = dry_run or check, wait_argument(**waits)

    screen = _ApplyOutput(dry_run=dry_run, yes=yes, as_json=as_json)
    try:
        applied = Client().apply(
            file,
            dry_run=dry_run,
            prune=prune,
            secrets=not no_secrets,
            key=key,
            wait=waiting,
            review=screen.review,
            on_made=screen.on_made,
        )
    except ApplyFailed as failure:
        applied = failure.applied
    except KeyboardInterrupt:
        if screen.made:
            screen.end(replace(screen.made, error="the wait was interrupted, and the rollouts go on"))
        raise
    screen.end(applied)
    for line in summarise_capacity(applied.overloaded):
        print_line(line, aside=True)
    for line in f"error: {redact(applied.error)}".split("\n") if applied.error else ():
        print_line(line, aside=True)
    if applied.error or (check and applied.drifted):
        sys.exit(1)


@click.command()
@click.argument("file", type=PATH, required=False)
@json_option
def describe(file: Path | None, as_json: bool) -> None:
    """Export the fleet as a file for `edgeward apply`, with a variable in place of each secret."""
    if file and file.exists():
        raise Conflict(f"{file} exists, and may hold what you wrote: choose another name")
    text = Client().describe()
    if file:
        write_durably(file, text.encode())
    if as_json:
        print_json({"text": text})
    elif file:
        print_line(f"Wrote {file}. Compare it with `edgeward apply {file} --dry-run --no-secrets`.")
    else:
        click.echo(text.encode(), nl=False)


@dataclass(kw_only=True)
class _ApplyOutput:
    """Prints the diff and the result of `apply`, and asks before destructive changes."""

    dry_run: bool
    yes: bool
    as_json: bool
    made: Applied | None = None

    def review(self, planned: Applied) -> None:
        asks = not (self.dry_run or self.yes) and sys.stdin.isatty() and any(one.loss for one in planned.changes)
        if asks or not self.as_json:
            _show_diff(planned, aside=self.as_json)
        if asks and not click.confirm(f"{_losses(planned)} Go on?", err=True):
            raise EdgewardError("nothing was changed")

    def on_made(self, applied: Applied) -> None:
        """Print webhook secrets at once: they are shown only once, and the wait may be interrupted."""
        self.made = applied
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        if not self.as_json:
            _show_outcome(applied, self.dry_run)

    def end(self, applied: Applied) -> None:
        if self.as_json:
            print_json(applied)
            return
        if not self.made:
            _show_outcome(applied, self.dry_run)
        for status in applied.deployments:
            print_line(headline(status))


def _title(change: Change) -> str:
    words = [_SIGNS[change.action], change.kind, change.name, change.selector and f"to {brief(change.selector)}"]
    where = "" if change.devices == (change.name,) else on_devices(change.devices)
    return " ".join(filter(None, words)) + ("," if change.selector and where else "") + where


def _show_diff(planned: Applied, *, aside: bool) -> None:
    for change in planned.changes:
        print_line(_title(change), aside=aside)
        for line in change.details[:_DETAILS_SHOWN]:
            print_line(f"    {line}", aside=aside)
        if len(change.details) > _DETAILS_SHOWN:
            print_line(f"    and {len(change.details) - _DETAILS_SHOWN:,} more: --json has all", aside=aside)
        if change.loss:
            print_line(f"    ! {change.loss}", aside=aside)
    for line in (*planned.notes, *planned.problems):
        print_line(line, aside=aside)


def _losses(planned: Applied) -> str:
    losses = [one for one in planned.changes if one.loss]
    devices = sorted({name for one in losses for name in one.devices})
    touched = f", on {count_devices(devices)}" if devices else ""
    return f"{len(losses):,} of the changes {'is' if len(losses) == 1 else 'are'} destructive{touched}."


def _show_outcome(applied: Applied, dry_run: bool) -> None:
    if not applied.changes:
        print_line("Nothing to change.")
    elif dry_run:
        counts = Counter[str](one.action for one in applied.changes)
        print_line(f"{', '.join(f'{counts[action]:,} to {action}' for action in _SIGNS)}. Nothing was changed.")
    elif applied.done == len(applied.changes):
        print_line(f"Made {counted(applied.done, 'change')}.")
    else:
        for place, change in enumerate(applied.changes):
            print_line(f"{'done    ' if place < applied.done else 'not done'}  {_title(change)}")
    for name, secret in applied.webhook_secrets.items():
        print_line(f"This secret signs the requests of {name}, and is not shown again: {secret}")
