"""`edgeward monitoring`."""

import shlex
from pathlib import Path

import click

from edgeward.client import Client
from edgeward_system.commandline import json_option, print_json, say


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option("--devices", metavar="SELECTOR", help="Give these devices, at most 1,000, series of their own.")
@json_option
def monitoring(folder: Path, devices: str | None, as_json: bool) -> None:
    """Write a Prometheus scrape config, the fleet's CA, a viewer token and a Grafana dashboard into DIR.

    Making the token takes an admin. One that DIR holds already is kept.
    """
    written = Client().write_monitoring(folder, devices=devices)
    if as_json:
        print_json([str(path) for path in written])
        return
    config, _, token, dashboard = written
    say(f"Start: prometheus --config.file={shlex.quote(str(config))}")
    say(f"or copy its job into your own config. Prometheus's user must be able to read {token}.")
    say(f"Import {dashboard} into Grafana.")
