"""`edgeward source`."""

import sys
import time
from pathlib import Path
from typing import Any

import click

from edgeward.cameras import settings
from edgeward.cameras.capacity import fullness, summarise_capacity
from edgeward.cameras.settings import parse_certificate
from edgeward.client import Client
from edgeward.commands.options import PATH, combine_options, duration_option, parse_with
from edgeward.commands.output import explain_empty, mark_simulated, print_records, print_result
from edgeward.commands.tuning_report import print_tuning
from edgeward_protocol.api.capacity import Capacity
from edgeward_protocol.api.sources import FrameCounts, SettingsChange, SourceStatus
from edgeward_protocol.errors import BadInput, EdgewardError
from edgeward_protocol.mqtt.sources import SourceSettings
from edgeward_protocol.quantities import format_duration, parse_size
from edgeward_protocol.serving.tuning import MAX_SECONDS
from edgeward_system.commandline import json_option, print_json, print_line

_SHAPE = "NAME=X,Y,X,Y[:LABELS]"

later_option = click.option("--later", is_flag=True, help="Accept a selector that matches no device yet.")


class _UrlCommand(click.Command):
    """Click would quote the spare arguments, which are the rest of a password that the shell split at a space."""

    allow_extra_args = True

    def invoke(self, context: click.Context) -> Any:
        if context.args:
            raise click.UsageError("there are too many arguments: put quotes around a URL that has a space", context)
        return super().invoke(context)


def _setting(flag: str, metavar: str, parse: Any, help: str, *name: str) -> Any:
    return click.option(flag, *name, metavar=metavar, callback=parse_with(parse), help=help)


settings_options = combine_options(
    _setting("--threshold", "SCORE", settings.parse_fraction, "The minimum score, overriding the bundle's."),
    _setting("--labels", "A,B", settings.parse_list, "Report only these classes."),
    click.option("--zone", "zones", multiple=True, metavar=_SHAPE, help="Count objects in a rectangle or polygon."),
    click.option("--line", "lines", multiple=True, metavar=_SHAPE, help="Count objects that cross it, each way."),
    click.option("--ignore-area", "ignored", multiple=True, metavar=_SHAPE, help="A mask: drop the results in it."),
    click.option(
        "--blank-area", "blanked", multiple=True, metavar="NAME=X,Y,X,Y", help="A mask that is also black in pictures."
    ),
    _setting("--blur", "A,B", settings.parse_list, "Blur these classes in pictures that leave the device."),
    _setting("--evidence", "picture|clip", settings.parse_evidence, "Keep that on the device for each scene event."),
    _setting("--evidence-quota", "SIZE", parse_size, "Disk space for evidence (500MB).", "evidence_quota_bytes"),
    click.option("--events-only/--no-events-only", default=None, help="Send scene events, but no frame's results."),
    _setting("--pixels", "WxH", settings.parse_pixels, "Points are pixels of this size, not shares from 0 to 1."),
    click.option("--track/--no-track", default=None, help="Give each object an id that persists across frames."),
    _setting("--motion", "SHARE", settings.parse_motion, "Skip frames in which less has changed, for up to 2 s."),
    _setting("--max-fps", "N", settings.parse_rate, "The maximum frames a second."),
    _setting(
        "--detect-every", "N", settings.parse_detect_every, "Run the model on one of N frames, and track between."
    ),
    click.option("--region", metavar="X,Y,X,Y|zones", help="Look only at this rectangle, or around zones and lines."),
    _setting("--tiles", "COLUMNSxROWS", settings.parse_tiles, "Also look at the frame in tiles, for small objects."),
    click.option("--sub-stream", metavar="PATH|URL", help="Detect on this smaller stream; - reads standard input."),
    click.option("--loop/--no-loop", default=None, help="Play a file or folder again at its end."),
    _setting("--crops", "WORKLOAD[:LABELS]", settings.parse_crops, "Run on what that workload finds in this camera."),
    _setting("--keep-below", "SCORE", settings.parse_fraction, "Keep frames with a result below this, to collect."),
    click.option(
        "--keep-disagreements/--no-keep-disagreements", default=None, help="Keep frames on which a shadow differs."
    ),
    _setting("--keep-quota", "SIZE", parse_size, "Disk space for kept frames (100MB).", "keep_quota_bytes"),
    duration_option("--keep-every", "keep_every_s", "The minimum time between kept frames (1s)."),
    _setting("--ignore-faults", "A,B", settings.parse_faults, "Of dark, covered, blurred, frozen and moved."),
    _setting("--certificate", "FILE|sha256:HEX|unchecked", parse_certificate, "The CA or pin of a camera with TLS."),
)


@click.group()
def source() -> None:
    """Feed workloads from cameras, video files and picture folders."""


@source.command(cls=_UrlCommand)
@click.argument("selector")
@click.argument("workload", metavar="NAME")
@click.argument("url")
@click.option("--name", metavar="SOURCE", help="By default the file's name, or camera, camera-2 and so on.")
@later_option
@settings_options
@json_option
def add(selector: str, workload: str, url: str, name: str | None, later: bool, as_json: bool, **given: Any) -> None:
    """Feed the workload NAME from URL, on every device that matches SELECTOR now or later.

    URL is rtsp://USER:PASSWORD@HOST/PATH, the same with rtsps, rtmp, rtmps, or http or https for MJPEG, /dev/videoN,
    or a video file or picture folder on the device. With -, it is read from standard input, which keeps a password
    out of the shell's history. With --sub-stream - too, that is the second line.
    """
    url, change, client = _url(url), _change(given), Client()
    added = client.sources.add(selector, workload, url, name=name, settings=change, later=later)
    _show_added(client, added, as_json)


@source.command("set", cls=_UrlCommand)
@click.argument("selector")
@click.argument("workload", metavar="NAME")
@click.argument("which", metavar="[SOURCE]", required=False)
@click.option("--url", help="Another address or password; - reads it from standard input.")
@settings_options
@click.option("--accept-view", is_flag=True, help="Take what a moved camera sees now as its usual view.")
@click.option("--unset", multiple=True, metavar="SETTING", help="Back to its default: threshold, zones, zone:door...")
@json_option
def set_source(selector: str, workload: str, which: str | None, url: str | None, as_json: bool, **given: Any) -> None:
    """Change the sources of the workload NAME, or just SOURCE. It needs no new bundle, and survives updates."""
    url, change = url and _url(url), _change(given)
    if url is None and change == SettingsChange():
        raise click.UsageError("give a setting to change, such as --threshold 0.5")
    _show(Client().sources.set(selector, workload, which, url=url, settings=change), as_json)


@source.command(cls=_UrlCommand)
@click.argument("selector")
@click.argument("workload", metavar="NAME")
@click.argument("which", metavar="[SOURCE]", required=False)
@json_option
def remove(selector: str, workload: str, which: str | None, as_json: bool) -> None:
    """Remove all sources from the workload NAME, or just SOURCE, which is a name or URL."""
    removed = Client().sources.remove(selector, workload, which)
    lines = [f"Removed {one.name} ({one.url}) from {one.workload} on {one.device}." for one in removed]
    print_result(removed, as_json, *(lines or ["Removed it. No device had it yet."]))


@source.command("list")
@click.argument("selector", default="all")
@click.option("--workload", metavar="NAME", help="Only this workload's.")
@duration_option("--last", "seconds", "The period in which frames are counted (1m).", "1m")
@json_option
def list_sources(selector: str, workload: str | None, seconds: float, as_json: bool) -> None:
    """List sources with their states, settings and recent frames, and without their passwords.

    Frames that are reused, skipped or still were spared on purpose. Only dropped ones show an overload.
    """
    found = Client().sources.list(selector, workload=workload, seconds=seconds)
    _show(found, as_json, "No source was found. Add one with `edgeward source add SELECTOR NAME URL`.")


@source.command()
@click.argument("selector", default="all")
@json_option
def capacity(selector: str, as_json: bool) -> None:
    """Estimate whether each device can carry its live cameras. The fullest come first."""

    def row(one: Capacity) -> tuple[object, ...]:
        name = mark_simulated(one.device, one.simulated)
        return name, one.verdict, one.reason, "; ".join(one.advice), "; ".join(one.assumptions)

    client = Client()
    found = sorted(client.sources.capacity(selector), key=fullness, reverse=True)
    empty = "" if found else explain_empty(client, selector, "No device has a live camera.")
    print_records(found, as_json, ("device", "verdict", "reason", "ways out", "assumed"), row, empty)


@source.command(cls=_UrlCommand)
@click.argument("selector")
@click.argument("workload", metavar="NAME")
@click.argument("which", metavar="[SOURCE]", required=False)
@duration_option("--for", "seconds", "Record the camera for this long (2m), or use this much of a file; up to 1h.")
@click.option("--footage", metavar="FILE", help="A video of this camera on the device, in place of a recording.")
@click.option("--sub-stream", metavar="PATH|URL", help="Try this smaller stream too; - reads standard input.")
@click.option(
    "--max-loss",
    metavar="SHARE",
    default="0",
    callback=parse_with(settings.parse_fraction),
    help="Accept this share of missed or extra events (0%).",
)
@click.option("--apply", is_flag=True, help="Give the source the best settings.")
@json_option
def tune(selector: str, workload: str, which: str | None, as_json: bool, **given: Any) -> None:
    """Find the cheapest settings with which a source gives the counts of every frame.

    The device records the camera, counts that at full rate, and tries frame rates, motion gates, detection intervals,
    streams and variants on it. The source goes on running, and changes only with --apply. It exits 1 if the footage has
    too few events to tell. SELECTOR must match one device that has the source.
    """
    if given["seconds"] is not None and not 0 < given["seconds"] <= MAX_SECONDS:
        raise BadInput(f"--for must be above 0, and at most {format_duration(MAX_SECONDS)}")
    given["sub_stream"] = given["sub_stream"] and _url(given["sub_stream"])
    tuning = Client().sources.tune(
        selector, workload, which, **given, on_step=lambda step: print_line(step, aside=True)
    )
    print_json(tuning) if as_json else print_tuning(tuning, workload, given["sub_stream"], is_applied=given["apply"])
    if tuning.best is None:
        sys.exit(EdgewardError.exit_status)


@source.command("import")
@click.argument("file", type=PATH)
@later_option
@json_option
def import_sources(file: Path, later: bool, as_json: bool) -> None:
    """Add every row of a CSV file, or none.

    It needs the columns device (a selector), workload and url. It may have name, user, password, threshold, labels,
    zones, lines, ignore_areas, blank_areas, pixels, blur, evidence, evidence_quota, events_only, track, motion,
    max_fps, detect_every, region, tiles, sub_stream, loop, crops, keep_below, ignore_faults and certificate.
    """
    client = Client()
    _show_added(client, client.sources.import_csv(file, later=later), as_json)


def _url(text: str) -> str:
    if text != "-":
        return text
    try:
        return sys.stdin.buffer.readline(8192).decode("utf-8-sig")
    except UnicodeError:
        raise BadInput("the URL on standard input is not UTF-8 text") from None


def _change(given: dict[str, Any]) -> SettingsChange:
    pixels = given.pop("pixels")
    given["zones"] = tuple(settings.parse_zone(text, pixels) for text in given["zones"])
    given["lines"] = tuple(settings.parse_line(text, pixels) for text in given["lines"])
    given["masks"] = tuple(settings.parse_mask(text, pixels) for text in given.pop("ignored"))
    given["masks"] += tuple(settings.parse_mask(text, pixels, blank=True) for text in given.pop("blanked"))
    given["region"] = None if given["region"] is None else settings.parse_region(given["region"], pixels)
    if given["sub_stream"] is not None:
        given["sub_stream"] = _url(given["sub_stream"]).strip()
        if not given["sub_stream"]:
            raise BadInput("--sub-stream is empty: give a path such as /stream2, or --unset sub-stream")
    unset = (key if ":" in key else key.replace("-", "_") for key in given.get("unset", ()))
    given["unset"] = tuple("evidence_quota_bytes" if key == "evidence_quota" else key for key in unset)
    given["view_accepted_at"] = time.time() if given.pop("accept_view", False) else None
    return SettingsChange(**given)


def _show_added(client: Client, added: list[SourceStatus], as_json: bool) -> None:
    _show(added, as_json)
    for workload in sorted({one.workload for one in added} - set(client.workloads())):
        print_line(f'"{workload}" is not deployed yet. Its sources start when it is.', aside=True)


def _show(found: list[SourceStatus], as_json: bool, empty: str = "") -> None:
    def row(one: SourceStatus) -> tuple[object, ...]:
        size = one.size and f"{one.size[0]}x{one.size[1]}"
        counts = (getattr(one.recent, key) if one.recent else None for key in counted)
        head = one.device, one.workload, one.name, one.state, size
        return *head, *counts, one.url, _format_settings(one.settings), one.reason

    counted = FrameCounts.__struct_fields__
    titles = ("device", "workload", "source", "state", "size", *counted, "url", "settings", "reason")
    print_records(found, as_json, titles, row, empty)
    for line in summarise_capacity(one.capacity for one in found):
        print_line(line, aside=True)


def _format_settings(chosen: SourceSettings) -> str:
    words = [
        f"{key.replace('_', '-')}={value:g}"
        for key in ("threshold", "motion", "max_fps", "detect_every")
        if (value := getattr(chosen, key)) is not None
    ]
    if region := chosen.region:
        words.append(f"region={region if isinstance(region, str) else ','.join(f'{side:g}' for side in region)}")
    words += ["tiles={}x{}".format(*chosen.tiles)] if chosen.tiles else []
    words += [f"sub-stream={chosen.sub_stream}"] if chosen.sub_stream else []
    words += [f"labels={','.join(chosen.labels)}"] if chosen.labels else []
    words += [*(f"zone:{one.name}" for one in chosen.zones), *(f"line:{one.name}" for one in chosen.lines)]
    words += [f"mask:{one.name}{'(blank)' if one.blank else ''}" for one in chosen.masks]
    words += [f"blur={','.join(chosen.blur)}"] if chosen.blur else []
    words += [f"evidence={chosen.evidence}"] if chosen.evidence else []
    words += ["events-only"] if chosen.events_only else []
    words += [f"crops={chosen.crops.workload}"] if chosen.crops else []
    words += [f"ignore-faults={','.join(chosen.ignore_faults)}"] if chosen.ignore_faults else []
    if chosen.certificate:
        words.append(f"certificate={'CA' if chosen.certificate.startswith('-') else chosen.certificate[:15]}")
    return " ".join(words + [key for key in ("track", "loop", "keep") if getattr(chosen, key)])
