"""Options that several commands take."""

from pathlib import Path

import click

from edgeward_agent.store.folder import StateFolder

state_option = click.option(
    "--state",
    "folder",
    required=True,
    envvar="EDGEWARD_STATE",
    type=click.Path(file_okay=False, path_type=Path),
    callback=lambda _context, _option, path: StateFolder(path.expanduser().absolute()),
    metavar="DIR",
    help="The agent's own folder: its key, state and releases.",
)

root_option = click.option(
    "--root",
    default="/",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Where the probe finds /sys and /proc, as in a container that mounts the host's.",
)
