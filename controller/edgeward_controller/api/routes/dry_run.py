"""Routes that `edgeward apply` plans with. They change nothing."""

from collections.abc import Iterator
from contextlib import contextmanager

from litestar import get, post
from msgspec.structs import replace
from sqlalchemy import select

from edgeward_controller.api.auth import OPERATOR, VIEWER, AnyRequest
from edgeward_controller.api.dependencies import ControllerDependency
from edgeward_controller.domain.alerts import rules, webhooks
from edgeward_controller.domain.alerts.tables import WebhookRow
from edgeward_controller.domain.devices.bulk_import import DeviceImporter
from edgeward_controller.domain.sources.rules import (
    apply_settings,
    check_change,
    contradiction,
    rules_by_selector,
    with_sub_stream_path,
)
from edgeward_controller.domain.sources.service import check_url
from edgeward_controller.store.tables import DeviceRow
from edgeward_protocol.api.alerts import Rule
from edgeward_protocol.api.fleet_files import Draft, HeldUrl, HeldUrls, SourceRule
from edgeward_protocol.api.lifecycle import DeviceImport, Imported
from edgeward_protocol.errors import BadInput, Forbidden
from edgeward_protocol.mqtt.sources import Source, SourceSettings
from edgeward_protocol.source_urls import redact_source


@get("/sources/rules", opt=VIEWER, sync_to_thread=True)
def list_source_rules(controller: ControllerDependency) -> list[SourceRule]:
    """List source rules, oldest first. Of those that match a device, the last counts."""
    with controller.inventory.read() as db:
        return [replace(one, source=redact_source(one.source)) if one.source else one for one in rules_by_selector(db)]


@post("/drafts", opt=VIEWER, status_code=200, sync_to_thread=True)
def check_draft(data: Draft) -> list[Rule]:
    """Validate a fleet file's content. The answer holds each alert rule as it would be on a new controller."""
    for source in data.sources:
        with _about(source.origin):
            check_url(source.url)
            check_change(source.settings, source.workload, [])
            settings = apply_settings(SourceSettings(), with_sub_stream_path(source.settings, [source.url]))
            if fault := contradiction(
                Source(name="draft", workload=source.workload, url=source.url, settings=settings)
            ):
                raise BadInput(f"it {fault}")
    for webhook in data.webhooks:
        with _about(f'webhook "{webhook.name}"'):
            webhooks.shown_url(webhook.url)
    known = dict(rules.DEFAULTS)
    for rule in data.rules:
        with _about(f'alert "{rule.name}"'):
            known[rule.name] = rules.apply_rule_change(known, rule)
    return [known[rule.name] for rule in data.rules]


@post("/drafts/devices", opt=VIEWER, status_code=200, sync_to_thread=True)
def check_devices(controller: ControllerDependency, data: DeviceImport) -> list[Imported]:
    """Show what importing these devices would do."""
    with controller.inventory.read() as db:
        return DeviceImporter(db, data.devices, readmit=False).outcomes


@post("/drafts/urls", opt=OPERATOR, status_code=200, sync_to_thread=True)
def compare_urls(controller: ControllerDependency, request: AnyRequest, data: HeldUrls) -> list[bool]:
    """Say whether each URL equals the stored one. Only those who may replace it may ask, and it is audited."""
    if request.state.caller.role != "admin" and any(one.workload is None for one in data.urls):
        raise Forbidden("only an admin sees webhooks: ask one for `edgeward token create --role admin`")
    with controller.inventory.read() as db:
        held = {HeldUrl(name=row.name, url=row.url) for row in db.scalars(select(WebhookRow))}
        held |= {
            HeldUrl(name=one.name, url=url, workload=one.workload, selector=one.selector)
            for one in rules_by_selector(db, {one.selector for one in data.urls if one.selector})
            if one.source
            for url in _urls(one.source)
        }
        ids = {one.device for one in data.urls if one.device}
        held |= {
            HeldUrl(name=one.name, url=url, workload=one.workload, device=device.id)
            for device in db.execute(select(DeviceRow.id, DeviceRow.sources).where(DeviceRow.id.in_(ids)))
            for one in device.sources or ()
            for url in _urls(one)
        }
    return [one in held for one in data.urls]


def _urls(source: Source) -> Iterator[str]:
    return filter(None, (source.url, source.settings.sub_stream))


@contextmanager
def _about(origin: str) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise type(error)(f"{origin}: {error}") from None
