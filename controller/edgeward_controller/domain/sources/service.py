"""Adds, changes and removes sources within the caller's scope, and applies the rules to each device."""

import re
from collections.abc import Sequence
from itertools import chain, count
from pathlib import PureWindowsPath
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import select, update
from sqlalchemy.orm import Session

from edgeward_controller.domain.sources.rules import (
    SourceRules,
    check_change,
    check_new_url,
    contradiction,
    covers,
    resolve,
    rule_targets,
    touched_keys,
    with_sub_stream_path,
)
from edgeward_controller.domain.sources.serializers import describe_sources, describe_unmatched
from edgeward_controller.domain.sources.tables import SourceAction, SourceRuleRow
from edgeward_controller.store.devices import find_device, require_entries, select_devices
from edgeward_controller.store.locks import Lock, lock
from edgeward_controller.store.scopes import SCOPE, DeviceSelector, narrowed
from edgeward_controller.store.tables import DeviceRow
from edgeward_controller.store.unit_of_work import UnitOfWork
from edgeward_protocol.api.sources import (
    SettingsChange,
    SourceAddition,
    SourceAdditions,
    SourceChange,
    SourceSelection,
    SourceStatus,
)
from edgeward_protocol.errors import BadInput, NotFound, suggest
from edgeward_protocol.mqtt.sources import MAX_SOURCES, Source
from edgeward_protocol.mqtt.topics import MAX_MESSAGE_BYTES
from edgeward_protocol.quantities import format_bytes
from edgeward_protocol.source_urls import SourceKind, camera_identity, kind_of, path_of, redact_url, sources_that_hide
from edgeward_protocol.wire import decode, encode

MAX_SOURCES_BYTES = MAX_MESSAGE_BYTES * 3 // 4
"""The rest of a desired state needs room too."""


def assign(uow: UnitOfWork, device: DeviceRow, rules: SourceRules, *, asked: bool) -> None:
    """Apply the rules to a device. `asked` says that an operator named it, which overrides a restore's hold."""
    if device.loan:  # It is given what the rules say when its lease ends.
        return
    sources = resolve(rules.matching(device))
    if sources == (device.sources or ()) and not (asked and device.sources_withheld):
        return
    check_fit(device, sources)
    same = {(one.workload, one.name, one.url) for one in device.sources or ()}
    same &= {(one.workload, one.name, one.url) for one in sources}
    keys = {(workload, name) for workload, name, _ in same}
    device.source_runs = tuple(run for run in device.source_runs or () if (run.workload, run.source) in keys)
    replace_sources(device, sources)
    device.sources_withheld = False
    uow.new_generation(device)


def replace_sources(device: DeviceRow, sources: tuple[Source, ...]) -> None:
    """Give a device its sources, and forget what it measured of streams that it will no longer decode."""

    def streams(some: Sequence[Source]) -> set[tuple[str, str, str, str | None]]:
        return {(one.workload, one.name, camera_identity(one.url), one.settings.sub_stream) for one in some}

    if any(one.decode_ms is not None for one in device.source_reports or ()):
        kept = {key[:2] for key in streams(device.sources or ()) & streams(sources)}
        device.source_reports = tuple(
            one if (one.workload, one.name) in kept else replace(one, fps=None, decode_ms=None)
            for one in device.source_reports or ()
        )
    device.sources = sources


def reconcile_sources(uow: UnitOfWork, devices: Sequence[DeviceRow]) -> None:
    """Apply the rules to new or changed devices. One that a rule no longer matches loses that source."""
    lock(uow.db, Lock.RULES, shared=True)
    rules = SourceRules(uow.db, devices[0].name if len(devices) == 1 else None)
    for device in devices:
        try:
            assign(uow, device, rules, asked=False)
        except BadInput as error:
            uow.record("source", f"keeps the sources that it had: {error}", device=device)


def follow_rename(uow: UnitOfWork, old: str, new: str) -> None:
    uow.db.execute(update(SourceRuleRow).filter_by(device=old).values(device=new, selector=new))


def check_fit(device: DeviceRow, sources: tuple[Source, ...]) -> None:
    """Refuse sources for which the device would refuse its whole desired state."""
    if len(sources) > MAX_SOURCES:
        raise BadInput(f'device "{device.name}" would have {len(sources)} sources: the limit is {MAX_SOURCES}')
    for source in sources:
        decode(encode(source), Source, f'source "{source.name}" of device "{device.name}"')
    if (size := len(encode(sources))) > MAX_SOURCES_BYTES:
        raise BadInput(
            f'the sources of device "{device.name}" would take {format_bytes(size)}, and the limit is '
            f"{format_bytes(MAX_SOURCES_BYTES)}: draw the zones with fewer points"
        )


class RuleTarget(Struct, frozen=True):
    """What one rule is for, and the devices that it matches now."""

    device: str | None
    selector: str
    matched: Sequence[DeviceRow]


class SourceEditor:
    """Adds, changes and removes sources. Each method returns the sources that it touched."""

    def __init__(self, uow: UnitOfWork, by: str, selector: str = "all") -> None:
        """If all changes are for one `selector`, the rest of the fleet is not read."""
        lock(uow.db, Lock.RULES)
        (only, _), *more = rule_targets(selector)
        only = None if more else only
        self._uow, self._by = uow, by
        self._rules = SourceRules(uow.db, only)
        named = select(DeviceRow).filter_by(name=only)
        devices = uow.db.scalars(named).all() if only else select_devices(uow.db, DeviceSelector(selector))
        self._devices = {device.name: device for device in devices}
        self._touched: dict[DeviceRow, set[tuple[str, str]]] = {}
        self._unmatched: list[SourceRuleRow] = []

    def add(self, request: SourceAdditions) -> list[SourceStatus]:
        origins: dict[tuple[str, str, str], str] = {}
        for addition in request.sources:
            try:
                for key in self._add(addition, later=request.later):
                    if origins.setdefault(key, addition.origin) != addition.origin:
                        raise BadInput(f'source "{key[2]}" of "{key[0]}" is given already, in {origins[key]}')
            except BadInput as error:
                raise type(error)(f"{addition.origin}: {error}" if addition.origin else str(error)) from None
        self._assign()
        self._check_results()
        return self._describe()

    def change(self, request: SourceChange) -> list[SourceStatus]:
        if request.url is not None:
            check_url(request.url)
        found = self._find(request)
        check_change(request.settings, request.workload, [one.settings for _, own in found for one in own])
        what = ", ".join(sorted(touched_keys(request.settings) | ({"the URL"} if request.url else set())))
        for subject, sources in found:
            names = sorted({one.name for one in sources})
            if request.url and len(names) > 1:
                raise BadInput(f"a URL is for one source: name one of {', '.join(names)}")
            for source in sources:
                check_new_url(source, request.url or source.url, request.settings)
            settings = with_sub_stream_path(request.settings, (request.url or one.url for one in sources))
            for name in names:
                self._append(subject, SourceAction.SET, request.workload, name, request.url, settings)
                self._record(subject, request.workload, f"changed {what or 'nothing'} of source {name}")
        self._assign()
        self._check_results()
        return self._describe()

    def remove(self, request: SourceSelection) -> list[SourceStatus]:
        for subject, sources in self._find(request):
            for name in sorted({one.name for one in sources}):
                self._append(subject, SourceAction.REMOVE, request.workload, name, None, SettingsChange())
                self._record(subject, request.workload, f"removed source {name}")
        removed = self._describe()
        self._assign()
        return removed

    def _add(self, addition: SourceAddition, *, later: bool) -> list[tuple[str, str, str]]:
        check_url(addition.url)
        check_change(addition.settings, addition.workload, [])
        settings = with_sub_stream_path(addition.settings, [addition.url])
        added = []
        for subject in self._subjects(addition.selector):
            if not (subject.matched or later):
                try:
                    require_entries(self._uow.db, DeviceSelector(subject.selector))
                except NotFound as error:
                    raise NotFound(f"{error} (--later keeps the source for devices that are yet to come)") from None
            name = addition.name or _name_for(addition.url, self._rules.near(subject.device, addition.workload))
            for source in chain.from_iterable(one.sources or () for one in subject.matched):
                if (source.workload, source.name) == (addition.workload, name):
                    check_new_url(source, addition.url, settings)
            self._append(subject, SourceAction.ADD, addition.workload, name, addition.url, settings)
            self._record(subject, addition.workload, f"added source {name}, {redact_url(addition.url)},")
            added.append((subject.selector, addition.workload, name))
        return added

    def _subjects(self, text: str) -> list[RuleTarget]:
        return [
            RuleTarget(name, selector, [self._devices[name]] if name in self._devices else [])
            if name
            else RuleTarget(None, text, [one for one in self._devices.values() if self._rules.matches(text, one)])
            for name, selector in rule_targets(text)
        ]

    def _find(self, request: SourceSelection) -> list[tuple[RuleTarget, list[Source]]]:
        found = []
        for subject in self._subjects(request.selector):
            covered = [rule for rule in self._rules.all() if covers(subject.selector, rule)]
            present = [*chain.from_iterable(one.sources or () for one in subject.matched)]
            present += [one for rule in covered for one in resolve([rule])] if subject.device is None else []
            present += resolve(covered)
            if not present and not subject.matched:
                require_entries(self._uow.db, DeviceSelector(subject.selector))
            found.append((subject, _choose(present, request, subject.selector)))
        return found

    def _append(
        self, subject: RuleTarget, action: str, workload: str, name: str, url: str | None, settings: SettingsChange
    ) -> None:
        rule = SourceRuleRow(
            device=subject.device,
            selector=subject.selector,
            action=action,
            workload=workload,
            name=name,
            url=url,
            settings=settings,
        )
        self._rules.append(rule, {device.name for device in subject.matched})
        for device in subject.matched:
            self._touched.setdefault(device, set()).add((workload, name))
        if not subject.matched and action == SourceAction.ADD:
            self._unmatched.append(rule)

    def _record(self, subject: RuleTarget, workload: str, what: str) -> None:
        device = self._devices.get(subject.device or "")
        self._uow.record("source", f"{self._by}: {what} on {subject.selector}", device=device, workload=workload)

    def _assign(self) -> None:
        for device in self._touched:
            assign(self._uow, device, self._rules, asked=True)

    def _check_results(self) -> None:
        """Refuse settings that contradict each other, and a clip that could not be masked.

        Where rules combine to that later, `source list` points the first out, and the device keeps pictures.
        """
        groups = [(device.name, device.sources or (), keys) for device, keys in self._touched.items()]
        groups += [(rule.selector, resolve([rule]), {(rule.workload, rule.name)}) for rule in self._unmatched]
        for where, sources, touched in groups:
            for source in sources:
                if (source.workload, source.name) in touched and (fault := contradiction(source)):
                    raise BadInput(f'source "{source.name}" of "{source.workload}" on "{where}" {fault}')
            for source in (one for one in sources if one.settings.evidence == "clip"):
                hiding = sources_that_hide(source, sources)
                if hiding and any((one.workload, one.name) in touched for one in (source, *hiding)):
                    raise BadInput(
                        f'source "{source.name}" of "{source.workload}" would keep clips of a camera that is blanked '
                        "or blurred, and a clip cannot be masked: give it --evidence picture"
                    )

    def _describe(self) -> list[SourceStatus]:
        described = [
            one
            for device, keys in self._touched.items()
            for one in describe_sources(device)
            if (one.workload, one.name) in keys
        ]
        return described + describe_unmatched(self._unmatched)


def check_url(url: str) -> None:
    if kind_of(url) is SourceKind.STREAM:
        host = re.split("[/?]", redact_url(url).partition("://")[2].rpartition("@")[2])[0]
        # What stands for a port here is often the start of a password, so it is not repeated.
        if not re.fullmatch(r"(\[[^]]+\]|[^\s:]+)(:\d{1,5})?", host):
            raise BadInput("the camera's host or port is not valid: write rtsp://USER:***@HOST:PORT/PATH, in quotes")


def _name_for(url: str, near: Sequence[SourceRuleRow]) -> str:
    """Choose a source's name. The same camera keeps its name, also with a new password."""
    cameras = {(rule.name, camera_identity(rule.url) == camera_identity(url)) for rule in near if rule.url}
    if own := sorted(name for name, is_same in cameras if is_same and (name, False) not in cameras):
        return own[0]
    file = "" if kind_of(url) is SourceKind.STREAM else PureWindowsPath(path_of(url)).stem
    stem = re.sub(r"[^A-Za-z0-9._]+", "-", file).strip("-._")[:56] or "camera"
    taken = {rule.name for rule in near}
    return next(name for name in chain([stem], (f"{stem}-{n}" for n in count(2))) if name not in taken)


def _choose(present: list[Source], request: SourceSelection, selector: str) -> list[Source]:
    own = [one for one in present if one.workload == request.workload]
    if not own:
        hint = suggest(request.workload, {one.workload for one in present}) or ": see `edgeward source list`"
        raise NotFound(f'workload "{request.workload}" has no source on "{selector}"{hint}')
    if request.source is None:
        return own
    if named := [one for one in own if one.name == request.source]:
        return named
    wanted = redact_url(request.source)
    chosen = [
        one
        for one in own
        if camera_identity(request.source) in (camera_identity(one.url), PureWindowsPath(one.url).name)
    ]
    if not chosen:
        hint = suggest(wanted, {one.name for one in own})
        raise NotFound(f'workload "{request.workload}" has no source "{wanted}" on "{selector}"{hint}')
    names = {one.name for one in chosen}
    if sum(one.name in names for one in own) > len(chosen):
        raise BadInput(f'"{wanted}" shares its name with other cameras on "{selector}": select only its devices')
    return chosen


T = TypeVar("T", SourceAddition, SourceChange, SourceSelection)


def confine_to_scope(db: Session, request: T) -> T:
    """Narrow a request to the caller's scope. A rule for a name outlives its device, which must exist in scope."""
    if SCOPE.get() is None:
        return request
    names = [name for name, _ in rule_targets(request.selector) if name]
    if not names:
        return replace(request, selector=narrowed(DeviceSelector(request.selector)))
    return replace(request, selector=",".join(find_device(db, name).name for name in names))
