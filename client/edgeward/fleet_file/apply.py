"""Applies a fleet file: reads the live fleet, has the controller check the file, and executes the plan."""

import dataclasses
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar, get_args

from msgspec.structs import replace

from edgeward.base_client import BaseClient
from edgeward.deployments.local_build import BuildOptions, Release
from edgeward.deployments.wait import DeploymentFailed, Waiting, wait_for
from edgeward.fleet_file.parser import error_context, read_fleet_file
from edgeward.fleet_file.plan import Plan, PlanRequest, Push, Removal
from edgeward.fleet_file.planner.deployments import effective_deployment
from edgeward.fleet_file.planner.fleet_state import BundleRef, ControllerAnswers, LiveFleet, WorkloadState
from edgeward.fleet_file.planner.main import make_plan, urls_to_compare
from edgeward.fleet_file.planner.sources import addition_of
from edgeward.fleet_file.results import Applied, ApplyFailed
from edgeward.fleet_file.schema import FleetSpec
from edgeward_bundles.manifest import parse_manifest
from edgeward_protocol.api.alerts import SCENE, Kind, Rule, RuleChange, WebhookRequest
from edgeward_protocol.api.capacity import Capacity
from edgeward_protocol.api.deployments import Action, DeployRequest, PreviewRequest, Status
from edgeward_protocol.api.devices import DeviceChange
from edgeward_protocol.api.fleet_files import MAX_AT_ONCE, Draft, HeldUrls, SourceRule
from edgeward_protocol.api.lifecycle import DeviceImport, Imported
from edgeward_protocol.api.sources import SourceAdditions, SourceSelection, SourceStatus
from edgeward_protocol.errors import BadInput, Conflict, EdgewardError, Forbidden, NotFound
from edgeward_protocol.selectors import selector_of_ids

T = TypeVar("T")

Listener = Callable[[Applied], object]


def read_live_fleet(client: BaseClient, *, webhooks: bool) -> LiveFleet:
    defaults = Draft(rules=tuple(RuleChange(name=kind) for kind in get_args(Kind) if kind != SCENE))
    return LiveFleet(
        devices=client.devices(),
        workloads={name: _workload(client, name) for name in client.workloads()},
        source_rules=client.api.get(list[SourceRule], "sources", "rules"),
        rules=client.alerts.rules(),
        default_rules=client.api.post(list[Rule], defaults, "drafts"),
        webhooks=client.webhooks() if webhooks else None,
    )


def _workload(client: BaseClient, name: str) -> WorkloadState:
    history, status = client.history(name), client.status(name)
    latest = {one.selector: one.deployment for one in history if one.action is Action.DEPLOY and status.devices}
    rollouts = {
        number: (status if number == status.deployment else client.status(name, deployment=number)).rollout
        for number in latest.values()
    }
    return WorkloadState(
        history,
        {one.name: one.target for one in status.devices if one.target},
        {number: rollout.policy for number, rollout in rollouts.items() if rollout},
    )


def validate_entries(client: BaseClient, wanted: FleetSpec, live: LiveFleet, file: str) -> ControllerAnswers:
    """Have the controller validate the file's entries. These checks are quick, so they precede the builds."""
    for part in _batches(wanted.sources):
        client.api.post(list[Rule], Draft(sources=tuple(map(addition_of, part))), "drafts")
    with error_context(file), _flags_as_keys():
        draft = Draft(rules=wanted.alerts, webhooks=wanted.webhooks if wanted.has_secrets else ())
        rules = client.api.post(list[Rule], draft, "drafts")
    if anyone := next((one.id for one in live.devices if one.standing == "enrolled"), None):
        for entry in wanted.deployments:
            with error_context(entry.origin):
                preview = PreviewRequest(selector=selector_of_ids([anyone]), policy=entry.policy, inherit=False)
                client.api.post(Status, preview, "deployments", "previews")
    devices = DeviceImport(devices=wanted.devices, dry_run=True)
    imported = client.api.post(list[Imported], devices, "drafts", "devices") if wanted.devices else []
    return ControllerAnswers(imported=imported, rules=rules)


def open_releases(client: BaseClient, wanted: FleetSpec, stack: ExitStack) -> list[Release]:
    """Open each deployment's bundle. One that several deployments name is built once."""
    opened: dict[tuple[str, BuildOptions], Release] = {}
    for entry in wanted.deployments:
        if (entry.bundle, entry.options) not in opened:
            with error_context(entry.origin):
                release = stack.enter_context(client.bundles.open(entry.bundle, entry.options))
            opened[entry.bundle, entry.options] = release
    return [opened[entry.bundle, entry.options] for entry in wanted.deployments]


def with_bundles(
    client: BaseClient, wanted: FleetSpec, releases: Sequence[Release], answers: ControllerAnswers
) -> ControllerAnswers:
    pushed = {(one.name, one.version) for one in client.bundles.pushed()}
    contents: dict[tuple[str, str], str] = {}
    for entry, release in zip(wanted.deployments, releases, strict=True):
        key, content = (release.name, release.version), parse_manifest(release.payload).content
        if key in pushed and key not in contents:
            contents[key] = client.bundles.manifest(*key).content
        if release.sources is None and key not in pushed:
            raise NotFound(f"{entry.origin}: the files of {':'.join(key)} were deleted: push it again")
        if contents.setdefault(key, content) != content:
            raise Conflict(
                f"{entry.origin}: {':'.join(key)} exists with other content, and a release never changes: "
                "give this one a new version"
            )
    return dataclasses.replace(
        answers, bundles=[BundleRef(one.name, one.version, (one.name, one.version) in pushed) for one in releases]
    )


def with_secrets(
    client: BaseClient, wanted: FleetSpec, live: LiveFleet, answers: ControllerAnswers, *, prune: bool
) -> ControllerAnswers:
    asked = urls_to_compare(wanted, live, answers, prune=prune)
    same = [one for part in _batches(asked) for one in client.api.post(list[bool], HeldUrls(part), "drafts", "urls")]
    return dataclasses.replace(
        answers, other_urls=frozenset(url for url, is_same in zip(asked, same, strict=True) if not is_same)
    )


def _batches(items: Sequence[T]) -> Iterator[tuple[T, ...]]:
    return (tuple(items[start : start + MAX_AT_ONCE]) for start in range(0, len(items), MAX_AT_ONCE))


@contextmanager
def _flags_as_keys() -> Iterator[None]:
    """The controller names a rule's settings by their flags."""
    try:
        yield
    except BadInput as error:
        raise type(error)(str(error).replace(" --", " ")) from None


@dataclasses.dataclass(frozen=True)
class ApplyOptions:
    """The flags of one `apply`."""

    dry_run: bool
    prune: bool
    secrets: bool
    key: Path | None
    wait: bool | Waiting


def apply(client: BaseClient, path: Path, options: ApplyOptions, review: Listener, on_made: Listener) -> Applied:
    """Read and check a fleet file, plan the changes, and send them one by one."""
    if not (options.secrets or options.dry_run):
        raise BadInput("--no-secrets only compares: add --dry-run or --check")
    if options.dry_run and options.wait:
        raise BadInput("--dry-run and --check change nothing, so there is nothing to wait for: leave out --wait")
    wanted = read_fleet_file(path, os.environ if options.secrets else None)
    _check_role(client.whoami().role, wanted, options)
    live = read_live_fleet(client, webhooks="webhook" in wanted.headings and options.secrets)
    answers = validate_entries(client, wanted, live, str(path))
    with ExitStack() as stack:
        releases = open_releases(client, wanted, stack)
        answers = with_bundles(client, wanted, releases, answers)
        if options.secrets:
            answers = with_secrets(client, wanted, live, answers, prune=options.prune)
        plan = make_plan(wanted, live, answers, prune=options.prune)
        applied = Applied(changes=plan.changes, notes=tuple(plan.notes), problems=tuple(plan.problems))
        review(applied)
        if options.dry_run:
            return applied
        applied = _execute(client, plan, applied, releases, options.key)
    on_made(applied)
    if options.wait is not False:
        applied = _wait(client, plan, applied, Waiting() if options.wait is True else options.wait)
    return replace(applied, overloaded=_overloaded(client, applied))


def _overloaded(client: BaseClient, applied: Applied) -> tuple[Capacity, ...]:
    """Return the estimates that warn. The changes are made by now, so a failure to get them fails nothing."""
    changed = {name for one in applied.changes for name in one.devices}
    with suppress(EdgewardError):
        found = client.sources.capacity() if changed else ()
        return tuple(one for one in found if one.device in changed and one.verdict == "overloaded")
    return ()


def _check_role(role: str, wanted: FleetSpec, options: ApplyOptions) -> None:
    if not options.secrets:
        return
    needed = "admin" if "webhook" in wanted.headings else "operator"
    if role not in ("admin", needed):
        why = "a file with webhooks needs admin" if needed == "admin" else "this needs operator"
        raise Forbidden(f"the token's role is {role}, and {why}: any role can compare with --dry-run --no-secrets")


def _execute(
    client: BaseClient, plan: Plan, applied: Applied, releases: Sequence[Release], key: Path | None
) -> Applied:
    for step in plan.ordered:
        try:
            for request in step.requests:
                if isinstance(request, Push):
                    client.bundles.push_release(releases[request.entry], key)
                elif secrets := _send(client, request):
                    applied = replace(applied, webhook_secrets=applied.webhook_secrets | secrets)
        except (EdgewardError, OSError) as error:
            change = step.changes[0]
            message = (
                f"{f'{change.kind} {change.name}'.strip()}: {error}\n"
                f"{applied.done} of {len(applied.changes)} changes were made. Apply again for the rest."
            )
            raise ApplyFailed(replace(applied, error=message)) from error
        applied = replace(applied, done=applied.done + len(step.changes))
    return applied


def _send(client: BaseClient, request: PlanRequest) -> dict[str, str]:
    """Send one request. For a new webhook, return its secret by its name."""
    match request:
        case DeviceImport():
            client.import_devices(request.devices)
        case DeviceChange():
            client.change_devices(request)
        case DeployRequest():
            client.api.post(Status, request, "deployments")
        case SourceAdditions():
            client.api.post(list[SourceStatus], request, "sources")
        case SourceSelection():
            client.sources.remove(request.selector, request.workload, request.source)
        case RuleChange():
            client.alerts.set_rule(request)
        case WebhookRequest():
            added = client.webhooks.add(request.name, request.url, severity=request.severity, group_s=request.group_s)
            return {added.name: added.secret or ""}
        case Removal("awaited", name):
            client.forget_devices(name)
        case Removal("workload", name, selector):
            client.remove(name, only=selector)
        case Removal("alert", name):
            client.alerts.remove_rule(name)
        case Removal("webhook", name):
            client.webhooks.remove(name)
    return {}


def _wait(client: BaseClient, plan: Plan, applied: Applied, waiting: Waiting) -> Applied:
    """Wait for every deployment in the file, also those of an earlier run. They share the timeout."""
    started, statuses, failures = time.monotonic(), [], []
    for name, selector, devices in plan.rollouts:
        left_s = waiting.timeout_s and max(0, round(waiting.timeout_s - (time.monotonic() - started), 1))
        try:
            last = effective_deployment(WorkloadState(client.history(name)), selector)
            read = partial(_status, client, name, last.deployment if last else None, devices)
            statuses.append(wait_for(read, dataclasses.replace(waiting, timeout_s=left_s)))
        except EdgewardError as failure:
            statuses += [failure.status] if isinstance(failure, DeploymentFailed) else []
            failures.append(str(failure))
    applied = replace(applied, deployments=tuple(statuses), error="\n".join(failures))
    if failures:
        raise ApplyFailed(applied)
    return applied


def _status(client: BaseClient, name: str, deployment: int | None, devices: frozenset[str]) -> Status:
    """Return the status of all the entry's devices, though some may have its version from another deployment."""
    status = client.status(name)
    own = status if deployment == status.deployment else client.status(name, deployment=deployment)
    return replace(own, devices=tuple(one for one in status.devices if one.name in devices))
