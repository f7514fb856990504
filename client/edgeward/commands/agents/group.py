"""The group `edgeward agent`."""

import click

from edgeward.commands.agents import installing, kits, updating

agent = click.Group(
    "agent",
    [
        *(kits.kit, kits.sign, kits.sign_again, kits.push, kits.list_kits, kits.remove, installing.install),
        *(updating.update, updating.status, updating.pause, updating.resume, updating.abort),
    ],
    help="Install the agent on boards, and update it. Start with `edgeward agent kit`.",
)
