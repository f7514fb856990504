"""Tracks the state and counts of each source, for reports, samples and events."""

import threading
from collections import Counter
from itertools import zip_longest

from msgspec.structs import replace

from edgeward_agent.context import DeviceContext
from edgeward_protocol.histogram import Histogram
from edgeward_protocol.mqtt.sources import SAMPLED_CLASSES, Source, SourceReport, SourceSample, SourceState
from edgeward_protocol.serving.pipeline import PipelineStatus
from edgeward_protocol.source_urls import redact_url

_COUNTS = ("frames", "reused", "dropped", "skipped", "still", "errors", "reconnects")
_UNHEALTHY = (SourceState.DOWN, SourceState.DEGRADED)


class SourceStatusTracker:
    """The latest report of each source, and its counts since the last sample."""

    def __init__(self, host: DeviceContext) -> None:
        self._host = host
        self._lock = threading.Lock()
        self._reports: dict[tuple[str, str], SourceReport] = {}
        self._samples: dict[tuple[str, str], SourceSample] = {}
        self._last_events: dict[tuple[str, str], str] = {}
        self.last_error = ""
        """Why there is no pipeline."""

    def update(self, status: PipelineStatus) -> None:
        """Take in a status message of the pipeline."""
        with self._lock:
            for sample in status.samples:
                before = self._samples.get(key := (sample.workload, sample.name))
                self._samples[key] = _sum(before, sample) if before else sample
        self.last_error = ""
        self._change(status.reports)

    def mark_all_down(self, cause: str) -> None:
        """Mark every source as down, because the pipeline has failed."""
        self.last_error = cause
        self._change(tuple(_new_report(source, SourceState.DOWN, cause) for source in self._host.state.now.sources))

    def reports(self) -> tuple[SourceReport, ...]:
        """Return a report for each source as it is set now, whether or not the pipeline knows it yet."""
        reports = []
        for source in self._host.state.now.sources:
            known, new = self._reports.get((source.workload, source.name)), _new_report(source, SourceState.CONNECTING)
            reports.append(known if known and known.url == new.url else new)
        return tuple(reports)

    def drain(self) -> tuple[SourceSample, ...]:
        """Return the counts since the last call."""
        with self._lock:
            samples, self._samples = self._samples, {}
        return tuple(
            replace(one, classes=dict(Counter(one.classes).most_common(SAMPLED_CLASSES))) for one in samples.values()
        )

    def _change(self, reports: tuple[SourceReport, ...]) -> None:
        before, self._reports = self._reports, {(each.workload, each.name): each for each in reports}
        for key, report in self._reports.items():
            was = before[key].state if key in before else None
            is_back = was in _UNHEALTHY and report.state == SourceState.RUNNING
            if report.state != was and (is_back or report.state in (*_UNHEALTHY, SourceState.ENDED)):
                news = "has ended" if report.state == SourceState.ENDED else f"is {report.state}"
                message = f'source "{report.name}" {news}' + (report.reason and f": {report.reason}")
                # A folder ends again after each picture that is added.
                if message != self._last_events.get(key):
                    self._host.record_event("source", report.workload, message)
                self._last_events[key] = message
        self._last_events = {key: message for key, message in self._last_events.items() if key in self._reports}
        if self._reports != before:
            self._host.wake.set()


def _new_report(source: Source, state: SourceState, reason: str = "") -> SourceReport:
    url = redact_url(source.url)
    return SourceReport(name=source.name, workload=source.workload, url=url, state=state.value, reason=reason)


def _sum(one: SourceSample, other: SourceSample) -> SourceSample:
    counts = {name: getattr(one, name) + getattr(other, name) for name in _COUNTS}
    return replace(
        one,
        latency=Histogram.merged((one.latency, other.latency)),
        classes=dict(Counter(one.classes) + Counter(other.classes)),
        confidence=tuple(map(sum, zip_longest(one.confidence, other.confidence, fillvalue=0))),
        **counts,
    )
