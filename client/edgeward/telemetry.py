"""The live feed, series for charts, and drift."""

from collections.abc import Iterator
from datetime import datetime

from edgeward.api import Api, route
from edgeward_protocol.api.live import KEEP_ALIVE_S, LiveUpdate
from edgeward_protocol.api.telemetry import Chart, Drift, DriftReset, Figures
from edgeward_protocol.wire import decode

LOST_AFTER_S = KEEP_ALIVE_S + 7


class Telemetry:
    def __init__(self, api: Api) -> None:
        self._api = api

    def live(self, cursor: str | None = None) -> Iterator[LiveUpdate]:
        """Never ends, but raises `Unreachable` when the controller is lost: call again with the last cursor."""
        wait = False
        while True:
            answer = self._api.connection.send("GET", route("live", cursor=cursor, wait=wait), timeout_s=LOST_AFTER_S)
            update = decode(answer, LiveUpdate, "the live feed")
            cursor, wait = update.cursor, not update.more
            yield update

    def figures(self, selector: str = "all") -> dict[str, Figures]:
        """The latest, by device name."""
        return self._api.get(dict[str, Figures], "figures", selector=selector)

    def series(
        self,
        selector: str = "all",
        *,
        seconds: float = 3600,
        end: datetime | None = None,
        workload: str | None = None,
        by_version: bool = False,
        points: int = 200,
    ) -> Chart:
        """The `seconds` before `end` or now, at the finest step that gives at most about `points`."""
        return self._api.get(
            Chart,
            "series",
            selector=selector,
            seconds=seconds,
            end=end and end.timestamp(),
            workload=workload,
            by_version=by_version,
            points=points,
        )

    def drift(self, selector: str = "all", *, workload: str | None = None) -> list[Drift]:
        return self._api.get(list[Drift], "drift", selector=selector, workload=workload)

    def reset_drift(self, selector: str, *, workload: str | None = None) -> int:
        """What the sources see from now on becomes their baseline. Returns how many had one."""
        return self._api.post(int, DriftReset(selector=selector, workload=workload), "drift", "resets")
