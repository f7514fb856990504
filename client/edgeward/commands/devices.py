"""`edgeward devices`, `label` and `device`."""

import click

from edgeward.client import Client
from edgeward.commands.options import duration_option
from edgeward.commands.tables import kind_of, print_table
from edgeward_protocol.api.devices import Device, DeviceChange
from edgeward_protocol.names import parse_labels
from edgeward_system.commandline import json_option, print_json, say


@click.command()
@click.argument("selector", default="all")
@json_option
def devices(selector: str, as_json: bool) -> None:
    """List the inventory, or the part that SELECTOR matches. --json adds all capabilities."""
    found = Client().devices(selector)
    if found or as_json:
        show_devices(found, as_json)
    elif selector == "all":
        say("No device has enrolled yet. Start some with `edgeward sim up ryzen=3`, or see `edgeward token create`.")
    else:
        say(f'No device matches "{selector}".')


@click.command()
@click.argument("selector")
@click.argument("pairs", metavar="[KEY=VALUE]...", nargs=-1)
@click.option("--remove", "removed", multiple=True, metavar="KEY", help="Take this label off.")
@json_option
def label(selector: str, pairs: tuple[str, ...], removed: tuple[str, ...], as_json: bool) -> None:
    """Set or remove labels. Devices then take the deployments that match them."""
    if not pairs and not removed:
        raise click.UsageError("give KEY=VALUE, or --remove KEY")
    show_devices(Client().label(selector, {**dict.fromkeys(removed), **parse_labels(pairs)}), as_json)


@click.group()
def device() -> None:
    """Rename devices, and set their intervals."""


@device.command()
@click.argument("old")
@click.argument("new")
@json_option
def rename(old: str, new: str, as_json: bool) -> None:
    """Give a device another name. Earlier deployments go on knowing it by the old one."""
    show_devices(Client().change_devices(DeviceChange(selector=old, name=new)), as_json)


@device.command()
@click.argument("selector")
@duration_option("--heartbeat", "heartbeat_s", "Between heartbeats (10s).")
@duration_option("--telemetry", "telemetry_s", "Between samples (10s).")
@duration_option("--keep-alive", "keep_alive_s", "MQTT's keep-alive (60s).")
@duration_option("--offline", "offline_s", "The silence that counts as offline (three heartbeats and 5s).")
@json_option
def intervals(
    selector: str,
    heartbeat_s: float | None,
    telemetry_s: float | None,
    keep_alive_s: float | None,
    offline_s: float | None,
    as_json: bool,
) -> None:
    """Set how often devices speak, and show it."""
    keep_alive = None if keep_alive_s is None else round(keep_alive_s)
    changed = Client().change_devices(
        DeviceChange(
            selector=selector,
            heartbeat_s=heartbeat_s,
            telemetry_s=telemetry_s,
            keep_alive_s=keep_alive,
            offline_s=offline_s,
        )
    )
    if as_json:
        print_json(changed)
    else:
        keys = ("heartbeat_s", "telemetry_s", "keep_alive_s", "offline_s")
        print_table(("device", *keys), [(one.name, *(getattr(one.intervals, key) for key in keys)) for one in changed])


def show_devices(found: list[Device], as_json: bool) -> None:
    if as_json:
        print_json(found)
        return
    print_table(
        ("name", "kind", "state", "cpu", "workloads", "sources", "labels", "warning"),
        [
            (
                one.name,
                kind_of(one.kind, one.simulated),
                "online" if one.online else "offline",
                one.capabilities.cpu.model,
                " ".join(f"{name}:{version}" for name, version in one.workloads.items()),
                " ".join(f"{source.workload}/{source.name}:{source.state}" for source in one.sources),
                ",".join(f"{key}={value}" for key, value in one.labels.items()),
                "; ".join(one.warnings),
            )
            for one in found
        ],
    )
