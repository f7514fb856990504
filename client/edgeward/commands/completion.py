"""`edgeward completion`, and the names of devices and workloads that Tab offers."""

import re
import threading
from contextlib import suppress
from functools import partial

import click
from click.shell_completion import CompletionItem, get_completion_class

WAIT_S = 1.0

_KINDS = {"selector": "devices", "device": "devices", "to": "devices", "only": "devices", "workload": "workloads"}
# Bash puts a completion on the command line as it is, and devices choose their own names.
_PLAIN = re.compile(r"\w[\w./+@-]*")


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that makes Tab complete commands, options, devices and workloads.

    \b
    bash:  eval "$(edgeward completion bash)"    in ~/.bashrc
    zsh:   eval "$(edgeward completion zsh)"     in ~/.zshrc, after compinit
    fish:  edgeward completion fish > ~/.config/fish/completions/edgeward.fish
    """
    completer = get_completion_class(shell)
    assert completer is not None
    click.echo(completer(context.find_root().command, {}, "edgeward", "_EDGEWARD_COMPLETE").source())


def offer_names(command: click.Command) -> None:
    """Parameters are known by their names, so a command needs to do nothing for this."""
    for inner in getattr(command, "commands", {}).values():
        offer_names(inner)
    for parameter in command.params:
        kind = _KINDS.get(parameter.name or "")
        if parameter.metavar == "SELECTOR":
            kind = "devices"
        elif parameter.name == "name" and isinstance(parameter, click.Argument):
            kind = "workloads"
        if kind:
            parameter.shell_complete = partial(_complete, kind)  # type: ignore[method-assign]


def _complete(kind: str, _context: click.Context, typed: str) -> list[CompletionItem]:
    before, comma, prefix = typed.rpartition(",")
    names: list[str] = []

    def ask() -> None:
        from edgeward.api import Api
        from edgeward.credentials import find_credentials

        # Whatever is wrong, the command itself will say so.
        with suppress(Exception):
            names.extend(Api(find_credentials().credentials).get(list[str], "names", kind, prefix=prefix))

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(WAIT_S)
    return [CompletionItem(before + comma + name) for name in tuple(names) if _PLAIN.fullmatch(name)]
