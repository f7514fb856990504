"""`edgeward backup`, `restore`, `migrate` and `gc`. They run where the controller does."""

from pathlib import Path

import click

from edgeward.home import Home
from edgeward_controller.commands.options import back_end_options, done
from edgeward_protocol.quantities import format_bytes, parse_duration
from edgeward_system.commandline import json_option, say


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@json_option
def backup(file: Path, as_json: bool) -> None:
    """Save the controller's home, while it runs, to one file."""
    from edgeward_controller.upkeep.backups import back_up

    missing = back_up(Home.from_environment().controller, file)
    for digest in missing:
        say(f"The store lacks the blob {digest}, so the backup does too: push its bundle again.", aside=True)
    message = f"Saved {file}. It holds the fleet's keys: keep it as secret as they are."
    done(as_json, {"file": str(file), "missing": missing}, message)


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

    backups.restore(file, Home.from_environment().controller, BackEnds(database=database, store=store))
    done(as_json, {"file": str(file)}, f"Restored {file}. Start the controller with `edgeward serve`.")


@click.command()
@back_end_options
@json_option
def migrate(database: str | None, store: str | None, as_json: bool) -> None:
    """Move a stopped controller's data to PostgreSQL or S3.

    The old files stay where they are, and are no longer used.
    """
    from edgeward_controller.back_ends import BackEnds
    from edgeward_controller.upkeep.moving import move

    moved = move(Home.from_environment().controller, BackEnds(database=database, store=store))
    lines = []
    if moved.store:
        lines.append(f"Copied {moved.objects} files to {moved.store}.")
    if moved.database:
        lines.append(f"Copied {sum(moved.rows.values())} rows of {len(moved.rows)} tables to {moved.database}.")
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

    found = collect(Home.from_environment().controller, bundles, keep, parse_duration(older_than), dry_run=dry_run)
    verb = "Would delete" if dry_run else "Deleted"
    lines = [f"Kept {name}: {reason}." for name, reason in found.kept.items()]
    lines += [f"{verb} {name}." for name in found.bundles]
    lines.append(f"{verb} {found.blobs} blobs and {found.deltas} deltas: {format_bytes(found.bytes)}.")
    done(as_json, found, *lines)
