"""`edgeward serve`, `backup` and `restore`."""

from pathlib import Path

import click

from edgeward.home import Home
from edgeward_system.commandline import (
    json_option,
    log_to_standard_error,
    print_json,
    say,
    stop_on_signals,
    wait_for_stop,
)

_PORT = click.IntRange(0, 65535)


@click.command()
@click.option("--host", help="Address to listen on: 127.0.0.1 at first, 0.0.0.0 to let other machines in.")
@click.option("--port", type=_PORT, help="HTTPS port: 8443 at first; 0 takes a free one.")
@click.option("--mqtt-port", type=_PORT, help="MQTT port: 8883 at first; 0 takes a free one.")
@click.option("--advertise", multiple=True, metavar="HOST", help="The address put in tokens. Repeat it for several.")
@click.option(
    "--broker",
    multiple=True,
    envvar="EDGEWARD_BROKER",
    show_envvar=True,
    metavar="URL",
    help="embedded (at first), mosquitto, or mqtts://HOST,HOST. During a move, give the new one and then the old.",
)
@json_option
def serve(as_json: bool, **where: object) -> None:
    """Run the controller until stopped.

    The first start makes the fleet's keys and your credentials in EDGEWARD_HOME. An option that you leave out is as at
    the last start.
    """
    stop = stop_on_signals()
    from edgeward_controller.running import run_controller

    log_to_standard_error()
    home = Home.from_environment()
    given = {key: value for key, value in where.items() if value not in (None, ())}
    with run_controller(home.controller, **given) as endpoints:
        if as_json:
            print_json(endpoints)
        else:
            say(f"The controller is ready at https://{endpoints.api[0]}, with MQTT at {endpoints.mqtt[0]}.")
            say(f"Its home is {home.path}. Next: `edgeward sim up ryzen=3`, or `edgeward token create`.")
        wait_for_stop(stop)


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@json_option
def backup(file: Path, as_json: bool) -> None:
    """Save the controller's home, while it runs, to one file."""
    from edgeward_controller.backups import back_up

    back_up(Home.from_environment().controller, file)
    _done(as_json, file, f"Saved {file}. It holds the fleet's keys: keep it as secret as they are.")


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@json_option
def restore(file: Path, as_json: bool) -> None:
    """Restore a backup into an empty EDGEWARD_HOME."""
    from edgeward_controller import backups

    backups.restore(file, Home.from_environment().controller)
    _done(as_json, file, f"Restored {file}. Start the controller with `edgeward serve`.")


def _done(as_json: bool, file: Path, message: str) -> None:
    if as_json:
        print_json({"file": str(file)})
    else:
        say(message)
