"""What people and devices are shown of sources. People never see a password, and an agent gets no camera whose
certificate it cannot check, or whose masks it would ignore.
"""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace
from sqlalchemy import select
from sqlalchemy.orm import Session

from edgeward_controller.domain.deployments.targets import deployed_names
from edgeward_controller.domain.sources.rules import SourceRules, contradiction, resolve
from edgeward_controller.domain.sources.tables import SourceRuleRow
from edgeward_controller.record_log.tables import TopicRow
from edgeward_controller.store.data_database import data_of
from edgeward_controller.store.tables import DeviceRow
from edgeward_protocol.api.sources import INCOMPATIBLE, OFFLINE, PENDING, SourceStatus
from edgeward_protocol.errors import Conflict, NotFound, suggest
from edgeward_protocol.features import CAMERA_CERTIFICATES, HTTP_AND_RTMP, MASKS, SCENE_EVENTS, SHORTCUTS, SOURCES
from edgeward_protocol.mqtt.sources import UNCHECKED, Source, SourceReport, SourceSettings, SourceState
from edgeward_protocol.source_urls import is_encrypted, protocol_of, redact_settings, redact_url, sources_that_hide
from edgeward_system.redaction import redact

_SHORTCUTS = ("detect_every", "region", "tiles", "sub_stream")


def shortcoming(device: DeviceRow, source: Source) -> str:
    """Return why the device's agent is not given a source, as what it does wrong, or else nothing.

    One that checks no certificate would give the camera's password to whoever answers at its address. An agent that has
    not yet reported is taken to lack every feature.
    """
    features = device.identity.features if device.identity else ()
    if MASKS not in features and (source.settings.masks or sources_that_hide(source, device.sources or ())):
        return "would ignore masks and blur"
    if HTTP_AND_RTMP not in features and protocol_of(source.url) in ("http", "rtmp"):
        return "reads neither MJPEG nor RTMP"
    if CAMERA_CERTIFICATES not in features and is_encrypted(source.url) and source.settings.certificate != UNCHECKED:
        return "checks no camera's certificate"
    return ""


def check_may_send_pictures(device: DeviceRow, workload: str) -> None:
    """Raise `Conflict` if the agent would not mask a workload's pictures. It may hold some from before the masks."""
    sources = device.sources or ()
    if (device.identity is None or MASKS not in device.identity.features) and any(
        one.workload == workload and (one.settings.masks or sources_that_hide(one, sources)) for one in sources
    ):
        raise Conflict(f'the agent of device "{device.name}" would ignore the masks of "{workload}": update it')


def sources_to_send(device: DeviceRow) -> tuple[Source, ...] | None:
    """Return the sources of the device's desired state. None has it keep those that it has."""
    if device.retired_at is not None:
        return ()
    if device.sources_withheld or device.sources is None:
        return None
    return tuple(_within_features(device, one) for one in device.sources if not shortcoming(device, one))


def _ignored_shortcuts(device: DeviceRow, settings: SourceSettings) -> list[str]:
    if device.identity and SHORTCUTS in device.identity.features:
        return []
    return [key for key in _SHORTCUTS if getattr(settings, key) is not None]


def _within_features(device: DeviceRow, source: Source) -> Source:
    """Leave out the settings that the agent would drop, so that its update changes what it is sent."""
    if ignored := _ignored_shortcuts(device, source.settings):
        return replace(source, settings=replace(source.settings, **dict.fromkeys(ignored)))
    return source


def describe_sources(device: DeviceRow) -> list[SourceStatus]:
    reports = {(one.workload, one.name): one for one in device.source_reports or ()}
    sources = {(one.workload, one.name): one for one in device.sources or ()}
    if device.sources_withheld:
        sources = {key: Source(workload=one.workload, name=one.name, url=one.url) for key, one in reports.items()}
    return [_describe(device, source, reports.get(key)) for key, source in sources.items()]


def describe_unmatched(rules: Iterable[SourceRuleRow]) -> list[SourceStatus]:
    by_selector: dict[str, list[SourceRuleRow]] = {}
    for rule in rules:
        by_selector.setdefault(rule.selector, []).append(rule)
    return [
        SourceStatus(
            device=None,
            workload=source.workload,
            name=source.name,
            url=redact_url(source.url),
            state=PENDING,
            reason=f'no device matches "{selector}" yet',
            settings=redact_settings(source.settings),
        )
        for selector, own in by_selector.items()
        for source in resolve(own)
    ]


def unmatched_rules(db: Session, devices: Sequence[DeviceRow]) -> list[SourceRuleRow]:
    rules = SourceRules(db)
    matched = {rule for device in devices for rule in rules.matching(device)}
    return [rule for rule in rules.all() if rule not in matched]


def _describe(device: DeviceRow, source: Source, report: SourceReport | None) -> SourceStatus:
    url = redact_url(source.url)
    if report and redact_url(report.url) != url:
        report = None
    state, reason = _state(device, report)
    if device.identity and (fault := shortcoming(device, source)):
        state, version = INCOMPATIBLE, device.identity.agent_version
        reason = f"agent {version} {fault}, so it is not given this camera: update it"
    elif device.identity and state != INCOMPATIBLE and (ignored := _ignored_shortcuts(device, source.settings)):
        flags = ", ".join(f"--{key.replace('_', '-')}" for key in ignored)
        reason = f"{reason}; " * bool(reason) + f"agent {device.identity.agent_version} ignores {flags}: update it"
    reason = reason or _caveat(device, source)
    return SourceStatus(
        device=device.name,
        workload=source.workload,
        name=source.name,
        url=url,
        state=state,
        reason=redact(reason.replace(source.url, url)),
        size=report.size if report else None,
        decoder=report.decoder if report else "",
        settings=redact_settings(source.settings),
    )


def _state(device: DeviceRow, report: SourceReport | None) -> tuple[str, str]:
    if not device.online and not (report and report.state == SourceState.ENDED):
        return OFFLINE, "the device is offline, and takes any change when it is back"
    if report:
        return report.state, report.reason
    if device.identity and SOURCES not in device.identity.features:
        return INCOMPATIBLE, f"agent {device.identity.agent_version} takes no sources: update it"
    return PENDING, ""


def _caveat(device: DeviceRow, source: Source) -> str:
    """Point out a setting that has no effect."""
    settings, identity = source.settings, device.identity
    wants_events = settings.evidence or settings.events_only
    if (wants_events or settings.lines or settings.zones) and identity and SCENE_EVENTS not in identity.features:
        return f"agent {identity.agent_version} makes no scene events: update it"
    if wants_events and not (settings.lines or settings.zones):
        return "it has no scene events until it has a line or a zone"
    if fault := contradiction(source):
        return f"it {fault}"
    if unseen := _outside_region(settings):
        return f"{unseen} lies outside the region, where the model sees nothing"
    is_unused = source.settings.certificate not in (None, UNCHECKED) and not is_encrypted(source.url)
    return "it has a certificate, but only rtsps://, https:// and rtmps:// use one" if is_unused else ""


def _outside_region(settings: SourceSettings) -> str:
    """Name the first zone or line that is wholly beside, above or below the region."""
    if not isinstance(settings.region, tuple):
        return ""
    left, top, right, bottom = settings.region
    shapes = {f'zone "{one.name}"': one.points for one in settings.zones}
    shapes |= {f'line "{one.name}"': (one.start, one.end) for one in settings.lines}
    for name, points in shapes.items():
        xs, ys = zip(*points, strict=True)
        if max(xs) < left or min(xs) > right or max(ys) < top or min(ys) > bottom:
            return name
    return ""


def require_known_workload(db: Session, workload: str) -> None:
    known = {*deployed_names(db), *db.scalars(select(SourceRuleRow.workload).distinct())}
    if workload not in known:
        with data_of(db).read() as data:
            known.update(data.scalars(select(TopicRow.workload).where(TopicRow.workload != "")))
    if workload not in known:
        raise NotFound(f'nothing called "{workload}" was ever deployed or has a source{suggest(workload, known)}')
