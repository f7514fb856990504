"""`edgeward export` and `edgeward retention`."""

from datetime import datetime, timedelta
from pathlib import Path

import click

from edgeward.client import Client
from edgeward.commands.options import duration_option, parse_time, parse_with
from edgeward.commands.output import print_records, print_result
from edgeward_protocol.errors import BadInput
from edgeward_protocol.quantities import counted, format_bytes, parse_size
from edgeward_system.commandline import json_option, print_line

kind_option = click.option(
    "--kind",
    default="results",
    show_default=True,
    metavar="KIND",
    help="Or scene-events, scene-periods or counts; or telemetry, which takes no NAME.",
)


def _parse_local_time(text: str) -> datetime:
    return parse_time(text, local=True)


def period_of(
    seconds: float | None, since: datetime | None, until: datetime | None
) -> tuple[datetime | None, datetime | None]:
    """Return the start and end that --last, --since and --until give."""
    if seconds is None:
        return since, until
    if since:
        raise BadInput("--last and --since both give the period's start: choose one")
    end = (until or datetime.now().astimezone()).timestamp()
    return datetime.fromtimestamp(max(end - seconds, 86400)).astimezone(), until


@click.command()
@click.argument("name", required=False)
@click.option(
    "--output",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Its suffix chooses the format: .parquet, .csv or .jsonl.",
)
@duration_option("--last", "seconds", "Only this period, up to now or --until: 90s, 1d.")
@click.option(
    "--since", metavar="DATE", callback=parse_with(_parse_local_time), help="The period's start: 2026-03-01T14:00."
)
@click.option(
    "--until", metavar="DATE", callback=parse_with(_parse_local_time), help="The period's end, which is left out."
)
@click.option("--from", "selector", default="all", metavar="SELECTOR", help="Only from these devices.")
@kind_option
@json_option
def export(
    name: str | None,
    output: Path,
    seconds: float | None,
    since: datetime | None,
    until: datetime | None,
    selector: str,
    kind: str,
    as_json: bool,
) -> None:
    """Save the stored results of the workload NAME as Parquet, CSV or JSON Lines.

    Without a period it saves all. Times are local unless they have an offset, and are compared with each frame's time
    by its device's clock. CSV has a row for each object, and the other formats a record for each frame.
    """
    since, until = period_of(seconds, since, until)
    saved = Client().records.export(name, output, since=since, until=until, selector=selector, kind=kind)
    print_result(
        saved, as_json, f"Saved {counted(saved.records, 'frame' if kind == 'results' else 'record')} in {output}."
    )
    if saved.expired:
        print_line(
            f"warning: up to {saved.expired} more expired during the export: see `edgeward retention`", aside=True
        )


@click.command()
@click.argument("name", required=False)
@duration_option("--keep", "keep_s", "Keep them for this long: 12h, 30d.")
@click.option("--max-size", metavar="SIZE", callback=parse_with(parse_size), help="Keep no more than this: 50GB.")
@kind_option
@json_option
def retention(name: str | None, keep_s: float | None, max_size: int | None, kind: str, as_json: bool) -> None:
    """Show how long results are kept, or set it for the workload NAME.

    Each workload has limits of its own. Past either of them, its oldest results are deleted within seconds.
    """
    records = Client().records
    if keep_s is None and max_size is None:
        listed = records.retention(name)
    else:
        listed = [records.set_retention(name, keep_s=keep_s, max_bytes=max_size, kind=kind)]
    print_records(
        listed,
        as_json,
        ("workload", "kind", "keeps", "at most", "stored", "records"),
        lambda one: (
            one.workload or "(all)",
            one.kind,
            str(timedelta(seconds=round(one.keep_s))).removesuffix(", 0:00:00"),
            format_bytes(one.max_bytes),
            format_bytes(one.bytes),
            one.records,
        ),
    )
