"""`edgeward audit`."""

import click

from edgeward.client import Client
from edgeward.commands.options import duration_option
from edgeward.commands.tables import print_table
from edgeward_protocol.api.audit import Outcome
from edgeward_system.commandline import json_option, print_json, say


@click.command()
@click.option("--by", "caller", metavar="NAME|ID", help="Only what this token did.")
@click.option("--outcome", type=click.Choice(["done", "failed", "refused"]))
@duration_option("--since", "seconds", "Only this far back: 1h, 7d.")
@click.option("--after", type=click.IntRange(0, 2**53), metavar="ID", help="The entries that follow this one.")
@click.option("--limit", type=click.IntRange(1, 10_000), default=100, show_default=True)
@json_option
def audit(
    caller: str | None, outcome: Outcome | None, seconds: float | None, after: int | None, limit: int, as_json: bool
) -> None:
    """Show who changed what, from where, and who was refused."""
    entries = Client().audit(caller=caller, outcome=outcome, seconds=seconds, after=after, limit=limit)
    if len(entries) == limit:
        rest = "raise --limit, or page with --after 0" if after is None else f"go on with --after {entries[-1].id}"
        say(f"There may be more than these {limit:,}: {rest}.", aside=True)
    if as_json:
        print_json(entries)
    elif not entries:
        say("The audit log has no such entry.")
    else:
        print_table(
            ("id", "time", "by", "from", "outcome", "request", "details", "reason"),
            [
                (
                    one.id,
                    f"{one.time.astimezone():%Y-%m-%d %H:%M:%S}",
                    one.caller,
                    one.address,
                    one.outcome + (f" x{one.count}" if one.count > 1 else ""),
                    one.action,
                    one.details,
                    one.reason,
                )
                for one in entries
            ],
        )
