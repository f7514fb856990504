"""Exports a fleet as a fleet file that gives each device what it has now."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count

from edgeward.fleet_file.planner.fleet_state import (
    LiveFleet,
    PlannedDevice,
    PlannedDevices,
    PredictedSources,
    WorkloadState,
    covers,
    plain_names,
)
from edgeward.fleet_file.toml_format import (
    TomlTable,
    drop_none,
    duration,
    hardware_keys,
    interval_keys,
    policy_keys,
    rule_keys,
    settings_keys,
    shape_tables,
    toml_key,
    toml_value,
)
from edgeward_protocol.api.deployments import Action, Policy
from edgeward_protocol.mqtt.desired import Intervals
from edgeward_protocol.mqtt.sources import Source
from edgeward_protocol.selectors import MAX_SELECTOR_CHARACTERS, selector_of_ids
from edgeward_protocol.source_urls import HIDDEN

TomlEntry = tuple[str, TomlTable]


class _Variables:
    """Allocates unique names for the environment variables that replace secrets."""

    def __init__(self) -> None:
        self.names: dict[str, None] = {}

    def new(self, *words: str) -> str:
        stem = re.sub(r"[^A-Z0-9]+", "_", "_".join(words).upper()).strip("_")[:64]
        name = next(name for n in count(1) if (name := stem if n == 1 else f"{stem}_{n}") not in self.names)
        self.names[name] = None
        return f"${{{name}}}"

    def in_place_of_secrets(self, redacted: str, *words: str) -> str:
        return re.sub(re.escape(HIDDEN), lambda _: self.new(*words), redacted.replace("${", "$${"))


def describe(live: LiveFleet) -> str:
    present = [one for one in live.devices if one.standing in ("enrolled", "awaited")]
    members = PlannedDevices(
        PlannedDevice(one.name, one.labels, one if one.standing == "enrolled" else None) for one in present
    )
    variables = _Variables()
    entries: list[TomlEntry] = []
    for device in present:
        hardware = hardware_keys(device.hardware_ids if device.standing == "awaited" else ())
        entries.append(("device", drop_none(name=device.name, **hardware, labels=device.labels or None)))
    entries += _intervals(members)
    for name, workload in live.workloads.items():
        entries += _deployments(name, workload, members)
    entries += _sources(PredictedSources(live, members), members, variables)
    entries += [("alert", {"name": one.name, **rule_keys(one)}) for one in live.rules if one not in live.default_rules]
    for one in live.webhooks or ():
        url = variables.new("webhook", one.name, "url")
        entries.append(
            ("webhook", drop_none(name=one.name, url=url, severity=one.severity, group=duration(one.group_s)))
        )
    lines = ["# A fleet, for `edgeward apply`."]
    lines += ["# Its webhooks are left out: only an admin sees them."] if live.webhooks is None else []
    lines += ["# It needs these variables:", *(f"#   {name}" for name in variables.names)] if variables.names else []
    lines += [] if entries else ["device = []"]
    for heading, table in entries:
        lines += ["", f"[[{heading}]]", *(f"{toml_key(key)} = {toml_value(value)}" for key, value in table.items())]
    return "\n".join(lines) + "\n"


def _intervals(members: PlannedDevices) -> Iterator[TomlEntry]:
    groups = defaultdict[Intervals, list[PlannedDevice]](list)
    for member, device in members.enrolled("all"):
        groups[device.intervals].append(member)
    for intervals, own in groups.items():
        if intervals != Intervals():
            selector = "all" if len(groups) == 1 else _exact_selector("all", own, members)
            yield "intervals", {"to": selector, **interval_keys(intervals)}


def _deployments(name: str, workload: WorkloadState, members: PlannedDevices) -> Iterator[TomlEntry]:
    """Describe a workload's deployments, with each device under the newest that matches it."""
    left = [member for member, _ in members.enrolled("all") if member.name in workload.targets]
    for entry in reversed(workload.history):
        if entry.action is not Action.DEPLOY:
            continue
        by_version = defaultdict[str, list[PlannedDevice]](list)
        for member in (one for one in left if one.matches(entry.selector)):
            by_version[workload.targets[member.name]].append(member)
        for version, own in by_version.items():
            policy = policy_keys(workload.policies.get(entry.deployment, Policy()))
            yield (
                "deployment",
                {"bundle": f"{name}:{version}", "to": _exact_selector(entry.selector, own, members), **policy},
            )
        left = [one for one in left if not one.matches(entry.selector)]
    for version in sorted({workload.targets[one.name] for one in left}):
        own = [one for one in left if workload.targets[one.name] == version]
        yield "deployment", {"bundle": f"{name}:{version}", "to": _exact_selector("all", own, members)}


def _sources(holdings: PredictedSources, members: PlannedDevices, variables: _Variables) -> Iterator[TomlEntry]:
    """Describe the sources: by a label rule where a device has just what that gives, and otherwise by name."""
    left = {
        (member, key): found[0] for member in members.by_name.values() for key, found in holdings.of(member).items()
    }
    for key, rules in holdings.general.items():
        for place, rule in reversed(list(enumerate(rules))):
            if rule.source is None or any(covers(later.selector, rule.selector) for later in rules[place + 1 :]):
                continue
            matched = members.matching(rule.selector)
            own = [one for one in matched if left.get((one, key)) == rule.source]
            if own or not matched:
                selector = _exact_selector(rule.selector, own, members, awaited=True)
                yield from _source(rule.source, selector, variables, later=not matched)
                for member in members.matching(selector):
                    del left[member, key]
    for (member, _), source in left.items():
        if source.url:
            yield from _source(source, member.name, variables, later=False)
    for name, own_rules in holdings.named.items():
        for rule in own_rules.values():
            if rule.source and name not in members.by_name:
                yield from _source(rule.source, name, variables, later=True)


def _source(source: Source, selector: str, variables: _Variables, *, later: bool) -> Iterator[TomlEntry]:
    words = ("password", *plain_names(selector)[:1], source.workload, source.name)
    url = variables.in_place_of_secrets(source.url, *words)
    keys = drop_none(name=source.name, workload=source.workload, to=selector, later=later or None, url=url)
    keys |= settings_keys(source.settings)
    if path := source.settings.sub_stream:
        keys["sub_stream"] = variables.in_place_of_secrets(path, *words, "sub")
    yield "source", keys
    yield from ((f"source.{kind}", {"name": name, **table}) for kind, name, table in shape_tables(source.settings))


def _exact_selector(
    selector: str, own: Sequence[PlannedDevice], members: PlannedDevices, *, awaited: bool = False
) -> str:
    """The selector with terms added, so that it matches just these. An awaited device has no workload to tell by."""
    names = {one.name for one in own}
    others = [one.name for one in members.matching(selector) if one.name not in names and (awaited or one.device)]
    if not others:
        return selector
    term = f"name!={'|'.join(others)}" if len(others) < len(own) else f"name={'|'.join(sorted(names))}"
    rest = "" if selector == "all" else f"{selector},"
    if len(rest + term) <= MAX_SELECTOR_CHARACTERS:
        return rest + term
    ids = selector_of_ids([one.device.id for one in own if one.device])
    return ids if selector == "all" or selector.startswith("id=") else f"{ids},{selector}"
