"""`edgeward metrics`, `drift` and `monitoring`."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path

import click
from msgspec import structs

from edgeward.client import Client
from edgeward.commands.options import duration_option
from edgeward.commands.output import (
    check_one_format,
    csv_option,
    explain_empty,
    mark_simulated,
    print_csv,
    print_records,
    print_result,
    print_table,
)
from edgeward_protocol.api.devices import Metrics, WorkloadMetrics
from edgeward_protocol.api.telemetry import Chart, Drift, Point, Refused, Series
from edgeward_protocol.capabilities import Readings
from edgeward_protocol.errors import BadInput
from edgeward_protocol.quantities import counted, format_bytes
from edgeward_system.commandline import json_option, print_json, print_line

LONGEST_DAYS = 400

_CALLS = {
    "inferences": "calls",
    "errors": "errors",
    "per_second": "per s",
    "p50_ms": "p50 ms",
    "p95_ms": "p95 ms",
    "p99_ms": "p99 ms",
    "joules_per_inference": "J/call",
}
_POINT = _CALLS | {
    "objects_per_frame": "objects/frame",
    "mean_score": "mean score",
    "dropped": "dropped",
    "skipped": "skipped",
    "still": "still",
    "reused": "reused",
    "temperature_c": "°C",
    "power_w": "watts",
    "drift": "drift",
}
_READINGS = ("cpu_percent", "memory_used_bytes", "disk_free_bytes", "temperature_c", "power_w")


@click.command()
@click.argument("selector", default="all")
@duration_option("--last", "seconds", "The period to summarize.", "5m")
@click.option("--workload", help="Only this workload.")
@click.option("--total", is_flag=True, help="Only the sum of the devices.")
@click.option("--series", is_flag=True, help="The sum of the devices as a time series.")
@click.option("--by-version", is_flag=True, help="A sum for each version: the canary beside the baseline.")
@click.option(
    "--until", type=click.DateTime(), metavar="DATE", help="The period's end, in local time: 2026-03-01T14:00:00."
)
@click.option("--points", type=click.IntRange(1, 1000), default=200, help="The maximum points of a series.")
@csv_option
@json_option
def metrics(
    *,
    selector: str,
    seconds: float,
    workload: str | None,
    total: bool,
    series: bool,
    by_version: bool,
    until: datetime | None,
    points: int,
    as_csv: bool,
    as_json: bool,
) -> None:
    """Show latency, throughput, energy, load and temperature."""
    check_one_format(as_csv, as_json)
    if not 0 < seconds <= LONGEST_DAYS * 86400:
        raise BadInput(f"--last must be more than 0 s and at most {LONGEST_DAYS} days, which is what is kept")
    summed = total or series or by_version
    if until and not summed:
        raise BadInput("--until is for sums of devices: add --total or --series")
    if until and not 2000 <= until.year < 2200:
        raise BadInput(f"--until is in the year {until.year}: give a day in the last {LONGEST_DAYS}")
    client = Client()

    def chart() -> Chart:
        more = {"workload": workload, "by_version": by_version, "points": points}
        return client.telemetry.series(selector, seconds=seconds, end=until, **more)  # type: ignore[arg-type]

    found = chart() if summed else [_only(one, workload) for one in client.metrics(selector, seconds=seconds)]
    if as_json:
        print_json(found)
    elif as_csv:
        print_csv(*(_chart_sheet(found, series) if isinstance(found, Chart) else _devices_sheet(found)))
    elif not (found.devices if isinstance(found, Chart) else found):
        hint = f" For the workload of that name, give --workload {selector}." if selector in client.workloads() else ""
        print_line(f'No device matches "{selector}".{hint}')
    elif isinstance(found, Chart):
        _show_chart(found, series)
    else:
        _show_devices(found)
        if len(found) > 1 and (sums := chart()).series:
            print_line()
            _show_chart(sums, False)


def _only(one: Metrics, workload: str | None) -> Metrics:
    workloads = tuple(each for each in one.workloads if workload in (None, each.name))
    sources = tuple(each for each in one.sources if workload in (None, each.workload))
    return structs.replace(one, workloads=workloads, sources=sources)


def _show_devices(found: list[Metrics]) -> None:
    rows: list[tuple[object, ...]] = []
    for one in found:
        # Those of a device that fell silent would pass for this period's.
        readings = one.readings if one.seconds else Readings()
        memory = readings.memory_used_bytes and format_bytes(readings.memory_used_bytes)
        head = (_device(one), readings.cpu_percent, memory, readings.temperature_c, readings.power_w, one.drift)
        tails = [(f"{each.name}:{each.version}", *_values(each, _CALLS)) for each in one.workloads]
        rows += [(*head, *tail) for tail in tails or [(None, *_values(None, _CALLS))]]
    print_table(("device", "cpu %", "memory", "°C", "watts", "drift", "workload", *_CALLS.values()), rows)
    counted = ("dropped", "skipped", "still", "reused", "errors", "reconnects")
    keys = ("workload", "name", "frames_per_second", *counted, "p50_ms", "p99_ms")
    if rows := [(_device(one), *_values(source, keys)) for one in found for source in one.sources]:
        print_line()
        titles = ("workload", "source", "frames/s", *counted, "p50 ms", "p99 ms")
        print_table(("device", *titles), rows)
    for one in found:
        counts = zip(structs.astuple(one.refused), ("malformed", "from the future", "too fast"), strict=True)
        if causes := ", ".join(f"{count} {cause}" for count, cause in counts if count):
            print_line(f"{one.device}: dropped {causes} of its records since it enrolled")


def _show_chart(chart: Chart, stepwise: bool) -> None:
    rows = [
        (
            f"{point.time.astimezone():%Y-%m-%d %H:%M:%S}" if stepwise else None,
            series.version and f"{series.workload}:{series.version}",
            mark_simulated(counted(point.devices), series.simulated),
            *_values(point, _POINT),
        )
        for series, point in _points(chart, stepwise)
    ]
    if rows:
        print_table(("time", "workload", "sum of", *_POINT.values()), rows)
    else:
        print_line("No samples in that time.")


def _devices_sheet(found: list[Metrics]) -> tuple[Sequence[str], list[tuple[object, ...]]]:
    keys, refused = WorkloadMetrics.__struct_fields__, Refused.__struct_fields__
    renamed = {"name": "workload", "cpu_percent": "worker_cpu_percent", "memory_bytes": "worker_memory_bytes"}
    titles = ("device", "simulated", "seconds", *(renamed.get(key, key) for key in keys), *_READINGS, "drift")
    return (*titles, *(f"refused_{key}" for key in refused)), [
        (
            *(one.device, one.simulated, one.seconds, *_values(each, keys)),
            *(*_values(one.readings, _READINGS), one.drift, *_values(one.refused, refused)),
        )
        for one in found
        for each in one.workloads or (None,)
    ]


def _chart_sheet(chart: Chart, stepwise: bool) -> tuple[Sequence[str], list[tuple[object, ...]]]:
    rows = [
        (one.workload, one.version, one.simulated, *structs.astuple(point)) for one, point in _points(chart, stepwise)
    ]
    return ("workload", "version", "simulated", *Point.__struct_fields__), rows


def _points(chart: Chart, stepwise: bool) -> Iterator[tuple[Series, Point]]:
    for one in chart.series:
        yield from ((one, point) for point in (one.points if stepwise else (one.total,)))


def _values(one: object, keys: Iterable[str]) -> list[object]:
    return [None if one is None else getattr(one, key) for key in keys]


def _device(one: Metrics) -> str:
    return mark_simulated(one.device, one.simulated)


@click.command()
@click.argument("selector", required=False)
@click.option("--workload", help="Only this workload's sources.")
@click.option("--reset", is_flag=True, help="Learn new baselines, as after moving a camera.")
@json_option
def drift(selector: str | None, workload: str | None, reset: bool, as_json: bool) -> None:
    """Compare what each camera sees with what it saw on its first day."""
    if reset:
        if selector is None:
            raise BadInput('--reset forgets a day of learning: say which devices, or "all"')
        count = Client().telemetry.reset_drift(selector, workload=workload)
        print_result({"reset": count}, as_json, f"Reset {count} baseline{'s' * (count != 1)}. Learning takes a day.")
        return
    found = Client().telemetry.drift(selector or "all", workload=workload)
    none = "No baseline yet: one begins about a minute after a source's first results."
    titles = ("device", "workload", "source", "state", "classes", "confidence", "reason")
    print_records(
        found, as_json, titles, _drift_row, "" if found or as_json else explain_empty(Client(), selector, none)
    )


def _drift_row(one: Drift) -> tuple[object, ...]:
    device, release = mark_simulated(one.device, one.simulated), f"{one.workload}:{one.version}"
    return device, release, one.source, one.state, one.classes, one.confidence, one.reason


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
    print_line(f"Start: prometheus --config.file={shlex.quote(str(config))}")
    print_line(f"or copy its job into your own config. Prometheus's user must be able to read {token}.")
    print_line(f"Import {dashboard} into Grafana.")
