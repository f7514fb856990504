"""`edgeward backup`, `restore`, `migrate` and `gc`. They run where the controller does."""

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from edgeward.home import Home
from edgeward_controller.commands.options import back_end_options, done
from edgeward_protocol.errors import BadInput, EdgewardError
from edgeward_protocol.quantities import counted, format_bytes, parse_duration
from edgeward_system.commandline import json_option, say

if TYPE_CHECKING:
    from edgeward_controller.upkeep.backups import Outcome


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@json_option
def backup(file: Path, as_json: bool) -> None:
    """Save the controller's home, while it runs, to one file.

    It exits 1 if a blob is lost or damaged, having saved all the rest.
    """
    from edgeward_controller.upkeep.backups import back_up

    _tidy_up_when_stopped()
    saved = back_up(Home.from_environment().controller, file)
    done(as_json, saved, f"Saved {file}. It holds the fleet's keys: keep it as secret as they are.")
    _name_losses(saved, "in the store, and so in the backup")
    if saved.missing:
        sys.exit(EdgewardError.exit_status)


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@back_end_options
@json_option
def restore(file: Path, database: str | None, store: str | None, as_json: bool) -> None:
    """Restore a backup into an empty EDGEWARD_HOME.

    Any backup goes into any back end. A database must be empty too.
    """
    from edgeward_controller.back_ends import BackEnds
    from edgeward_controller.upkeep import backups

    _tidy_up_when_stopped()
    restored = backups.restore(file, Home.from_environment().controller, BackEnds(database=database, store=store))
    places = f"Restored {file} into {restored.database} and {restored.store}."
    done(as_json, restored, places, "Start the controller with `edgeward serve`.")
    _name_losses(restored, "in the backup")


@click.command()
@back_end_options
@json_option
def migrate(database: str | None, store: str | None, as_json: bool) -> None:
    """Move a stopped controller's data to PostgreSQL or S3.

    The old files stay where they are, and are no longer used.
    """
    from edgeward_controller.back_ends import BackEnds
    from edgeward_controller.upkeep.moving import move

    _tidy_up_when_stopped()
    moved = move(Home.from_environment().controller, BackEnds(database=database, store=store))
    lines = []
    if moved.store:
        lines.append(f"Copied {counted(moved.objects, 'file')} to {moved.store}.")
    if moved.database:
        lines.append(f"Copied {sum(moved.rows.values())} rows of {len(moved.rows)} tables to {moved.database}.")
    lines += [f"No longer used, and yours to delete: {place}" for place in moved.unused]
    done(as_json, moved, *lines, "The counts agree, and the old data is left. Next: `edgeward serve`.")


@click.command()
@click.argument("bundles", nargs=-1, metavar="[NAME:VERSION]...")
@click.option(
    "--keep", type=click.IntRange(1, 10**6), metavar="N", help="Delete all but each name's newest N versions."
)
@click.option("--older-than", default="1h", metavar="TIME", help="Younger strays may be a push under way. Default: 1h.")
@click.option("--dry-run", is_flag=True, help="Say what would go, and delete nothing.")
@json_option
def gc(bundles: tuple[str, ...], keep: int | None, older_than: str, dry_run: bool, as_json: bool) -> None:
    """Delete old bundles, and blobs that no bundle needs.

    Only the bundles that you name, or that --keep leaves over, are deleted; never one that a device runs, is to run or
    would return to. The controller may be running.
    """
    from edgeward_controller.upkeep.collecting import collect

    try:
        age_s = parse_duration(older_than)
    except BadInput as error:
        raise BadInput(f"--older-than: {error}") from None
    found = collect(Home.from_environment().controller, bundles, keep, age_s, dry_run=dry_run)
    verb = "Would delete" if dry_run else "Deleted"
    lines = [f"Kept {name}: {reason}." for name, reason in found.kept.items()]
    lines += [f"{verb} {name}." for name in found.bundles]
    files = f"{counted(found.blobs, 'blob')} and {counted(found.deltas, 'delta')}"
    done(as_json, found, *lines, f"{verb} {files}: {format_bytes(found.bytes)}.")


def _tidy_up_when_stopped() -> None:
    """A scheduler's timeout must not leave half-written copies of the keys and the inventory behind."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def _name_losses(outcome: "Outcome", where: str) -> None:
    for bundle in outcome.bundles:
        say(f"A file of {bundle} is lost or damaged {where}: push that bundle again.", aside=True)
    if outcome.agent_kits:
        say(f"A file of an agent's kit is lost or damaged {where}: run `edgeward agent kit` again.", aside=True)
