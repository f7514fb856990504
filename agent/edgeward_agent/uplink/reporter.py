"""Sends heartbeats, reports and spooled records, and decides when to repeat them."""

import time

from msgspec.structs import replace

from edgeward_agent.context import DeviceContext
from edgeward_agent.uplink.mqtt_client import DeviceMqttClient
from edgeward_protocol import __version__
from edgeward_protocol.features import FEATURES
from edgeward_protocol.mqtt.desired import Intervals
from edgeward_protocol.mqtt.records import Batch
from edgeward_protocol.mqtt.reported import ENDED_STATES, Heartbeat, Identity, Report, State, WorkloadReport
from edgeward_protocol.mqtt.sources import SourceReport
from edgeward_protocol.mqtt.topics import MAX_MESSAGE_BYTES, Up
from edgeward_protocol.wire import encode

RESEND_S = 10.0
COALESCE_S = 0.5
"""A step of an update waits this long for the next, since each report is a write to the inventory."""
METERED_PROGRESS_S = 15.0
"""Between two reports that differ only in how far a download is."""


def resend_delay_s(usual_s: float, repeats: int, intervals: Intervals) -> float:
    """Return how long to wait for a receipt. It doubles on a metered link: a broker can outlive its controller."""
    if not intervals.metered:
        return usual_s
    return max(usual_s, min(usual_s * 2.0 ** min(repeats, 30), intervals.heartbeat_s))


class Reporter:
    """Sends heartbeats, reports and spooled records, each when it is due."""

    def __init__(self, host: DeviceContext, peer: DeviceMqttClient) -> None:
        self._host, self._peer = host, peer
        self._revision = 0
        self._workloads: tuple[WorkloadReport, ...] = ()
        self._sources: tuple[SourceReport, ...] = ()
        self._identity: Identity | None = None
        self._last_sent_at = self._resend_at = 0.0
        self._repeats = 0
        self._changed_at: float | None = None

    def send_due(self, workloads: tuple[WorkloadReport, ...], sources: tuple[SourceReport, ...]) -> float:
        """Send what is due, and return the seconds until the next heartbeat or report."""
        host, peer, now = self._host, self._peer, time.monotonic()
        state = host.state.now
        if host.access.must_retire and not (state.sources or peer.has_unsent_results() or host.spool.oldest()):
            host.access.retire()
        if not peer.link.is_connected:
            return state.intervals.heartbeat_s
        identity = Identity(
            agent_version=__version__,
            name=host.access.membership.name,
            features=tuple(sorted(FEATURES)),
            capabilities=host.capabilities,
            installation=host.installation,
        )
        whole = peer.wants_report.is_set() or identity != self._identity
        has_changed = workloads != self._workloads
        if has_changed and state.intervals.metered and now < self._last_sent_at + METERED_PROGRESS_S:
            has_changed = _without_progress(workloads) != _without_progress(self._workloads)
        self._changed_at = (self._changed_at or now) if has_changed else None
        if self._changed_at and now < self._changed_at + COALESCE_S:
            has_changed = not is_only_progress(self._workloads, workloads)
        if whole or has_changed or sources != self._sources:
            peer.wants_report.clear()
            self._changed_at = None
            self._revision += 1
            self._workloads, self._sources, self._identity, self._last_sent_at = workloads, sources, identity, now
            report = Report(
                session=peer.session,
                position=state.position,
                nonce=peer.nonce,
                revision=self._revision,
                workloads=workloads,
                identity=identity if whole else None,
                sources=sources,
            )
            peer.publish(Up.REPORT, _fit_to_limit(report))
        elif now >= self._last_sent_at + state.intervals.heartbeat_s:
            self._last_sent_at = now
            peer.publish(
                Up.HEARTBEAT,
                Heartbeat(session=peer.session, position=state.position, nonce=peer.nonce, revision=self._revision),
            )
        self._send_records(now, again=whole)
        heartbeat_at = self._last_sent_at + state.intervals.heartbeat_s
        return min(heartbeat_at, self._changed_at + COALESCE_S if self._changed_at else heartbeat_at) - now

    def _send_records(self, now: float, *, again: bool) -> None:
        """Send the oldest batch. One is under way at a time, which keeps the order."""
        afresh = again or self._peer.confirmed.is_set()
        if afresh or now >= self._resend_at:
            self._repeats = self._repeats + 1 if self._resend_at and not afresh else 0
            self._peer.confirmed.clear()
            self._resend_at = 0.0
            if oldest := self._host.spool.oldest():
                self._resend_at = now + resend_delay_s(RESEND_S, self._repeats, self._host.state.now.intervals)
                self._peer.publish(
                    Up.RECORDS, Batch(session=self._peer.session, stream=oldest[0], uptime_s=now, records=oldest[1])
                )


def is_only_progress(said: tuple[WorkloadReport, ...], workloads: tuple[WorkloadReport, ...]) -> bool:
    """Whether all that is new is how far updates have got. An outcome, a hold or a change in what serves is more."""
    before = {one.name: one for one in said}
    for one in workloads:
        old = before.pop(one.name, None) or WorkloadReport(name=one.name, state=State.PENDING.value)
        had_ended = (old.manifest, old.attempt) == (one.manifest, one.attempt) and old.state in ENDED_STATES
        is_step = one.state not in ENDED_STATES and not had_ended
        if one != old and not (is_step and (one.serving, one.down, one.held) == (old.serving, old.down, old.held)):
            return False
    return not before


def _without_progress(workloads: tuple[WorkloadReport, ...]) -> list[WorkloadReport]:
    return [replace(one, bytes_downloaded=0) for one in workloads]


def _without_details(report: WorkloadReport) -> WorkloadReport:
    serving = report.serving and replace(report.serving, proofs=(), trials=())
    return replace(report, serving=serving, proofs=(), trials=(), reason=report.reason[:500])


def _fit_to_limit(report: Report) -> Report:
    """Drop a report's details if it is too long, since the broker would cut the link over it."""
    if len(encode(report)) <= MAX_MESSAGE_BYTES:
        return report
    return replace(
        report,
        workloads=tuple(map(_without_details, report.workloads)),
        sources=tuple(replace(one, url=one.url[:200], reason=one.reason[:200]) for one in report.sources),
    )
