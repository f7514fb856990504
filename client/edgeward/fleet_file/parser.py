"""Parses and validates a fleet file, without a controller."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

from msgspec import Struct
from msgspec.structs import replace

from edgeward.benches import suite_name
from edgeward.cameras.settings import (
    Size,
    parse_certificate,
    parse_crops,
    parse_evidence,
    parse_faults,
    parse_line,
    parse_mask,
    parse_motion,
    parse_pixels,
    parse_region,
    parse_tiles,
    parse_zone,
    resolve_location,
)
from edgeward.deployments.bundles import split_reference
from edgeward.deployments.local_build import BuildOptions
from edgeward.fleet_file import schema
from edgeward.fleet_file.schema import DeploymentSpec, FleetSpec, IntervalsSpec, SourceSpec
from edgeward.fleet_file.toml_format import drop_none
from edgeward_compiler.recipes.bundle_toml import check_keys, convert_table, parse_toml
from edgeward_compiler.recipes.files import Origin
from edgeward_protocol.api.alerts import Kind, RuleChange, Severity, WebhookRequest
from edgeward_protocol.api.deployments import Policy
from edgeward_protocol.api.devices import DeviceChange
from edgeward_protocol.api.lifecycle import MAX_LISTED, ListedDevice
from edgeward_protocol.errors import BadInput, TooLarge, suggest
from edgeward_protocol.hardware_ids import check_mac, check_serial
from edgeward_protocol.mqtt.desired import Results, ShadowPolicy
from edgeward_protocol.mqtt.scenes import Direction
from edgeward_protocol.mqtt.sources import (
    MAX_CERTIFICATE_CHARACTERS,
    MAX_SHAPES,
    MAX_URL_CHARACTERS,
    CountingLine,
    Keep,
    MaskArea,
    Rectangle,
    Source,
    SourceSettings,
    Zone,
)
from edgeward_protocol.names import check_device_name, check_labels, check_word
from edgeward_protocol.quantities import parse_duration, parse_size
from edgeward_protocol.selectors import parse_selector
from edgeward_protocol.source_urls import (
    HIDDEN,
    kind_of,
    path_and_query,
    redact_sub_stream,
    redact_url,
    sub_stream_path,
)

Shape = TypeVar("Shape", Zone, CountingLine, MaskArea)

_MAX_LINE_CHARACTERS = 256

K = TypeVar("K", bound=Struct)
T = TypeVar("T")

MAX_FILE_BYTES = 16_000_000
_MAX_ENTRIES = {"intervals": 500, "deployment": 500, "alert": 100, "webhook": 16}
_PLACEHOLDER = "1"
"""Valid in any part of a URL."""
_WEEK_S = 7 * 86400
_VARIABLE = re.compile(r"\$\$(?=\{)|\$\{(?:([A-Za-z_]\w*)\})?", re.ASCII)


def require_value(text: str, key: str) -> str:
    if not text.strip():
        raise BadInput(f'it needs "{key}"')
    return text


def require_choice(text: str, key: str, choices: object) -> Any:
    if text not in get_args(choices):
        raise BadInput(f'there is no {key} "{text[:80]}"{suggest(text, get_args(choices))}')
    return text


def seconds(given: schema.Amount | None, key: str, least: float, most: float) -> float | None:
    return _amount(given, key, parse_duration, least, most, "seconds")


def _size(given: schema.Amount | None, key: str, least: int) -> int | None:
    size = _amount(given, key, parse_size, least, 2**53, "bytes")
    return None if size is None else int(size)


def _amount(
    given: schema.Amount | None, key: str, parse: Callable[[str], float], least: float, most: float, unit: str
) -> float | None:
    try:
        value = parse(given) if isinstance(given, str) else given
    except BadInput as error:
        raise BadInput(f"{key}: {error}") from None
    if value is not None and not least <= value <= most:
        raise BadInput(f"{key} is {value:g} {unit}: it must be from {least:g} to {most:,.0f}")
    return value


def policy_of(given: schema.DeploymentKeys) -> Policy:
    shadow = drop_none(
        share=given.shadow_share,
        inputs=given.shadow_inputs,
        min_agreement=given.shadow_agreement,
        max_slowdown=given.shadow_slowdown,
        timeout_s=seconds(given.shadow_timeout, "shadow_timeout", 0.1, 7 * 86400),
    )
    for key in ("waves", "window"):
        if len(str(getattr(given, key))) > _MAX_LINE_CHARACTERS:
            raise BadInput(f'"{key}" is too long: the limit is {_MAX_LINE_CHARACTERS} characters')
    return Policy(
        waves=None if given.waves is None else str(given.waves),
        soak_s=seconds(given.soak, "soak", 0, 30 * 86400),
        max_failures=given.max_failures,
        shadow=True if shadow and given.shadow is None else given.shadow,
        shadow_policy=ShadowPolicy(**shadow) if shadow else None,
        window=given.window,
        max_downloads=given.max_downloads,
        max_rate=_size(given.max_rate, "max_rate", 1),
        autotune=given.autotune,
        allow_change=given.allow_change,
        variant=None if given.variant is None else check_word(given.variant, "variant"),
        require_bench=suite_name(given.require_bench) if given.require_bench else None,
        max_error_percent=given.max_error_percent,
        max_p99_ms=given.max_p99_ms,
        max_temperature_c=given.max_temperature,
    )


def settings_of(given: schema.SourceKeys, folder: Path) -> SourceSettings:
    keep = drop_none(
        below=given.keep_below,
        disagreements=given.keep_disagreements,
        quota_bytes=_size(given.keep_quota, "keep_quota", 0),
        every_s=seconds(given.keep_every, "keep_every", 0, 365 * 86400),
    )
    if given.crops_limit and not given.crops:
        raise BadInput('"crops_limit" needs "crops"')
    pixels = None if given.pixels is None else parse_pixels(given.pixels)
    return SourceSettings(
        threshold=given.threshold,
        labels=given.labels,
        zones=_shapes(given.zone, "zone", parse_zone, pixels),
        lines=_shapes(given.line, "line", parse_line, pixels),
        masks=_shapes(given.mask, "mask", parse_mask, pixels),
        blur=given.blur,
        evidence=None if given.evidence is None else parse_evidence(given.evidence),
        **drop_none(evidence_quota_bytes=_size(given.evidence_quota, "evidence_quota", 0)),
        events_only=given.events_only,
        track=given.track,
        ignore_faults=parse_faults(",".join(given.ignore_faults)),
        motion=_motion(given.motion),
        max_fps=given.max_fps,
        detect_every=given.detect_every,
        region=None if given.region is None else _region(given.region, pixels),
        tiles=None if given.tiles is None else parse_tiles(given.tiles),
        loop=given.loop,
        crops=replace(parse_crops(given.crops), **drop_none(limit=given.crops_limit)) if given.crops else None,
        keep=Keep(**keep) if keep else None,
        certificate=None if given.certificate is None else _certificate(given.certificate, folder),
    )


def _motion(given: float | None) -> float | None:
    """Question a bare 1, as the command line does. A file's shares are plain numbers."""
    try:
        return parse_motion("1") if given == 1 else given
    except BadInput as error:
        raise BadInput(f"motion: {error}".replace("as 1% or", "as")) from None


def _region(given: str | list[float], pixels: Size | None) -> Rectangle | Literal["zones"]:
    with _pixels_as_key():
        return parse_region(given if isinstance(given, str) else _plain_numbers(given), pixels)


def _plain_numbers(values: Iterable[float]) -> str:
    return ",".join(f"{abs(value):f}".rstrip("0").rstrip(".") for value in values)


@contextmanager
def _pixels_as_key() -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise BadInput(str(error).replace("--pixels 1920x1080", 'pixels = "1920x1080"')) from None


def _certificate(text: str, folder: Path) -> str:
    """Read a certificate setting that names a file. The controller checks one that is written out."""
    is_written_out = text.startswith("-----BEGIN") and len(text) <= MAX_CERTIFICATE_CHARACTERS
    return text if is_written_out else parse_certificate(text, folder)


def _shapes(
    tables: schema.Tables, kind: str, parse: Callable[[str, Size | None], Shape], pixels: Size | None
) -> tuple[Shape, ...]:
    if len(tables) > MAX_SHAPES:
        raise BadInput(f"it has {len(tables)} {kind}s: the limit is {MAX_SHAPES}")
    shapes = []
    for number, table in enumerate(tables, 1):
        keys = schema.MaskKeys if kind == "mask" else schema.ShapeKeys
        given = convert_table(table, keys, f"{kind} {number}", schema.FLEET)
        if not (given.name and given.points):
            raise BadInput(f'{kind} {number} needs "name" and "points", as in points = [[0.2, 0.1], [0.6, 0.9]]')
        numbers = _plain_numbers(value for point in given.points for value in point)
        with _pixels_as_key():
            shape = parse(f"{check_word(given.name, f'{kind} name')}={numbers}", pixels)
        more = {"blank": given.blank} if isinstance(given, schema.MaskKeys) else {}
        shapes.append(replace(shape, labels=given.labels, **more))
    return tuple(shapes)


@contextmanager
def error_context(origin: str) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise type(error)(f"{origin}: {error}") from None


def read_fleet_file(path: Path, environment: Mapping[str, str] | None) -> FleetSpec:
    """Parse and validate a fleet file. With no `environment`, no variable is read."""
    return _Reader(path, environment).read()


class _Reader:
    """Validates each table of one file."""

    def __init__(self, path: Path, environment: Mapping[str, str] | None) -> None:
        self._path, self._environment = path, environment
        self._document = parse_toml(path, MAX_FILE_BYTES)

    def read(self) -> FleetSpec:
        if not self._document:
            raise BadInput(f"{self._path} describes nothing: `edgeward describe` writes today's fleet as a start")
        check_keys(self._document, schema.FleetKeys, f"{self._path}: the top level", schema.FLEET)
        wanted = FleetSpec(
            devices=self._entries("device", schema.DeviceKeys, _device),
            intervals=self._entries("intervals", schema.IntervalKeys, _intervals),
            deployments=self._entries("deployment", schema.DeploymentKeys, self._deployment),
            sources=self._entries("source", schema.SourceKeys, self._source),
            alerts=self._entries("alert", schema.AlertKeys, _alert),
            webhooks=self._entries("webhook", schema.WebhookKeys, self._webhook),
            headings=frozenset(self._document),
            has_secrets=self._environment is not None,
        )
        for heading, entries in (("alert", wanted.alerts), ("webhook", wanted.webhooks)):
            names = [one.name for one in entries]
            if twice := next((name for name in names if names.count(name) > 1), None):
                raise BadInput(f'{self._path}: {heading} "{twice}" is given twice: keep one')
        return wanted

    def _entries(self, heading: str, kind: type[K], read: Callable[[K, str], T]) -> tuple[T, ...]:
        tables = self._document.get(heading, [])
        if not (isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
            raise BadInput(f"{self._path}: start each {heading} with a heading in double brackets: [[{heading}]]")
        if len(tables) > (most := _MAX_ENTRIES.get(heading, MAX_LISTED)):
            raise TooLarge(f"{self._path} has [[{heading}]] {len(tables):,} times: the limit is {most:,}")
        entries = []
        for number, table in enumerate(tables, 1):
            origin = f"{self._path}: {heading} {number}{_title(table)}"
            # Other checks quote what they refuse, cut short, and the password could no longer be told from the rest.
            strays = [key for key, value in table.items() if key not in ("url", "sub_stream") and "://" in str(value)]
            if strays and heading != "device":
                check_keys(table, kind, origin, schema.FLEET)
                raise BadInput(f'{origin} has a URL under "{strays[0]}": only "url" takes one')
            given = convert_table(table, kind, origin, schema.FLEET)
            with error_context(origin):
                entries.append(read(given, origin))
        return tuple(entries)

    def _deployment(self, given: schema.DeploymentKeys, origin: str) -> DeploymentSpec:
        bundle = require_value(given.bundle, "bundle")
        is_pushed = split_reference(bundle) and not os.path.exists(self._path.parent / bundle)  # noqa: PTH110
        options = BuildOptions(
            given.name,
            given.version,
            given.task,
            None if given.labels is None else self._find(given.labels, "labels"),
            None if given.samples is None else self._find(given.samples, "samples"),
        )
        bundle = bundle if is_pushed else str(self._find(bundle, "bundle"))
        return DeploymentSpec(origin, _selector(given.to), bundle, options, policy_of(given), given.later)

    def _find(self, written: str, key: str) -> Path:
        try:
            return Origin(self._path).find(written, key, may_be_folder=True)
        except BadInput as error:
            raise BadInput(str(error).removeprefix(f"{self._path}: ")) from None

    def _source(self, given: schema.SourceKeys, origin: str) -> SourceSpec:
        if require_value(given.url, "url").startswith("${"):
            raise BadInput('"url" starts with a variable: write it out up to the secret, as rtsp://USER:${NAME}@HOST')
        url = resolve_location(self._expand_variables(given.url), self._path.parent)
        kind_of(url)
        settings, masked = settings_of(given, self._path.parent), {}
        if HIDDEN in (shown := redact_url(_mask_variables(given.url))) and shown != redact_url(url):
            masked["url"] = shown
        if given.sub_stream is not None:
            if given.sub_stream.strip().startswith("${"):
                raise BadInput(
                    '"sub_stream" starts with a variable: write it out up to the secret, as /sub?key=${NAME}'
                )
            path = sub_stream_path(self._expand_variables(given.sub_stream, "sub_stream"), url)
            settings = replace(settings, sub_stream=path)
            written = _mask_variables(given.sub_stream)
            shown = redact_sub_stream(path_and_query(written))
            if HIDDEN in shown and shown != redact_sub_stream(path):
                masked["sub_stream"] = shown
        source = Source(
            name=check_word(given.name, "source name"),
            workload=check_word(require_value(given.workload, "workload"), "workload"),
            url=url,
            settings=settings,
        )
        return SourceSpec(origin, _selector(given.to), source, given.later, masked)

    def _webhook(self, given: schema.WebhookKeys, _origin: str) -> WebhookRequest:
        return WebhookRequest(
            name=check_word(require_value(given.name, "name"), "name"),
            url=self._expand_variables(require_value(given.url, "url")),
            severity=require_choice(given.severity, "severity", Severity),
            group_s=seconds(given.group, "group", 0, 3600) or 0,
        )

    def _expand_variables(self, url: str, key: str = "url") -> str:
        def value_of(found: re.Match[str]) -> str:
            if found[0] == "$$":
                return "$"
            if found[1] is None:
                raise BadInput(
                    f'"{key}" has a "${{" with no variable: write ${{NAME}}, or $${{ for these two characters'
                )
            if self._environment is None:
                return _PLACEHOLDER
            if not (value := self._environment.get(found[1], "").strip("\r\n")):
                raise BadInput(
                    f'"{key}" needs the variable {found[1]}, which is empty or not set: set it, '
                    "or compare all but the secrets with --dry-run --no-secrets"
                )
            return value

        if HIDDEN in url:
            raise BadInput(f'"{key}" has {HIDDEN} in place of a secret: name a variable that holds it, as ${{NAME}}')
        if len(filled := _VARIABLE.sub(value_of, url).strip()) > MAX_URL_CHARACTERS or not filled.isprintable():
            raise BadInput(f'"{key}" must be one line of up to {MAX_URL_CHARACTERS} printable characters')
        return filled


def _mask_variables(text: str) -> str:
    return _VARIABLE.sub(lambda found: HIDDEN if found[1] else "$", text).strip()


def _title(table: dict[str, Any]) -> str:
    name = table.get("name", table.get("bundle"))
    return f' ("{name[:80]}")' if isinstance(name, str) and "://" not in name else ""


def _selector(text: str) -> str:
    if any(term.key == "online" for term in parse_selector(require_value(text, "to")).terms):
        raise BadInput(f'selector "{text}" uses "online", but a file describes what lasts: leave that out')
    return text.strip()


def _device(given: schema.DeviceKeys, origin: str) -> ListedDevice:
    labels = {key: str(value).lower() if isinstance(value, bool) else str(value) for key, value in given.labels.items()}
    return ListedDevice(
        name=check_device_name(require_value(given.name, "name")),
        serial=check_serial(given.serial) if given.serial else None,
        mac=check_mac(given.mac) if given.mac else None,
        labels=check_labels(labels),
        origin=origin,
    )


def _intervals(given: schema.IntervalKeys, origin: str) -> IntervalsSpec:
    keep_alive_s = seconds(given.keep_alive, "keep_alive", 2, 65535)
    change = DeviceChange(
        selector=_selector(given.to),
        heartbeat_s=seconds(given.heartbeat, "heartbeat", 0.1, _WEEK_S),
        telemetry_s=seconds(given.telemetry, "telemetry", 0.1, _WEEK_S),
        keep_alive_s=None if keep_alive_s is None else round(keep_alive_s),
        offline_s=seconds(given.offline, "offline", 0.1, _WEEK_S),
        results=_results(given.results),
        metered=given.metered,
    )
    if replace(change, selector="") == DeviceChange(selector=""):
        raise BadInput("it sets nothing: give heartbeat, telemetry, keep_alive, offline, results or metered")
    return IntervalsSpec(origin, change)


def _results(given: schema.Amount | None) -> Results | None:
    if given in ("all", "none"):
        return "all" if given == "all" else "none"
    try:
        return seconds(given, "results", 0.1, _WEEK_S)
    except BadInput as error:
        raise BadInput(f'{error}; or "all", or "none"') from None


def _alert(given: schema.AlertKeys, _origin: str) -> RuleChange:
    return RuleChange(
        name=check_word(require_value(given.name, "name"), "name"),
        kind=None if given.kind is None else require_choice(given.kind, "kind", Kind),
        selector=given.to,
        workload=given.workload,
        threshold=given.threshold,
        clear=given.clear,
        hold_s=seconds(given.hold, "hold", 0, 30 * 86400),
        clear_hold_s=seconds(given.clear_hold, "clear_hold", 0, 30 * 86400),
        severity=None if given.severity is None else require_choice(given.severity, "severity", Severity),
        enabled=given.enabled,
        zone=given.zone,
        line=given.line,
        label=given.label,
        direction=require_choice(given.direction, "direction", Direction) if given.direction else None,
        above=given.above,
        below=given.below,
        during=given.during,
    )
