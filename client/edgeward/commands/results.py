"""`edgeward infer`, `watch`, `snapshot`, `collect` and `consumer`."""

import shlex
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

import click
from msgspec.structs import asdict

from edgeward.cameras.datasets import IMAGES, DatasetFormat, write_dataset
from edgeward.cameras.results import SavedFrame, file_stem
from edgeward.client import Client
from edgeward.commands.options import PATH, duration_option
from edgeward.commands.output import local_time, print_records, print_result, print_table
from edgeward.inference import Inference
from edgeward_protocol.api.sources import Watched
from edgeward_protocol.errors import BadInput, EdgewardError, NotFound
from edgeward_protocol.mqtt.results import FrameResults
from edgeward_protocol.wire import encode
from edgeward_system.commandline import json_option, print_json, print_line
from edgeward_system.durable import write_durably

_LAST_SECOND = 32_000_000_000
"""Of the year 2984. A device's clock can say anything, and `datetime` cannot."""

source_option = click.option("--source", metavar="SOURCE", help="The source's name.")

_VALUES_SHOWN = 8


@click.command()
@click.argument("name")
@click.option("--count", type=click.IntRange(1, 10**9), metavar="N", help="Stop after this many frames.")
@click.option("--device", help="Only this device's.")
@source_option
@click.option("--stored", is_flag=True, help="Start with all that the controller still holds.")
@click.option(
    "--after", type=click.IntRange(0, 2**62), metavar="CURSOR", help="Go on after the frame with this cursor."
)
@duration_option("--timeout", "timeout_s", "Exit 1 if it is not done by then: 90s, 10m.")
@json_option
def watch(name: str, count: int | None, as_json: bool, **options: Any) -> None:
    """Follow the results of the workload NAME, one frame on each line.

    Cameras are followed from now on. A video file or folder is shown from its start, even if it is over, and the
    command ends when every source has. --json prints one list with --count, and else one object on each line.
    """
    following = Client().watch(
        name,
        note=lambda text: print_line(text, aside=True),
        on_gap=lambda gap: print_line(f"warning: {gap}", aside=True),
        **options,
    )
    frames = islice(following, count)
    if as_json:
        _print_frames(frames, as_list=bool(count))
    else:
        for frame in frames:
            print_line(_line(frame))


@click.command()
@click.argument("device")
@click.argument("name")
@source_option
@click.option(
    "--output", type=click.Path(dir_okay=False, path_type=Path), metavar="F.jpg", help="By default DEVICE_NAME.jpg."
)
@click.option("--plain", is_flag=True, help="Save the frame without annotations.")
@json_option
def snapshot(device: str, name: str, source: str | None, output: Path | None, plain: bool, as_json: bool) -> None:
    """Save the latest frame that the workload NAME saw on a device, with its results, zones and lines drawn in."""
    output = output or Path(f"{file_stem(device, name, *filter(None, [source]))}.jpg")
    if output.suffix.lower() not in (".jpg", ".jpeg"):
        raise BadInput(f"--output is {output}, but a snapshot is a JPEG file: end its name in .jpg")
    picture = Client().snapshot(device, name, source=source, annotate=not plain)
    write_durably(output, picture.jpeg)
    if picture.stale:
        print_line(f"warning: {picture.stale}", aside=True)
    if as_json:
        print_json(
            {"picture": str(output.absolute()), "device": device, "stale": picture.stale, **asdict(picture.frame)}
        )
    else:
        print_line(
            f"Saved frame {picture.frame.frame} of {picture.frame.source} as {output}: {_summary(picture.frame)}"
        )


@click.command()
@click.argument("name")
@click.option("--from", "selector", default="all", metavar="SELECTOR", help="Only from these devices.")
@click.option(
    "--output", type=click.Path(file_okay=False, path_type=Path), metavar="DIR", help="By default ./NAME-frames."
)
@click.option("--leave", is_flag=True, help="Do not delete them from the devices.")
@click.option(
    "--format",
    "dataset",
    type=click.Choice(["coco", "yolo", "csv"], case_sensitive=False),
    help="Write a data set of them.",
)
@click.option("--reference", is_flag=True, help="Fetch copies of the reference frames instead, to label them.")
@json_option
def collect(
    name: str, selector: str, output: Path | None, dataset: DatasetFormat | None, as_json: bool, **options: Any
) -> None:
    """Fetch the frames that the workload NAME kept for retraining, each with its results beside it.

    `edgeward source set --keep-below SCORE` makes devices keep them. It also fetches the frames on which the last
    version was rejected, each with both versions' answers. Exits 1 if a device could not be reached.
    """
    client, folder = Client(), output or Path(f"{name}-frames")
    devices = [one.name for one in client.devices(selector) if name in one.workloads]
    if not devices:
        raise NotFound(f'no device that matches "{selector}" serves "{name}": see `edgeward status {name}`')
    saved: list[SavedFrame] = []
    failures = {}
    for device in devices:
        try:
            saved += client.collect(device, name, folder / IMAGES if dataset else folder, **options)
        except EdgewardError as error:
            failures[device] = str(error)
            print_line(f"{device}: {error}", aside=True)
    if dataset:
        write_dataset(client.api, folder, dataset)
    if as_json:
        print_json({"frames": saved, "failures": failures})
    elif saved:
        print_line(f"Saved {len(saved)} {'frame' if len(saved) == 1 else 'frames'} in {folder}.")
    elif options["reference"] and not failures:
        print_line("There is no reference frame yet: see `edgeward source list`.")
    elif not failures:
        print_line(
            f"No frame was kept. `edgeward source set SELECTOR {name} --keep-below 0.5` keeps the doubtful ones."
        )
    if failures:
        raise SystemExit(1)


def _print_frames(frames: Iterator[Watched], *, as_list: bool) -> None:
    """Print JSON Lines, or one list of all that arrived. Errors go to standard error, so the output is only frames."""
    seen = []
    try:
        for frame in frames:
            if as_list:
                seen.append(frame)
            else:
                click.echo(encode(frame))
    except EdgewardError as error:
        print_line(f"error: {error}", aside=True)
        raise SystemExit(error.exit_status) from None
    finally:
        if as_list:
            print_json(seen)


def _line(frame: Watched) -> str:
    moment = datetime.fromtimestamp(min(max(frame.time, 86400), _LAST_SECOND))
    origin = f"{frame.device}{' (simulated)' if frame.simulated else ''}  {frame.source} {frame.file or frame.frame}"
    return f"{moment.time().isoformat('milliseconds')}  {origin}  {frame.workload}:{frame.version}  {_summary(frame)}"


def _summary(frame: FrameResults) -> str:
    if any(one.box for one in frame.results):
        labels = Counter(one.caption for one in frame.results) + Counter(frame.omitted)
        found = [f"{number} {label}" for label, number in labels.items()]
    else:
        found = [f"{one.caption} {one.score:.2f}" for one in frame.results[:3]]
    zones = (f"{zone}: {number}" for zone, number in frame.zones.items())
    lines = (f"{line}: {total.forward} forward, {total.backward} back" for line, total in frame.lines.items())
    marks = {
        "(damaged frame)": frame.damaged,
        "(reused)": frame.reused,
        f"({sum(frame.omitted.values())} results omitted)": frame.omitted,
        f"({frame.thinned} earlier frames not sent)": frame.thinned,
    }
    return "  ".join(
        [", ".join(found) or "nothing", *zones, *lines, *(mark for mark, is_set in marks.items() if is_set)]
    )


@click.group()
def consumer() -> None:
    """Let applications read results over MQTT."""


@consumer.command()
@click.argument("name")
@click.option("--workload", metavar="NAME", help="Only this workload's results; by default all.")
@click.option(
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="The folder for the credentials (default: ./NAME).",
)
@json_option
def create(name: str, workload: str | None, output: Path | None, as_json: bool) -> None:
    """Make read-only credentials for the application NAME, which any MQTT 3.1.1 client can use."""
    access = Client().consumers.create(name, output or Path(name), workload=workload)
    if as_json:
        print_json(access)
        return
    print_line(f"{name} may read {access.topic} and {access.events_topic}.")
    print_line(f"Its credentials are in {Path(access.key).parent}. Try them with:")
    files = ["--cafile", access.ca, "--cert", access.certificate, "--key", access.key]
    print_line(
        "  " + shlex.join(["mosquitto_sub", "-h", access.host, "-p", str(access.port), *files, "-t", access.topic])
    )


@consumer.command("list")
@json_option
def list_consumers(as_json: bool) -> None:
    """List the consumers and their topics."""
    print_records(
        Client().consumers.list(),
        as_json,
        ("name", "reads", "made by", "on"),
        lambda one: (one.name, one.topic, one.created_by, local_time(one.created_at)),
        "There is no consumer yet. Make one with `edgeward consumer create NAME`.",
    )


@consumer.command()
@click.argument("name")
@json_option
def remove(name: str, as_json: bool) -> None:
    """Revoke an application's credentials, and close its connections."""
    removed = Client().consumers.remove(name)
    print_result(removed, as_json, f"{name} is cut off.")


@click.command()
@click.argument("device")
@click.argument("name")
@click.argument("given", metavar="INPUT", type=PATH)
@click.option(
    "--output", type=click.Path(dir_okay=False, path_type=Path), metavar="F.npz", help="Save the raw tensors by name."
)
@json_option
def infer(device: str, name: str, given: Path, output: Path | None, as_json: bool) -> None:
    """Run one input, a picture or a .npy or .npz file, on the workload NAME of one device."""
    answer = Client().infer(device, name, given)
    if output:
        from edgeward_inference.tensor_io import write_tensors

        write_tensors(output, answer.outputs)
    if as_json:
        described = [{"name": one.name, "dtype": one.dtype, "shape": one.shape} for one in answer.tensors]
        keys = ("version", "variant", "latency_ms", "simulated", "results")
        print_json({**{key: getattr(answer, key) for key in keys}, "outputs": described})
        return
    mark = " (simulated)" if answer.simulated else ""
    print_line(f'{name}:{answer.version} as "{answer.variant}" on {device}, in {answer.latency_ms:.3g} ms{mark}')
    if answer.results:
        rows = [
            (one.caption, f"{one.score:.3f}", one.box and " ".join(f"{edge:.0f}" for edge in one.box))
            for one in answer.results
        ]
        print_table(("label", "score", "box"), rows)
    elif answer.has_task:
        print_line("Nothing was found.")
    else:
        _show_tensors(answer)


def _show_tensors(answer: Inference) -> None:
    rows = []
    for name, array in answer.outputs.items():
        values = " ".join(
            f"{one:.5g}" if isinstance(one, float) else str(one) for one in array.flat[:_VALUES_SHOWN].tolist()
        )
        rows.append((name, array.dtype, list(array.shape), values + (" ..." if array.size > _VALUES_SHOWN else "")))
    print_table(("output", "type", "shape", "values"), rows)
