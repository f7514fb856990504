"""Formats the protocol's values as the keys and TOML of a fleet file, for diffs and for export."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from edgeward_protocol.api.alerts import SCENE_FIELDS, Rule
from edgeward_protocol.api.deployments import Policy
from edgeward_protocol.api.sources import shapes_by_kind
from edgeward_protocol.mqtt.desired import Intervals
from edgeward_protocol.mqtt.sources import CountingLine, MaskArea, SourceSettings, Zone

TomlTable = dict[str, Any]
"""Keys with a value of None are left out."""

_SHOWN_CHARACTERS = 200
_MAC = re.compile(r"[0-9a-f]{2}(:[0-9a-f]{2}){5}")


def drop_none(**values: Any) -> TomlTable:
    return {key: value for key, value in values.items() if value is not None}


def duration(seconds: float | None) -> str | float | None:
    if seconds is None or seconds != int(seconds):
        return seconds
    units = (("d", 86400), ("h", 3600), ("m", 60))
    unit, size = next((one for one in units if seconds and seconds % one[1] == 0), ("s", 1))
    return f"{int(seconds) // size}{unit}"


def hardware_keys(numbers: Iterable[str]) -> TomlTable:
    return {"mac" if _MAC.fullmatch(number) else "serial": number for number in numbers}


def interval_keys(intervals: Intervals) -> TomlTable:
    return drop_none(
        metered=intervals.metered,
        heartbeat=duration(intervals.heartbeat_s),
        telemetry=duration(intervals.telemetry_s),
        keep_alive=duration(intervals.keep_alive_s),
        offline=duration(intervals.offline_s),
        results=intervals.results if isinstance(intervals.results, str) else duration(intervals.results),
    )


def policy_keys(policy: Policy) -> TomlTable:
    shadow = policy.shadow_policy
    return drop_none(
        waves=policy.waves,
        soak=duration(policy.soak_s),
        max_failures=policy.max_failures,
        max_error_percent=policy.max_error_percent,
        max_p99_ms=policy.max_p99_ms,
        max_temperature=policy.max_temperature_c,
        shadow=bool(policy.shadow) if shadow else policy.shadow,
        shadow_share=shadow and shadow.share,
        shadow_inputs=shadow and shadow.inputs,
        shadow_agreement=shadow and shadow.min_agreement,
        shadow_slowdown=shadow and shadow.max_slowdown,
        shadow_timeout=shadow and duration(shadow.timeout_s),
        window=policy.window,
        max_downloads=policy.max_downloads,
        max_rate=policy.max_rate,
        autotune=policy.autotune,
        variant=policy.variant,
        require_bench=policy.require_bench or None,
    )


def settings_keys(settings: SourceSettings) -> TomlTable:
    """Return a source's settings as keys, without its zones, lines and masks."""
    crops, keep, quota_bytes = settings.crops, settings.keep, settings.evidence_quota_bytes
    return drop_none(
        certificate=settings.certificate,
        threshold=settings.threshold,
        labels=settings.labels or None,
        track=settings.track or None,
        motion=settings.motion,
        max_fps=settings.max_fps,
        detect_every=settings.detect_every,
        region=settings.region,
        tiles=settings.tiles and "{}x{}".format(*settings.tiles),
        sub_stream=settings.sub_stream,
        loop=settings.loop or None,
        crops=crops and f"{crops.workload}:{','.join(crops.labels)}".removesuffix(":"),
        crops_limit=crops and crops.limit,
        keep_below=keep and keep.below,
        keep_disagreements=keep and keep.disagreements,
        keep_quota=keep and keep.quota_bytes,
        keep_every=keep and duration(keep.every_s),
        ignore_faults=settings.ignore_faults or None,
        blur=settings.blur or None,
        evidence=settings.evidence,
        evidence_quota=None if quota_bytes == SourceSettings().evidence_quota_bytes else quota_bytes,
        events_only=settings.events_only or None,
    )


def shape_tables(settings: SourceSettings) -> list[tuple[str, str, TomlTable]]:
    """Return the kind, name and other keys of each of a source's zones, lines and masks."""
    return [(kind, one.name, _shape_keys(one)) for kind, own in shapes_by_kind(settings).items() for one in own]


def _shape_keys(shape: Zone | CountingLine | MaskArea) -> TomlTable:
    points = (shape.start, shape.end) if isinstance(shape, CountingLine) else shape.points
    return drop_none(
        points=[[round(x, 6), round(y, 6)] for x, y in points],
        labels=shape.labels or None,
        blank=(isinstance(shape, MaskArea) and shape.blank) or None,
    )


def rule_keys(rule: Rule) -> TomlTable:
    return drop_none(
        kind=rule.kind,
        to=rule.selector,
        workload=rule.workload,
        **{key: getattr(rule, key) for key in SCENE_FIELDS},
        threshold=rule.threshold,
        clear=rule.clear,
        hold=duration(rule.hold_s),
        clear_hold=duration(rule.clear_hold_s),
        severity=rule.severity,
        enabled=rule.enabled,
    )


def toml_value(value: object) -> str:
    """Format a value as TOML."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{toml_key(key)} = {toml_value(inner)}" for key, inner in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(toml_value, value))}]"
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")


def toml_key(key: str) -> str:
    return key if key.replace("_", "").replace("-", "").isalnum() and key.isascii() else toml_value(key)


def differences(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    """A line for each key that differs."""

    def brief(value: object) -> str:
        text = toml_value(value)
        return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."

    lines = []
    for key in {**new, **old}:
        if key not in old:
            lines.append(f"+ {key} = {brief(new[key])}")
        elif key not in new:
            lines.append(f"- {key} = {brief(old[key])}")
        elif old[key] != new[key]:
            lines.append(f"~ {key} = {brief(old[key])} -> {brief(new[key])}")
    return lines
