"""Options that several commands take."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from edgeward_protocol.errors import BadInput
from edgeward_protocol.quantities import parse_duration

F = TypeVar("F", bound=Callable[..., object])

PATH = click.Path(path_type=Path)


def parsed(parse: Callable[[str], object]) -> Callable[[click.Context, click.Parameter, str | None], Any]:
    """A callback whose errors name the option."""

    def callback(_context: click.Context, option: click.Parameter, text: str | None) -> Any:
        try:
            return None if text is None else parse(text)
        except BadInput as error:
            raise BadInput(f"{option.opts[0]}: {error}") from None

    return callback


def duration_option(flag: str, name: str, help: str, default: str | None = None) -> Callable[[F], F]:
    return click.option(flag, name, metavar="TIME", callback=parsed(parse_duration), help=help, default=default)


def together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def build_options(command: F) -> F:
    return together(
        click.option("--name", help="The workload's name; by default the bundle's, or the file's."),
        click.option("--version", help="By default the bundle's, or one made from the content."),
        click.option(
            "--task",
            type=click.Choice(["classify", "detect", "segment"]),
            help="Take pictures, and give labelled results.",
        ),
        click.option("--labels", type=PATH, metavar="FILE", help="The task's class names, one on each line."),
        click.option("--samples", type=PATH, metavar="DIR", help="Pictures, .npy or .npz files for the proof."),
    )(command)


def wait_options(command: F) -> F:
    return together(
        click.option("--wait", is_flag=True, help="Show progress, and exit 1 unless every device gets there."),
        duration_option("--timeout", "timeout_s", "Wait no longer than this: 90s, 10m."),
        click.option("--min-ready", metavar="N|N%", help="Wait only for this many devices: 95%."),
    )(command)


def key_option(command: F) -> F:
    return click.option("--key", type=PATH, metavar="FILE", help="Sign with this bundle key.")(command)


def only_option(command: F) -> F:
    return click.option("--only", default="all", metavar="SELECTOR", help="Only on these devices.")(command)
