"""The options that several commands share, and the confirmation prompt."""

import sys
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar
from zoneinfo import ZoneInfo

import click

from edgeward.device_names import count_devices
from edgeward_protocol.errors import BadInput, EdgewardError
from edgeward_protocol.quantities import parse_duration
from edgeward_system.redaction import printable

F = TypeVar("F", bound=Callable[..., object])

PATH = click.Path(path_type=Path)

key_option = click.option("--key", type=PATH, metavar="FILE", help="Sign with this bundle key.")

only_option = click.option("--only", default="all", metavar="SELECTOR", help="Only on these devices.")

yes_option = click.option("-y", "--yes", is_flag=True, help="Do not ask for confirmation.")


def parse_with(parse: Callable[[str], object]) -> Callable[[click.Context, click.Parameter, str | None], Any]:
    """Return a click callback that parses an option's text, and names the option in errors."""

    def callback(_context: click.Context, option: click.Parameter, text: str | None) -> Any:
        try:
            return None if text is None else parse(text)
        except BadInput as error:
            raise BadInput(f"{option.opts[0]}: {error}") from None

    return callback


def parse_time(text: str, zone: ZoneInfo | None = None, *, local: bool = False) -> datetime:
    """Parse a date or time in ISO 8601.

    One without an offset is in `zone`, or with `local` in this machine's, and must occur there exactly once.
    """
    try:
        time = datetime.fromisoformat(text.strip())
        if time.tzinfo:
            return time.astimezone() if local else time
        first, second = (time.replace(tzinfo=zone, fold=fold) for fold in (0, 1))
        if local:
            first, second = first.astimezone(), second.astimezone()
    except (ValueError, OverflowError, OSError):
        raise BadInput(
            f'"{text[:80]}" is not a time: write it as 2026-03-01 or 2026-03-01T14:00+01:00, with Z for UTC'
        ) from None
    if first.tzinfo is None:
        raise BadInput(f'"{text}" has no time zone: end it in Z or an offset such as +01:00, or add --timezone')
    # A date alone means the start of that day, even where the clocks change at midnight.
    if first.utcoffset() != second.utcoffset() and ":" in text:
        where = zone.key if zone else "this machine"
        raise BadInput(f'the clocks of {where} skip or repeat "{text}": add its offset, such as {first:%z}')
    return first


def duration_option(flag: str, name: str, help: str, default: str | None = None) -> Callable[[F], F]:
    return click.option(flag, name, metavar="TIME", callback=parse_with(parse_duration), help=help, default=default)


def combine_options(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    """Combine option decorators into one."""

    def apply(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


build_options = combine_options(
    click.option("--name", help="The workload's name; by default the bundle's, or the file's."),
    click.option("--version", help="The version; by default the bundle's, or derived from the content."),
    click.option(
        "--task",
        type=click.Choice(["classify", "detect", "segment", "pose", "obb", "text", "tensor"]),
        help="Take pictures, and give labelled results.",
    ),
    click.option("--labels", type=PATH, metavar="FILE", help="The task's class names, one on each line."),
    click.option("--samples", type=PATH, metavar="DIR", help="Pictures, .npy or .npz files for the proof."),
)


wait_options = combine_options(
    click.option("--wait", is_flag=True, help="Show progress, and exit 1 unless every device succeeds."),
    duration_option("--timeout", "timeout_s", "Wait no longer than this: 90s, 10m."),
    click.option("--min-ready", metavar="N|N%", help="Wait only for this many devices: 95%."),
)


def confirm(action: str, names: Callable[[], Sequence[str]], *, yes: bool) -> None:
    """Ask on a terminal before `action`, such as "Restart the agent on". `names` is called only if it asks."""
    if yes or not sys.stdin.isatty():
        return
    if (found := names()) and not click.confirm(printable(f"{action} {count_devices(found)}?"), err=True):
        raise EdgewardError("nothing was changed")
