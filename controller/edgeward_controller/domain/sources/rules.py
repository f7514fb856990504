"""Source rules. Each add, set and remove is stored as a rule, and a device's sources result from applying the rules
that match it in order.

So one that joins or is relabelled later gets just what it would have had all along.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import chain
from typing import Any, TypeVar

from msgspec.structs import asdict, replace
from sqlalchemy import func, inspect, or_, select
from sqlalchemy.orm import Session

from edgeward_controller.domain.sources.tables import SourceAction, SourceRuleRow
from edgeward_controller.store.scopes import parse_stored
from edgeward_controller.store.tables import DeviceRow
from edgeward_protocol.api.fleet_files import SourceRule
from edgeward_protocol.api.sources import SettingsChange, shapes_by_kind
from edgeward_protocol.errors import BadInput, suggest
from edgeward_protocol.mqtt.sources import (
    PIN_PREFIX,
    UNCHECKED,
    CountingLine,
    Keep,
    MaskArea,
    Source,
    SourceSettings,
    Zone,
)
from edgeward_protocol.selectors import Facts, Selector
from edgeward_protocol.source_urls import address_of, redact_sub_stream, sub_stream_path

Shape = TypeVar("Shape", Zone, CountingLine, MaskArea)

MIN_REGION_SIDE = 0.01

_DEFAULTS = asdict(SourceSettings())
_CERTIFICATE = re.compile(
    rf"{UNCHECKED}|{PIN_PREFIX}[0-9a-f]{{64}}|(-----BEGIN CERTIFICATE-----[\w\s+/=]+-----END CERTIFICATE-----\s*)+",
    re.A,
)


def apply_settings(settings: SourceSettings, change: SettingsChange) -> SourceSettings:
    settings = replace(settings, **{key: _DEFAULTS[key] for key in change.unset if key in _DEFAULTS})
    given = _values(change)
    keep = {key.removeprefix("keep_"): given.pop(key) for key in list(given) if key.startswith("keep_")}
    return replace(
        settings,
        **given,
        keep=replace(settings.keep or Keep(), **keep) if keep else settings.keep,
        zones=_merged(settings.zones, change.zones, "zone", change.unset),
        lines=_merged(settings.lines, change.lines, "line", change.unset),
        masks=_merged(settings.masks, change.masks, "mask", change.unset),
    )


def touched_keys(change: SettingsChange) -> set[str]:
    """Return the keys that a change sets or unsets. A later change that touches them all replaces it."""
    shapes = (f"{kind}:{name}" for kind, names in _shape_names(change).items() for name in names)
    return {*_values(change), *shapes, *(f"unset {key}" for key in change.unset)}


def check_change(change: SettingsChange, workload: str, present: list[SourceSettings]) -> None:
    known = set(_DEFAULTS)
    for settings in present:
        known |= touched_keys(SettingsChange(zones=settings.zones, lines=settings.lines, masks=settings.masks))
    for key in change.unset:
        if key not in known:
            raise BadInput(f'there is no "{key}" to unset{suggest(key, known)}')
    for kind, names in _shape_names(change).items():
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise BadInput(f'two {kind}s are called "{twice}": give each a name of its own')
    for line in change.lines:
        if line.start == line.end:
            raise BadInput(f'line "{line.name}" starts where it ends, so nothing can cross it')
    for mask in change.masks:
        if mask.blank and mask.labels:
            raise BadInput(f'mask "{mask.name}" is blanked, which holds for every class: leave its labels out')
    if change.certificate is not None and not _CERTIFICATE.fullmatch(change.certificate):
        raise BadInput(
            f'"certificate" must be certificates in PEM and no key, {PIN_PREFIX} with 64 lower-case hex digits, '
            f"or {UNCHECKED}"
        )
    if change.crops and change.crops.workload == workload:
        raise BadInput(f'"{workload}" cannot run on its own crops: name the workload that finds the objects')
    _check_view(change)


def _check_view(change: SettingsChange) -> None:
    if isinstance(change.region, tuple):
        left, top, right, bottom = change.region
        if round(min(right - left, bottom - top), 6) < MIN_REGION_SIDE:
            raise BadInput(
                f"the region is empty, or under {MIN_REGION_SIDE:.0%} of the frame's width or height: "
                "give its left, top, right and bottom, as in 0.2,0.1,0.6,0.9"
            )
    if change.tiles == (1, 1):
        raise BadInput("1x1 tiles are the whole frame: give more, as in 2x2, or leave tiles out (--unset tiles)")


def with_sub_stream_path(change: SettingsChange, urls: Iterable[str]) -> SettingsChange:
    """Return a change whose sub-stream is a path, once it is known to suit each of the sources' `urls`."""
    if change.sub_stream is None:
        return change
    (path,) = {sub_stream_path(change.sub_stream, url) for url in set(urls)}
    return replace(change, sub_stream=path)


def check_new_url(source: Source, url: str, change: SettingsChange) -> None:
    """Refuse a URL that would take the secret of a source's sub-stream to another host."""
    path = source.settings.sub_stream
    is_kept = change.sub_stream is None and "sub_stream" not in change.unset
    if path and is_kept and redact_sub_stream(path) != path and address_of(url) != address_of(source.url):
        raise BadInput(
            f'the sub-stream of source "{source.name}" holds a secret for its present address: '
            "give --sub-stream again with the new URL, or `source set --unset sub-stream`"
        )


def contradiction(source: Source) -> str:
    """Return what in a source's settings cannot work together, with the fix, or else nothing."""
    settings = source.settings
    if settings.region == "zones" and not (settings.zones or settings.lines):
        return 'has the region "zones", but no zone or line: draw one, or leave the region out (--unset region)'
    if settings.sub_stream and address_of(source.url) is None:
        return "has a sub-stream, but is no network camera: leave that out (--unset sub-stream)"
    return ""


def _shape_names(change: SettingsChange) -> dict[str, list[str]]:
    return {kind: [one.name for one in own] for kind, own in shapes_by_kind(change).items()}


def _values(change: SettingsChange) -> dict[str, Any]:
    fields = asdict(change).items()
    return {
        key: value for key, value in fields if value is not None and key not in ("zones", "lines", "masks", "unset")
    }


def _merged(old: tuple[Shape, ...], new: tuple[Shape, ...], kind: str, unset: tuple[str, ...]) -> tuple[Shape, ...]:
    by_name: dict[str, Shape] = {one.name: one for one in old if f"{kind}:{one.name}" not in unset}
    by_name.update((one.name, one) for one in new)
    return tuple(by_name.values())


MAX_GENERAL_RULES = 500
"""Those that are not for one named device: each is tried on every device."""


def rule_targets(text: str) -> list[tuple[str | None, str]]:
    """Return the device name and selector of each rule to make. Plain names get one each, found by index."""
    selector = parse_stored(text)
    if any(term.key == "online" for term in selector.terms):
        raise BadInput(f'selector "{text}" uses "online", but a source lasts: leave that out')
    names = [value for term in selector.names for value in term.values]
    if names and not selector.terms and "*" not in "".join(names):
        return [(name, name) for name in dict.fromkeys(names)]
    return [(None, text)]


def resolve(rules: Iterable[SourceRuleRow]) -> tuple[Source, ...]:
    """Apply rules in order, and return the sources that result."""
    found: dict[tuple[str, str], Source] = {}
    for rule in sorted(rules, key=lambda rule: rule.id):
        key = rule.workload, rule.name
        if rule.action == SourceAction.REMOVE:
            found.pop(key, None)
        elif rule.action == SourceAction.ADD or key in found:
            source = found.get(key) or Source(workload=rule.workload, name=rule.name, url="")
            found[key] = replace(
                source, url=rule.url or source.url, settings=apply_settings(source.settings, rule.settings)
            )
    return tuple(found.values())


def rules_by_selector(db: Session, only: Collection[str] | None = None) -> list[SourceRule]:
    """Return the net rule for each selector and source, oldest first. They still hold their passwords."""
    query = select(SourceRuleRow).order_by(SourceRuleRow.id)
    grouped: dict[tuple[str, str, str], list[SourceRuleRow]] = {}
    for rule in db.scalars(query if only is None else query.where(SourceRuleRow.selector.in_(only))):
        key = rule.selector, rule.workload, rule.name
        grouped[key] = [*grouped.pop(key, ()), rule]
    return [
        SourceRule(selector=selector, workload=workload, name=name, source=next(iter(resolve(own)), None))
        for (selector, workload, name), own in grouped.items()
    ]


class SourceRules:
    """The stored source rules, loaded for one transaction."""

    def __init__(self, db: Session, only: str | None = None) -> None:
        """With `only`, just the rules that can match the device of that name are read."""
        self._db = db
        self._last_id = db.scalar(select(func.max(SourceRuleRow.id))) or 0
        self._by_device: dict[str | None, list[SourceRuleRow]] = defaultdict(list)
        self._facts: dict[DeviceRow, Facts] = {}
        query = select(SourceRuleRow)
        if only:
            query = query.where(or_(SourceRuleRow.device.is_(None), SourceRuleRow.device == only))
        for rule in db.scalars(query):
            self._by_device[rule.device].append(rule)

    def all(self) -> list[SourceRuleRow]:
        return list(chain.from_iterable(self._by_device.values()))

    def matching(self, device: DeviceRow) -> list[SourceRuleRow]:
        general = (rule for rule in self._by_device[None] if self.matches(rule.selector, device))
        return [*general, *self._by_device[device.name]]

    def matches(self, selector: str, device: DeviceRow) -> bool:
        if device not in self._facts:
            self._facts[device] = device.facts
        return parse_stored(selector).matches(self._facts[device])

    def near(self, device: str | None, workload: str) -> list[SourceRuleRow]:
        """Return the workload's rules that may share a device with a rule for `device`, or with a general one."""
        rules = self.all() if device is None else [*self._by_device[None], *self._by_device[device]]
        return sorted((rule for rule in rules if rule.workload == workload), key=lambda rule: rule.id)

    def append(self, new: SourceRuleRow, matched: set[str]) -> None:
        """Add a rule and drop those that it makes void, so that rules do not pile up and no old password stays."""
        earlier = [rule for rule in self.near(new.device, new.workload) if rule.name == new.name]
        left = []
        for rule in earlier:
            covered = covers(new.selector, rule) or rule.device in matched
            if covered and _voids(new, rule, is_last=rule is earlier[-1]):
                self._by_device[rule.device].remove(rule)
                (self._db.expunge if inspect(rule).pending else self._db.delete)(rule)
                continue
            if covered and rule.url and new.url:
                rule.url = new.url
            if covered and rule.settings.sub_stream and (new.settings.sub_stream or "sub_stream" in new.settings.unset):
                rule.settings = replace(rule.settings, sub_stream=new.settings.sub_stream)
            left.append(rule)
        if any(rule.action == SourceAction.ADD for rule in (*left, new)):
            if (
                new.device is None
                and len(self._by_device[None]) >= MAX_GENERAL_RULES
                and new.action != SourceAction.REMOVE
            ):
                raise BadInput(
                    f"{MAX_GENERAL_RULES} sources and settings are given by labels or patterns, which is the limit: "
                    "select single devices by their names"
                )
            new.id = self._last_id = self._last_id + 1
            self._by_device[new.device].append(new)
            self._db.add(new)


def covers(selector: str, rule: SourceRuleRow) -> bool:
    """Return whether a selector matches every device that the rule ever will."""
    return parse_stored(selector) in (Selector(), parse_stored(rule.selector))


def _voids(new: SourceRuleRow, old: SourceRuleRow, *, is_last: bool) -> bool:
    starts_afresh = new.action == SourceAction.ADD and set(SourceSettings.__struct_fields__) <= set(new.settings.unset)
    if new.action == SourceAction.REMOVE or starts_afresh:
        return True
    if old.action == SourceAction.ADD:
        replaceable = is_last and new.action == SourceAction.ADD and old.device == new.device
    else:
        replaceable = old.action == SourceAction.SET and (new.url is not None or old.url is None)
    return replaceable and touched_keys(old.settings) <= touched_keys(new.settings)
