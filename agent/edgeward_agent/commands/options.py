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
