"""Plans sources. One is up to date if its devices have it, and a rule gives it to those that join."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

from msgspec.structs import replace

from edgeward.fleet_file.plan import Plan, PlanStep
from edgeward.fleet_file.planner.fleet_state import (
    ControllerAnswers,
    PlannedDevice,
    PlannedDevices,
    PredictedSources,
    SourceKey,
    covers,
    plain_names,
)
from edgeward.fleet_file.results import Change
from edgeward.fleet_file.schema import FleetSpec, SourceSpec
from edgeward.fleet_file.toml_format import TomlTable, differences, drop_none, settings_keys, shape_tables
from edgeward_protocol.api.fleet_files import MAX_AT_ONCE
from edgeward_protocol.api.sources import SettingsChange, SourceAddition, SourceAdditions, SourceSelection
from edgeward_protocol.errors import TooLarge
from edgeward_protocol.mqtt.sources import MAX_SOURCES, Source, SourceSettings
from edgeward_protocol.source_urls import HIDDEN, redact_source

_NAMES_AT_ONCE = 60
_SHAPES = ("zone ", "line ", "mask ")


def plan_sources(
    plan: Plan,
    wanted: FleetSpec,
    answers: ControllerAnswers,
    members: PlannedDevices,
    holdings: PredictedSources,
    *,
    prune: bool,
) -> None:
    entries = defaultdict[SourceKey, list[SourceSpec]](list)
    for entry in wanted.sources:
        members.require(entry.origin, entry.selector, later=entry.later)
        entries[entry.source.workload, entry.source.name].append(entry)
    given = {
        key: members.divide(f"the source {'/'.join(key)}", [(one.origin, one.selector) for one in own])
        for key, own in entries.items()
    }
    planned = [found for entry in wanted.sources if (found := _plan_one(plan, entry, wanted, answers, holdings, prune))]
    for start in range(0, len(planned), MAX_AT_ONCE):
        changes, additions = zip(*planned[start : start + MAX_AT_ONCE], strict=True)
        plan.steps.append(PlanStep(changes, (SourceAdditions(sources=additions, later=True),)))
    keys_of = defaultdict[str, set[SourceKey]](set)
    for key, names in given.items():
        for name in names:
            keys_of[name].add(key)
    strays, lost = defaultdict[SourceKey, list[PlannedDevice]](list), defaultdict[SourceKey, list[str]](list)
    for member in members.by_name.values():
        held = holdings.of(member).keys()
        if (count := len(held | keys_of[member.name])) > MAX_SOURCES:
            raise TooLarge(f'device "{member.name}" would have {count} sources: the limit is {MAX_SOURCES}')
        for key in held - keys_of[member.name]:
            strays[key].append(member)
        if member.device and member.changes and not member.device.leased_to:
            for key in {(one.workload, one.name) for one in member.device.sources} - held - keys_of[member.name]:
                lost[key].append(member.name)
    for key, losers in sorted(lost.items()):
        plan.add(_removal(key, losers, "its selector no longer matches the new labels"))
    if "source" in wanted.headings:
        _plan_removals(plan, entries, given, strays, members, holdings, prune)


def _plan_one(
    plan: Plan,
    entry: SourceSpec,
    wanted: FleetSpec,
    answers: ControllerAnswers,
    holdings: PredictedSources,
    prune: bool,
) -> tuple[Change, SourceAddition] | None:
    new = _keys(entry.source)
    details, touched, extra, is_new = dict[str, None](), [], defaultdict[str, list[str]](list), True
    for name, found in holdings.under(entry):
        old = _keys(found[0]) if found and found[0].url else {}
        is_new = is_new and not old
        for shape in [key for key in old if key.startswith(_SHAPES) and key not in new]:
            extra[shape] += filter(None, [name])
            if not prune:
                del old[shape]
        lines = _differences(old, new, entry.masked, wanted.has_secrets)
        if found and replace(found[1], url=entry.source.url) in answers.other_urls:
            lines.append("~ the secret in its URL")
        if found and (path := entry.source.settings.sub_stream) and replace(found[1], url=path) in answers.other_urls:
            lines.append("~ the secret in its sub-stream")
        touched += [name] if lines and name else []
        if lines and not (name or old or is_new):
            lines = ["+ it also holds for devices that come to match"]
        details |= dict.fromkeys(lines)
    title = f"{entry.source.workload}/{entry.source.name}"
    for shape, names in () if prune else extra.items():
        plan.keep(f"{shape} of source {title}", names)
    if not details:
        return None
    change = Change(
        action="add" if is_new else "change",
        kind="source",
        name=title,
        selector=entry.selector,
        details=tuple(details),
        devices=tuple(touched),
        loss=f"removes {', '.join(extra)}" if prune and extra else "",
    )
    return change, addition_of(entry, keeps_shapes=bool(extra) and not prune)


def _differences(old: TomlTable, new: TomlTable, masked: dict[str, str], has_secrets: bool) -> list[str]:
    """Where a variable is in plain sight, neither its value nor the one before it is shown."""
    before = dict(old)
    for key in masked.keys() & old.keys():
        pattern = ".*".join(map(re.escape, masked[key].split(HIDDEN)))
        is_same = old[key] == new[key] if has_secrets else re.fullmatch(pattern, old[key])
        before[key] = masked[key] if is_same else HIDDEN
    return differences(before, new | masked)


def addition_of(entry: SourceSpec, *, keeps_shapes: bool = False) -> SourceAddition:
    """Return the request that adds a source and replaces all its earlier settings."""
    source, settings = entry.source, entry.source.settings
    keep = settings.keep
    change = SettingsChange(
        **{key: getattr(settings, key) for key in SourceSettings.__struct_fields__ if key != "keep"},
        **{f"keep_{key}": getattr(keep, key) for key in (keep.__struct_fields__ if keep else ())},
        unset=tuple(
            key for key in SourceSettings.__struct_fields__ if not (keeps_shapes and key in ("zones", "lines", "masks"))
        ),
    )
    return SourceAddition(
        selector=entry.selector,
        workload=source.workload,
        name=source.name,
        url=source.url,
        settings=change,
        origin=entry.origin,
    )


def _keys(source: Source) -> TomlTable:
    source = redact_source(source)
    settings = source.settings
    return drop_none(
        url=source.url,
        **settings_keys(settings),
        **{f"{kind} {name}": table for kind, name, table in shape_tables(settings)},
    )


def _plan_removals(
    plan: Plan,
    entries: dict[SourceKey, list[SourceSpec]],
    given: dict[SourceKey, set[str]],
    strays: dict[SourceKey, list[PlannedDevice]],
    members: PlannedDevices,
    holdings: PredictedSources,
    prune: bool,
) -> None:
    """Plan the removal of sources. A rule that a listed device needs stays, and others leave it by name."""
    stale = defaultdict[SourceKey, list[str]](list)
    for rule in chain(*holdings.general.values(), *(own.values() for own in holdings.named.values())):
        key, matched = (rule.workload, rule.name), members.matching(rule.selector)
        is_named = bool(plain_names(rule.selector))
        if not rule.source or (is_named and (matched or rule.selector in given.get(key, ()))):
            continue
        is_needed = not is_named and any(covers(rule.selector, one.selector) for one in entries.get(key, ()))
        if not is_needed and given.get(key, set()).isdisjoint(one.name for one in matched):
            stale[key].append(rule.selector)
    for key in sorted({*strays, *stale}):
        names = [one.name for one in strays.get(key, ())]
        if not prune:
            plan.keep(f"source {'/'.join(key)}", names)
            continue
        rest = [one.name for one in strays.get(key, ()) if not any(map(one.matches, stale[key]))]
        selectors = [*stale[key], *_in_lists(rest)] if key in entries else ["all"]
        requests = (SourceSelection(selector=one, workload=key[0], source=key[1]) for one in selectors)
        plan.add(_removal(key, names, "stops it"), *requests)


def _removal(key: SourceKey, names: Sequence[str], loss: str) -> Change:
    return Change(action="remove", kind="source", name="/".join(key), devices=tuple(names), loss=loss)


def _in_lists(names: Sequence[str]) -> list[str]:
    return [",".join(names[start : start + _NAMES_AT_ONCE]) for start in range(0, len(names), _NAMES_AT_ONCE)]
