"""Spools one sample for each telemetry interval."""

import time
from collections.abc import Callable

from edgeward_agent.host import Host
from edgeward_agent.probes.sensors import Sensors
from edgeward_agent.telemetry.throttling import Throttling
from edgeward_protocol.mqtt.records import Sample
from edgeward_protocol.mqtt.sources import SourceSample

FIRST_SAMPLE_S = 1.0


class Sampler:
    def __init__(self, host: Host, drain_sources: Callable[[], tuple[SourceSample, ...]]) -> None:
        self._host, self._drain_sources = host, drain_sources
        self._sensors = Sensors(host.root, host.folder.path)
        self._throttling = Throttling(host.root)
        # CPU load is the difference of two readings.
        self._throttling.judge(self._sensors.read())
        self._since = time.monotonic()
        self._first = True

    def sample_if_due(self) -> float:
        """Returns the seconds until the next."""
        state, now = self._host.state.now, time.monotonic()
        interval_s = min(FIRST_SAMPLE_S, state.intervals.telemetry_s) if self._first else state.intervals.telemetry_s
        if now < self._since + interval_s:
            return self._since + interval_s - now
        workloads = self._host.tallies.drain({name for name, record in state.workloads.items() if record.serving})
        readings, sources = self._sensors.read(), self._drain_sources()
        self._host.spool.add(
            Sample(
                seconds=now - self._since,
                readings=readings,
                workloads=workloads,
                sources=sources,
                throttled=self._throttling.judge(readings),
            )
        )
        self._since, self._first = now, False
        return state.intervals.telemetry_s
