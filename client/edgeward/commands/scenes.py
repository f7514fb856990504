"""`edgeward counts` and `edgeward search`."""

from collections import Counter
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, get_args
from zoneinfo import ZoneInfo

import click
from msgspec.structs import asdict

from edgeward.cameras.scenes import local_timezone
from edgeward.cameras.settings import parse_list
from edgeward.client import Client
from edgeward.commands.options import combine_options, duration_option, parse_time, parse_with
from edgeward.commands.output import check_one_format, csv_option, print_csv, print_result, print_table
from edgeward_protocol.api.scenes import DEFAULT_EVENTS, MAX_EVENTS, FoundEvent, PeriodCount
from edgeward_protocol.errors import BadInput, Conflict, NotFound, Unreachable, suggest
from edgeward_protocol.mqtt.scenes import PERIOD_S, EventKind
from edgeward_protocol.quantities import counted
from edgeward_protocol.time_zones import find_zone
from edgeward_protocol.wire import encode
from edgeward_system.commandline import json_option, print_line
from edgeward_system.durable import write_durably

_EVENT_COLUMNS = ("time", "device", *(name for name in FoundEvent.__struct_fields__ if name not in ("time", "device")))
_SUFFIXES = {"picture": ".jpg", "clip": ".mp4"}


def _list_option(flag: str, name: str, help: str) -> Callable[[Any], Any]:
    return click.option(flag, name, metavar="A,B", default="", callback=parse_with(parse_list), help=help)


_shared_options = combine_options(
    click.argument("name"),
    click.option("--from", "selector", default="all", metavar="SELECTOR", help="Only these devices."),
    _list_option("--labels", "labels", "Only these classes."),
    _list_option("--line", "lines", "Only these lines."),
    _list_option("--zone", "zones", "Only these zones."),
    duration_option("--last", "last_s", "The length of the range, up to now or --until (1d)."),
    click.option("--since", metavar="DATE", help="Its start: 2026-03-01T14:00+01:00, or a local time with --timezone."),
    click.option("--until", metavar="DATE", help="Its end, which is left out."),
    click.option("--timezone", metavar="ZONE", help="Such as Europe/Berlin. By default this machine's."),
    csv_option,
    json_option,
)


@click.command()
@_shared_options
@_list_option("--by", "by", "Group by class, source, device or any label of devices.")
@duration_option("--every", "every_s", "The length of a period: 15m, 1d, 7d (1h).", default="1h")
def counts(name: str, as_csv: bool, as_json: bool, **given: Any) -> None:
    """Count what the workload NAME saw at its lines and zones, period by period.

    COVERAGE is the share of a period that the cameras were watching. Where it is low, counts are too low as well.
    """
    check_one_format(as_csv, as_json)
    zone = _read_range(given)
    count = partial(Client().scenes.counts, name, timezone=zone.key)
    found = count(**given)
    rows = [_flattened(one) for one in found]
    if as_json:
        print_result(rows, True)
    elif as_csv:
        titles = [*(rows[0] if rows else (key for key in PeriodCount.__struct_fields__ if key != "group"))]
        print_csv(titles, ([*row.values()] for row in rows))
    elif found:
        figures = ("forward", "backward", "entered", "left", "dwell", "occupancy", "peak", "coverage", "")
        print_table(("start", *found[0].group, "line", "zone", *figures), map(_count_row, found))
    if not found:
        note = f'There is no data for this range: no source of "{name}" watched a line or a zone in it.'
        print_line(note, aside=as_json or as_csv)
    elif len(labels := given["labels"]) > 1 or (labels and not any(map(_saw_anything, found))):
        # A mistyped class would read as no visitors.
        given.update(labels=(), by=("class",))
        seen = {label for one in count(**given) if (label := one.group["class"])}
        for label in (one for one in labels if one not in seen):
            print_line(f'No "{label[:80]}" was seen in this range{suggest(label, seen)}', aside=True)


@click.command()
@_shared_options
@_list_option("--kind", "kinds", "Any of crossed, entered and left.")
@_list_option("--source", "sources", "Only these sources.")
@click.option("--limit", type=click.IntRange(1, MAX_EVENTS), default=DEFAULT_EVENTS, help="The newest so many.")
@click.option("--output", type=click.Path(file_okay=False, path_type=Path), metavar="DIR", help="Fetch the evidence.")
def search(name: str, output: Path | None, as_csv: bool, as_json: bool, **given: Any) -> None:
    """Find the scene events of the workload NAME: objects that crossed a line, or entered or left a zone.

    With --output, the picture or clip of each is fetched from its device, if its source has --evidence.
    """
    check_one_format(as_csv, as_json)
    for kind in set(given["kinds"]) - set(get_args(EventKind)):
        raise BadInput(f'"{kind[:40]}" is no kind of event: choose from {", ".join(get_args(EventKind))}')
    zone, client = _read_range(given), Client()
    found = client.scenes.search(name, **given)
    rows = [
        {key: getattr(one, key) for key in _EVENT_COLUMNS} | {"time": datetime.fromtimestamp(one.time, zone)}
        for one in found.events
    ]
    failures = _fetch_evidence(client, found.events, rows, output) if output else Counter()
    if as_json:
        print_result(rows, True)
    elif as_csv:
        print_csv([*_EVENT_COLUMNS, *["file"] * bool(output)], ([*map(_cell, row.values())] for row in rows))
    elif rows:
        titles = ("time", "device", "source", "label", "track", "event", "details", "evidence", "")
        print_table(titles, map(_event_row, found.events, rows))
    if not rows:
        print_line(f'No scene event of "{name}" matches in this range.', aside=as_json or as_csv)
    if found.more:
        print_line(f"These are the newest {len(rows):,}: narrow the search, or raise --limit.", aside=True)
    for reason, count in failures.items():
        print_line(f"{counted(count, 'event')} gave no file: {reason}", aside=True)


def _read_range(given: dict[str, Any]) -> ZoneInfo:
    """Turn the options of the range into the SDK's arguments, and return the time zone in which to show times."""
    zone = find_zone(name) if (name := given.pop("timezone")) else None
    if given["last_s"] is None:
        del given["last_s"]
    elif given["since"]:
        raise BadInput("--last and --since both give the range's start: choose one")
    given |= {key: parse_time(given[key], zone) if given[key] else None for key in ("since", "until")}
    return zone or find_zone(local_timezone())


def _fetch_evidence(
    client: Client, events: Sequence[FoundEvent], rows: Sequence[dict[str, Any]], folder: Path
) -> Counter[str]:
    """Save each event's evidence, and name its file in its row. Return why any was not saved.

    Raises:
        Unreachable: A device did not answer, and nothing could be saved.
    """
    failures, unreachable = Counter[str](), dict[str, Unreachable]()
    for event, row in zip(events, rows, strict=True):
        row["file"] = None
        try:
            if event.evidence is None:
                raise NotFound("their source keeps no evidence; `source set --evidence picture` changes that")
            if event.device in unreachable:
                raise unreachable[event.device]
            evidence = client.evidence(event.device, event.workload, event.id)
        except (NotFound, Conflict, Unreachable) as error:
            failures[str(error).replace(event.id, "...")] += 1
            if isinstance(error, Unreachable):
                unreachable[event.device] = error
            continue
        name = f"{row['time']:%Y%m%d-%H%M%S}-{event.device}-{event.source}-{event.id}{_SUFFIXES[evidence.kind]}"
        write_durably(folder / name, evidence.data)
        row["file"] = str(folder / name)
    if unreachable and not any(row["file"] for row in rows):
        raise next(iter(unreachable.values()))
    return failures


def _flattened(count: PeriodCount) -> dict[str, object]:
    fields = asdict(count)
    return {"start": fields.pop("start"), "end": fields.pop("end"), **fields.pop("group"), **fields}


def _saw_anything(one: PeriodCount) -> bool:
    return bool(one.forward or one.backward or one.entered or one.left or one.peak)


def _coverage_text(one: PeriodCount) -> str:
    # Cameras report a minute once it is over, so 0% in a period's first minute would be no outage.
    if not one.coverage and 0 <= (datetime.now(UTC) - one.start).total_seconds() < PERIOD_S:
        return "not yet"
    return "<1%" if 0 < one.coverage < 0.01 else f"{int(one.coverage * 100)}%"


def _count_row(one: PeriodCount) -> tuple[object, ...]:
    # Without coverage, a zero would read as no visitors.
    is_known = bool(one.coverage) or _saw_anything(one)
    crossings = map(str, (one.forward, one.backward)) if one.line and is_known else (None, None)
    visits = map(str, (one.entered, one.left)) if one.zone and is_known else (None, None)
    return (
        f"{one.start:%Y-%m-%d %H:%M%z}",
        *one.group.values(),
        one.line,
        one.zone,
        *crossings,
        *visits,
        None if one.dwell_s is None else f"{one.dwell_s:g} s",
        None if one.occupancy is None else f"{one.occupancy:.1f}",
        None if one.peak is None else str(one.peak),
        _coverage_text(one),
        "simulated" if one.simulated else None,
    )


def _event_row(event: FoundEvent, row: dict[str, Any]) -> tuple[object, ...]:
    return (
        f"{row['time']:%Y-%m-%d %H:%M:%S}",
        event.device,
        event.source,
        event.label,
        event.track,
        event.summary,
        ", ".join(f"{one.workload}: {one.label}" for one in event.details),
        row.get("file", event.evidence),
        "simulated" if event.simulated else None,
    )


def _cell(value: object) -> object:
    return (encode(value).decode() if value else None) if isinstance(value, tuple) else value
