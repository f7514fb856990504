"""The planner's input: the live fleet, and its devices and sources as they will be under the file's labels."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from msgspec.structs import replace

from edgeward.fleet_file.schema import FleetSpec, SourceSpec
from edgeward_protocol.api.alerts import Rule, Webhook
from edgeward_protocol.api.deployments import HistoryEntry, Policy
from edgeward_protocol.api.devices import Device
from edgeward_protocol.api.fleet_files import HeldUrl, SourceRule
from edgeward_protocol.api.lifecycle import Imported
from edgeward_protocol.errors import BadInput, NotFound, suggest
from edgeward_protocol.mqtt.sources import Source
from edgeward_protocol.selectors import Facts, device_facts, parse_selector
from edgeward_protocol.source_urls import redact_sub_stream, redact_url

_parse_cached = lru_cache(maxsize=65536)(parse_selector)

SourceKey = tuple[str, str]
"""A workload, and the name of its source."""


@dataclass(frozen=True)
class WorkloadState:
    """A workload's history and targets on the controller."""

    history: Sequence[HistoryEntry] = ()
    targets: Mapping[str, str] = field(default_factory=dict)
    """The version that each device should run, by its name."""
    policies: Mapping[int, Policy] = field(default_factory=dict)
    """Of the last deployment to each selector."""


@dataclass(frozen=True)
class BundleRef:
    """A bundle that the file names."""

    name: str
    version: str
    is_pushed: bool = True


@dataclass(frozen=True)
class LiveFleet:
    """The fleet as the controller has it now."""

    devices: Sequence[Device] = ()
    workloads: Mapping[str, WorkloadState] = field(default_factory=dict)
    source_rules: Sequence[SourceRule] = ()
    rules: Sequence[Rule] = ()
    default_rules: Sequence[Rule] = ()
    webhooks: Sequence[Webhook] | None = ()
    """None if they were not asked for."""


@dataclass(frozen=True)
class ControllerAnswers:
    """The controller's answers about the file. Each sequence is in the order of the file's entries."""

    imported: Sequence[Imported] = ()
    bundles: Sequence[BundleRef] = ()
    rules: Sequence[Rule] = ()
    other_urls: frozenset[HeldUrl] = field(default=frozenset(), repr=False)
    """Those of the file that look like the stored one, and differ in a secret."""


@dataclass(frozen=True, eq=False)
class PlannedDevice:
    """A device with the name and labels that the file gives it, which are what its selectors refer to."""

    name: str
    labels: Mapping[str, str]
    device: Device | None
    """As it is now; None for one that is awaited."""

    @cached_property
    def facts(self) -> Facts:
        if self.device is None:
            return {key: [value] for key, value in {**self.labels, "name": self.name}.items()}
        return device_facts(self.device.id, self.name, self.device.online, self.labels, self.device.capabilities)

    @cached_property
    def _facts_now(self) -> Facts:
        return PlannedDevice(self.device.name, self.device.labels, self.device).facts if self.device else {}

    @property
    def changes(self) -> bool:
        return self.device is not None and (self.device.name, self.device.labels) != (self.name, self.labels)

    def matches(self, selector: str) -> bool:
        return _parse_cached(selector).matches(self.facts)

    def crosses(self, selector: str) -> bool:
        """Whether its new name or labels take it into or out of that selector."""
        return self.changes and self.matches(selector) != _parse_cached(selector).matches(self._facts_now)


class PlannedDevices:
    """All devices as they will be after the file is applied, searchable by selector."""

    def __init__(self, members: Iterable[PlannedDevice]) -> None:
        self.by_name = {one.name: one for one in sorted(members, key=lambda one: one.name)}
        self._matching: dict[str, list[PlannedDevice]] = {}

    def matching(self, selector: str) -> list[PlannedDevice]:
        """Return the matching devices, awaited ones included. Plain names are looked up, for speed."""
        if selector not in self._matching:
            names = plain_names(selector)
            self._matching[selector] = (
                [self.by_name[name] for name in names if name in self.by_name]
                if names
                else [one for one in self.by_name.values() if one.matches(selector)]
            )
        return self._matching[selector]

    def enrolled(self, selector: str) -> list[tuple[PlannedDevice, Device]]:
        return [(one, one.device) for one in self.matching(selector) if one.device]

    def require(self, origin: str, selector: str, *, later: bool) -> None:
        """Refuse a selector that matches nothing, which is most often a typing error."""
        missing = [name for name in plain_names(selector) if name not in self.by_name]
        if later or (self.matching(selector) and not missing):
            return
        hint = suggest(missing[0], self.by_name) if missing else self._hint(selector)
        what = f'there is no device "{missing[0]}"' if missing else f'selector "{selector}" matches no device'
        raise NotFound(f"{origin}: {what}{hint or '.'} (later = true keeps it for devices that are yet to come)")

    def _hint(self, selector: str) -> str:
        for term in _parse_cached(selector).terms:
            known = [one.facts for one in self.by_name.values()]
            if not (values := {value for facts in known for value in facts.get(term.key, ())}):
                return suggest(term.key, {key for facts in known for key in facts})
            if term.relation == "=" and not any(map(term.holds, known)):
                return suggest(term.values[0], values)
        return ""

    def divide(self, what: str, entries: Sequence[tuple[str, str]]) -> set[str]:
        """The names that the entries match, each given as its origin and selector. No two may share a device."""
        owners: dict[str, str] = {}
        for origin, selector in entries:
            for name in plain_names(selector) or [one.name for one in self.matching(selector)] or [selector]:
                if owners.setdefault(name, origin) != origin:
                    raise BadInput(
                        f'{origin} gives {what} to "{name}", and so does {owners[name].rpartition(": ")[2]}: '
                        f"let one selector leave it out, as with name!={name}"
                    )
        return set(owners)


def plain_names(selector: str) -> list[str]:
    """Return the names if the selector is only a list of names, and otherwise nothing."""
    found = _parse_cached(selector)
    names = [value for term in found.names for value in term.values]
    return [] if found.terms or "*" in "".join(names) else list(dict.fromkeys(names))


def covers(wide: str, narrow: str) -> bool:
    """Whether `wide` matches every device that `narrow` ever will, as far as their terms tell."""
    outer, inner = _parse_cached(wide), _parse_cached(narrow)
    named = not outer.names or (bool(inner.names) and set(inner.names) <= set(outer.names))
    return named and set(outer.terms) <= set(inner.terms)


class PredictedSources:
    """Predicts each device's sources from the stored rules, once the file's labels apply. URLs are redacted."""

    def __init__(self, live: LiveFleet, members: PlannedDevices) -> None:
        self._members = members
        self.general = defaultdict[SourceKey, list[SourceRule]](list)
        self.named = defaultdict[str, dict[SourceKey, SourceRule]](dict)
        self._places: dict[SourceRule, int] = {}
        self._held: dict[PlannedDevice, dict[SourceKey, tuple[Source, HeldUrl]]] = {}
        # A rule for a name follows its device to a new one.
        renamed = {one.device.name: one.name for one in members.by_name.values() if one.device}
        for place, stored in enumerate(live.source_rules):
            rule = replace(stored, selector=renamed.get(stored.selector, stored.selector))
            self._places[rule] = place
            if plain_names(rule.selector):
                self.named[rule.selector][rule.workload, rule.name] = rule
            else:
                self.general[rule.workload, rule.name].append(rule)

    def of(self, member: PlannedDevice) -> dict[SourceKey, tuple[Source, HeldUrl]]:
        """Return a device's sources, each with the query for its stored URL. An empty URL cannot be predicted."""
        if member not in self._held:
            self._held[member] = self._predict(member)
        return self._held[member]

    def _predict(self, member: PlannedDevice) -> dict[SourceKey, tuple[Source, HeldUrl]]:
        device = member.device
        found = {}
        for one in device.sources if device else ():
            source = Source(workload=one.workload, name=one.name, url=one.url, settings=one.settings)
            found[one.workload, one.name] = source, _url_query(source, device=device.id if device else None)
        # A leased device has the borrower's sources, and is given what the rules say when it comes back.
        if is_away := device is None or device.leased_to is not None:
            found = {}
        own = self.named.get(member.name, {})
        for key in {*self.general, *own} if is_away or member.changes else ():
            general = self.general.get(key, [])
            if is_away or any(member.crosses(rule.selector) for rule in general):
                found.pop(key, None)
                rules = [*(rule for rule in general if member.matches(rule.selector)), *filter(None, [own.get(key)])]
                if any(rule.source for rule in rules):
                    found[key] = _source_from_rule(max(rules, key=self._places.__getitem__))
        return found

    def under(self, entry: SourceSpec) -> Iterator[tuple[str | None, tuple[Source, HeldUrl] | None]]:
        """What each device of the entry has, by name, and under None what one that joins later would get."""
        key = entry.source.workload, entry.source.name
        for member in self._members.matching(entry.selector):
            yield member.name, self.of(member).get(key)
        names = plain_names(entry.selector)
        for name in names:
            if name not in self._members.by_name:
                rule = self.named.get(name, {}).get(key)
                yield None, _source_from_rule(rule) if rule else None
        if not names:
            rules = [rule for rule in self.general.get(key, ()) if covers(rule.selector, entry.selector)]
            yield None, _source_from_rule(rules[-1]) if rules else None


def _source_from_rule(rule: SourceRule) -> tuple[Source, HeldUrl]:
    source = rule.source or Source(workload=rule.workload, name=rule.name, url="")
    return source, _url_query(source, selector=rule.selector)


def _url_query(source: Source, *, device: str | None = None, selector: str | None = None) -> HeldUrl:
    return HeldUrl(name=source.name, url=source.url, workload=source.workload, device=device, selector=selector)


def secret_url_queries(wanted: FleetSpec, holdings: PredictedSources) -> Iterator[HeldUrl]:
    """Where only the controller can tell whether the file's URL is the stored one."""
    for entry in wanted.sources:
        if (seen := redact_url(entry.source.url)) != entry.source.url:
            held = (found[1] for _, found in holdings.under(entry) if found)
            yield from (replace(one, url=entry.source.url) for one in held if one.url == seen)
        if (path := entry.source.settings.sub_stream) and (seen := redact_sub_stream(path)) != path:
            sources = (found for _, found in holdings.under(entry) if found)
            yield from (replace(query, url=path) for source, query in sources if source.settings.sub_stream == seen)
