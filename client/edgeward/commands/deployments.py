"""`edgeward deploy`, `rollout`, `rollback`, `remove`, `pin` and `unpin`."""

import math
import sys
from functools import partial
from typing import Any, Literal

import click

from edgeward.cameras.capacity import summarise_capacity
from edgeward.client import Client
from edgeward.commands.options import (
    build_options,
    confirm,
    duration_option,
    key_option,
    only_option,
    parse_with,
    wait_options,
    yes_option,
)
from edgeward.commands.output import show_choices
from edgeward.commands.status import follow, show_status
from edgeward_protocol.api.deployments import Policy
from edgeward_protocol.errors import BadInput, EdgewardError
from edgeward_protocol.mqtt.desired import ShadowPolicy
from edgeward_protocol.quantities import parse_size
from edgeward_system.commandline import json_option, print_line

_SHARE = click.FloatRange(0, 1)
_POSITIVE = click.FloatRange(0, min_open=True)


@click.command()
@click.argument("path")
@click.option(
    "--to", required=True, metavar="SELECTOR", help="all, a device's name, or terms: site=berlin,kind!=radeon."
)
@build_options
@key_option
@click.option("--dry-run", is_flag=True, help="Show each device's variant, and change nothing.")
@wait_options
@click.option(
    "--allow-change", is_flag=True, default=None, help="Accept a version whose results differ from the serving one's."
)
@click.option("--variant", metavar="NAME", help="Devices take only this variant, in place of their fastest.")
@click.option("--waves", metavar="LIST", help="Devices updated after each wave (1,10%,100%); 100% is all at once.")
@duration_option("--soak", "soak_s", "Watch each wave's health this long before the next.")
@click.option("--max-failures", type=click.IntRange(0), help="Halt and roll back when more devices than this fail.")
@click.option("--max-error-percent", type=click.FloatRange(0, 100), help="Health gate: failed inferences (5).")
@click.option("--max-p99-ms", type=_POSITIVE, help="Health gate: live latency.")
@click.option("--max-temperature", "max_temperature_c", type=float, help="Health gate: degrees Celsius.")
@click.option("--shadow/--no-shadow", default=None, help="Compare it with the serving version on live inputs first.")
@click.option("--shadow-share", type=click.FloatRange(0, 1, min_open=True), help="The share of inputs to copy (0.5).")
@click.option("--shadow-inputs", type=click.IntRange(1), help="How many inputs the shadow must process (20).")
@click.option("--shadow-agreement", "shadow_min_agreement", type=_SHARE, help="The share that must agree (0.9).")
@click.option("--shadow-slowdown", "shadow_max_slowdown", type=_POSITIVE, help="The largest allowed slowdown (2).")
@duration_option("--shadow-timeout", "shadow_timeout_s", "Decide after this long, on the inputs so far (10m).")
@click.option("--window", help='When devices may start: "Mon-Fri 22:00-04:00 Europe/Berlin".')
@click.option("--max-downloads", type=click.IntRange(1), help="How many devices download at once (100).")
@click.option(
    "--max-rate", metavar="SIZE", callback=parse_with(parse_size), help="Each device's download limit a second: 500kB."
)
@click.option("--autotune/--no-autotune", default=None, help="Time the variants and thread counts on each device (on).")
@click.option("--require-bench", metavar="SUITE", help='Only variants that passed it on real hardware; "" for none.')
@click.option("--reset-policy", is_flag=True, help="Inherit no policy flag from the last deployment.")
@click.option("--reset-task", is_flag=True, help="Inherit no task, labels or samples from the serving version.")
@json_option
def deploy(path: str, reset_policy: bool, reset_task: bool, as_json: bool, **flags: Any) -> None:
    """Deploy a model or bundle to devices.

    PATH is a bundle.toml, its folder, a bare .onnx file, a built bundle, or a pushed name:version. Each device proves
    it before it serves, and keeps what it had if that fails. An update inherits the policy flags, from --waves on,
    from the deployments that it replaces. A bare .onnx file also inherits their task, labels and samples.
    """
    arguments = ("to", "name", "version", "task", "labels", "samples", "key", "variant", "dry_run")
    passed = {key: flags.pop(key) for key in arguments}
    waits = {key: flags.pop(key) for key in ("wait", "timeout_s", "min_ready")}
    given = {flag: value for flag, value in flags.items() if value is not None}
    for flag, value in given.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise BadInput(f"{flag.replace('_', '-')} is {value}: give a number")
    shadow = {flag.removeprefix("shadow_"): given.pop(flag) for flag in list(given) if flag.startswith("shadow_")}
    if shadow:
        given = {"shadow": True, "shadow_policy": ShadowPolicy(**shadow), **given}
    policy = Policy(**given)
    status = follow(
        lambda waiting: Client().deploy(
            path,
            **passed,
            policy=policy,
            inherit=not reset_policy,
            wait=waiting,
            inherit_task=not reset_task,
            on_built=partial(show_choices, aside=as_json),
        ),
        as_json=as_json,
        **waits,
    )
    for line in summarise_capacity(one.capacity for one in status.devices):
        print_line(line, aside=True)
    if status.refusal:
        for line in f"error: {status.refusal}".split("\n"):
            print_line(line, aside=True)
        sys.exit(EdgewardError.exit_status)


@click.group()
def rollout() -> None:
    """Pause, resume, promote or abort the rollout of a workload."""


def _add_action(action: Literal["pause", "resume", "promote", "abort"], summary: str) -> None:
    @rollout.command(action, help=summary)
    @click.argument("name")
    @json_option
    def steer(name: str, as_json: bool) -> None:
        show_status(Client().steer(name, action), as_json)


_add_action("pause", "Pause a rollout. Devices that have started finish.")
_add_action("resume", "Resume a paused rollout.")
_add_action("promote", "Pass the gate at which a rollout waits, such as one that is inconclusive for lack of data.")
_add_action("abort", "Abort a rollout, and return its devices to what they served before.")


@rollout.command()
@click.argument("name")
@only_option
@json_option
def override(name: str, only: str, as_json: bool) -> None:
    """Update the devices whose local applications are holding the update back."""
    show_status(Client().override_holds(name, only=only), as_json)


@click.command()
@click.argument("name")
@click.option("--version", help="Return to this version.")
@only_option
@wait_options
@json_option
def rollback(name: str, version: str | None, only: str, **following: Any) -> None:
    """Return to the previous version, skipping waves and windows. A second rollback goes further back."""
    follow(lambda waiting: Client().rollback(name, version=version, only=only, wait=waiting), **following)


@click.command()
@click.argument("name")
@only_option
@wait_options
@yes_option
@json_option
def remove(name: str, only: str, yes: bool, **following: Any) -> None:
    """Stop a workload, and delete its files from the devices. Without --only, it asks first on a terminal."""
    if only.strip() == "all":
        confirm(f"Remove {name} from", lambda: [one.name for one in Client().status(name).devices], yes=yes)
    follow(lambda waiting: Client().remove(name, only=only, wait=waiting), **following)


@click.command()
@click.argument("selector")
@click.argument("name")
@click.option("--version", help="The version to keep (default: the one that serves).")
@json_option
def pin(selector: str, name: str, version: str | None, as_json: bool) -> None:
    """Keep devices on one version of NAME, whatever is deployed."""
    show_status(Client().pin(selector, name, version=version), as_json)


@click.command()
@click.argument("selector")
@click.argument("name")
@json_option
def unpin(selector: str, name: str, as_json: bool) -> None:
    """Let pinned devices follow the deployments of NAME again."""
    show_status(Client().unpin(selector, name), as_json)
