"""`edgeward-agent doctor`."""

import os
from pathlib import Path

import click

from edgeward_agent.doctor.diagnosis import describe, diagnose
from edgeward_agent.doctor.evidence import gather
from edgeward_system.commandline import json_option, print_json, say


@click.command()
@click.option(
    "--root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default="/",
    help="The folder that holds the machine's /sys, /proc and /etc.",
)
@click.option(
    "--state",
    type=click.Path(file_okay=False, readable=False, path_type=Path),
    default="/var/lib/edgeward",
    show_default=True,
    help="The agent's state folder.",
)
@json_option
@click.pass_context
def doctor(context: click.Context, root: Path, state: Path, as_json: bool) -> None:
    """Say what this device has, what it lacks and how to fix that.

    Changes nothing. Exits 1 if there is a problem; warnings alone exit 0.
    """
    diagnosis = diagnose(gather(root, state, os.environ))
    if as_json:
        print_json(diagnosis)
    else:
        for line in describe(diagnosis):
            say(line)
    if not diagnosis.healthy:
        context.exit(1)
