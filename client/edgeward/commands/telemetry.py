"""`edgeward metrics` and `events`."""

import time

import click

from edgeward.client import Client
from edgeward.commands.options import duration_option
from edgeward.commands.tables import print_table
from edgeward_protocol.api.devices import Event, Metrics
from edgeward_protocol.quantities import format_bytes
from edgeward_protocol.wire import encode
from edgeward_system.commandline import json_option, print_json, say

FOLLOW_EVERY_S = 0.5


@click.command()
@click.argument("selector", default="all")
@duration_option("--last", "seconds", "The period to sum up.", "5m")
@json_option
def metrics(selector: str, seconds: float, as_json: bool) -> None:
    """Show latency, throughput, load and temperature."""
    found = Client().metrics(selector, seconds=seconds)
    if as_json:
        print_json(found)
        return
    if not found:
        say(f'No device matches "{selector}".')
        return
    rows: list[tuple[object, ...]] = []
    for one in found:
        readings = one.readings
        memory = readings.memory_used_bytes and format_bytes(readings.memory_used_bytes)
        head = (
            _device(one),
            readings.cpu_percent,
            memory,
            readings.temperature_c,
            readings.power_w,
        )
        tails = [
            (f"{w.name}:{w.version}", w.inferences, w.errors, w.per_second, w.p50_ms, w.p95_ms, w.p99_ms)
            for w in one.workloads
        ]
        rows += [(*head, *tail) for tail in tails] or [(*head, *[None] * 7)]
    print_table(
        (
            "device",
            "cpu %",
            "memory",
            "°C",
            "watts",
            "workload",
            "calls",
            "errors",
            "per s",
            "p50 ms",
            "p95 ms",
            "p99 ms",
        ),
        rows,
    )
    _show_sources(found)


def _show_sources(found: list[Metrics]) -> None:
    keys = ("workload", "name", "frames_per_second", "dropped", "still", "errors", "reconnects", "p50_ms", "p99_ms")
    rows = [(_device(one), *(getattr(source, key) for key in keys)) for one in found for source in one.sources]
    if rows:
        say()
        titles = ("workload", "source", "frames/s", "dropped", "still", "errors", "reconnects", "p50 ms", "p99 ms")
        print_table(("device", *titles), rows)


def _device(one: Metrics) -> str:
    return one.device + (" (simulated)" if one.simulated else "")


@click.command()
@click.option("--device", help="Only this device's.")
@click.option("--workload", help="Only this workload's.")
@click.option("--count", type=click.IntRange(1, 10_000), default=100, help="How many of the newest.")
@click.option("--follow", is_flag=True, help="Go on printing new ones; with --json, one object on each line.")
@json_option
def events(device: str | None, workload: str | None, count: int, follow: bool, as_json: bool) -> None:
    """Show what happened in the fleet."""
    client = Client()
    found, last = client.events(device=device, workload=workload, limit=count), 0
    if as_json and not follow:
        print_json(found)
        return
    while True:
        for event in found:
            say(encode(event).decode() if as_json else _line(event))
            last = event.id
        if not follow:
            return
        time.sleep(FOLLOW_EVERY_S)
        found = client.events(device=device, workload=workload, after=last, limit=10_000)


def _line(event: Event) -> str:
    subject = " ".join(filter(None, (event.device, event.workload)))
    text = f"{subject}: {event.message}" if subject else event.message
    return f"{event.time.astimezone():%Y-%m-%d %H:%M:%S}  {event.kind:12}  {text}"
