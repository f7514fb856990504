"""The panels that show the camera under the cursor: its live frame, and its latest events."""

import asyncio
from datetime import UTC, datetime
from itertools import chain
from typing import cast

from textual.app import ComposeResult
from textual.containers import Vertical
from textual.strip import Strip

from edgeward import EdgewardError, Picture, SourceStatus
from edgeward_protocol.api.scenes import FoundEvent
from edgeward_tui import styles
from edgeward_tui.actions.registry import check_role
from edgeward_tui.base_app import BaseApp
from edgeward_tui.models.cameras import Trails
from edgeward_tui.sdk_calls import call
from edgeward_tui.widgets.columns import Column
from edgeward_tui.widgets.picture import PictureView, overlay, result_marks, size_of, to_grid
from edgeward_tui.widgets.shapes import settings_marks, trail_marks
from edgeward_tui.widgets.table import Table
from edgeward_tui.widgets.text import Line

FRAME_EVERY_S = 0.5
RETRY_S = 3.0


async def fetch_frame(top: BaseApp, source: SourceStatus) -> Picture:
    # Or an open screen would keep adding refusals to the audit log.
    check_role(top.caller.role, "operator", "A frame")
    return await call(top.client.snapshot, source.device or "", source.workload, source=source.name, annotate=False)


class LiveView(Vertical):
    """A source's latest frame, with its zones, lines and tracks."""

    def __init__(self) -> None:
        super().__init__(id="view", classes="panel")
        self.source: SourceStatus | None = None
        self._picture, self._caption = PictureView(), Line()

    def compose(self) -> ComposeResult:
        yield from (self._picture, self._caption)

    def clear(self) -> None:
        self.border_title, self.border_subtitle = "Frame", ""
        self._picture.show(())
        self._caption.show("")

    async def follow(self) -> None:
        """Show frame after frame until cancelled. A metered link carries only one."""
        top, trails = cast(BaseApp, self.app), Trails()
        is_metered: bool | None = None
        while (source := self.source) and source.device:
            wait_s = FRAME_EVERY_S
            self.border_title = styles.title(f"{source.device} {source.workload}/{source.name}")
            try:
                if is_metered is None:
                    is_metered = any(one.intervals.metered for one in await call(top.client.devices, source.device))
                if self.screen.is_active:
                    picture = await fetch_frame(top, source)
                    trails.add(picture.frame)
                    self._picture.show(await call(self._draw, picture, source, trails))
                    self._show_caption(picture, source, is_metered=is_metered)
                    if is_metered:
                        return
            except EdgewardError as error:
                self._picture.show(())
                self._caption.show((f" ! {source.reason or error}", styles.WARNING))
                wait_s = RETRY_S
            await asyncio.sleep(wait_s)

    def _draw(self, picture: Picture, source: SourceStatus, trails: Trails) -> list[Strip]:
        cells = size_of(grid := to_grid(picture, self._picture.size, colour=not self.app.no_color))
        marks = trail_marks(trails, cells), result_marks(picture.frame, cells), settings_marks(source.settings, cells)
        return overlay(grid, chain(*marks))

    def _show_caption(self, picture: Picture, source: SourceStatus, *, is_metered: bool) -> None:
        frame = picture.frame
        time = styles.marked(styles.format_time(_datetime(frame.time)), frame.simulated)
        zones = ", ".join(f"{count} in {zone}" for zone, count in frame.zones.items())
        warning = picture.stale or source.reason
        self._caption.show(
            (f" ! {warning}", styles.WARNING) if warning else (f" {zones}", styles.BOLD),
            (f" {'metered: one frame, ' * is_metered}{time} ", styles.FAINT),
        )


def _datetime(time: float) -> datetime:
    """Convert a device's time, which may be anything."""
    return datetime.fromtimestamp(min(max(time, 0), 1e11), UTC)


def event_table() -> Table[FoundEvent]:
    return Table(
        Column("", lambda event: (styles.format_time(_datetime(event.time)), styles.FAINT)),
        Column("", lambda event: event.label, 6),
        Column("", lambda event: ("" if event.track is None else f"#{event.track}", styles.FAINT), spare=2),
        Column("", lambda event: styles.marked(event.summary, event.simulated), 21),
        Column("", lambda event: ", ".join(one.label for one in event.details), spare=1),
        key=lambda event: event.id,
        title="Latest events",
        empty="None in the last 24 hours.",
    )
