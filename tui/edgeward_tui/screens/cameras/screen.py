"""Every source with its health and today's counts, beside the frame, chart and events of the one under the cursor."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.widgets import Input, Static

from edgeward import BadInput, EdgewardError, SourceStatus
from edgeward_protocol.api.scenes import PeriodCount
from edgeward_protocol.quantities import counted, format_duration
from edgeward_protocol.selectors import selector_of_ids
from edgeward_tui import styles
from edgeward_tui.actions.registry import ActionTarget
from edgeward_tui.dialogs.form import Field, Form, FormValues
from edgeward_tui.models.cameras import (
    WATCHED_FROM,
    CameraKey,
    frame_shares,
    in_order,
    is_known,
    key_of,
    matching,
    passages,
)
from edgeward_tui.screens.base import Page
from edgeward_tui.screens.cameras.editor import ShapeEditor, ShapeKind
from edgeward_tui.screens.cameras.panels import LiveView, event_table, fetch_frame
from edgeward_tui.sdk_calls import call
from edgeward_tui.widgets.columns import Column
from edgeward_tui.widgets.count_chart import CountChart
from edgeward_tui.widgets.table import Table
from edgeward_tui.widgets.text import Line, TextInput

SETTLE_S = 0.2
"""A cursor that only passes over a camera asks for nothing."""
SOURCES_EVERY_S = 3.0
SOURCES_PER_S = 250
"""A longer list is fetched less often."""
COUNTS_EVERY_S = 10.0
HISTORY_EVERY_S = 5.0
EVENTS_SHOWN = 100
FRAMES_COUNTED_S = 60
DAY_S = 86400

_OWN_STATES = {"connecting": "pending", "waiting": "pending", "ended": "idle"}
"""The states that only sources have, each with the state whose sign it takes."""


def _health(state: str, words: str | None = None) -> styles.Span:
    return styles.state(_OWN_STATES.get(state, state), words or state)


class CamerasScreen(Page):
    """Lists the sources. Counts are fetched only for the rows in sight, so thousands cost no more than thirty."""

    PAGE = "Cameras"
    KEYS: ClassVar[Mapping[str, str]] = {
        "/": "filter",
        "n": "add camera",
        "L": "draw line",
        "Z": "draw zone",
        "c": "next chart",
        "enter": "open device",
        "v": "whole line",
        "esc": "back",
    }
    OWN_COMMANDS = (
        ("n", "Add a camera", "add"),
        ("L", "Draw a line", "draw('line')"),
        ("Z", "Draw a zone", "draw('zone')"),
        ("c", "Chart the next line or zone", "next_chart"),
        ("/", "Filter", "filter"),
    )
    OPERATOR_KEYS = frozenset("nLZ")
    BINDINGS: ClassVar[list[BindingType]] = [
        *(Binding(key, action) for key, _, action in OWN_COMMANDS if key != "/"),
        # With priority the entry has the focus before the next key is read, which would else be an action.
        Binding("slash", "filter", priority=True),
        Binding("down", "leave_filter"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._sources: Sequence[SourceStatus] = ()
        self._today: dict[CameraKey, list[PeriodCount]] = {}
        self._history: Sequence[PeriodCount] = ()
        self._turns, self._are_panels_blank = 0, False
        self._entry, self._summary = TextInput(hint="filter: gate-7, people, down"), Line(id="summary")
        self._table: Table[SourceStatus] = Table(
            Column("device", lambda one: one.device or "-", 8),
            Column("workload", lambda one: (one.workload, styles.FAINT), 8, spare=3),
            Column("source", lambda one: one.name, 8),
            Column("health", lambda one: _health(one.state), 10),
            Column("today", self._counts_cell, 10),
            Column("watched", self._coverage_cell, right=True, spare=1),
            Column("reason", lambda one: (one.reason, styles.FAINT), spare=4),
            key=key_of,
            title="Sources",
        ).add_class("leading")
        self._view, self._chart, self._events = LiveView(), CountChart(), event_table()

    def body(self) -> ComposeResult:
        yield Horizontal(Static("/", classes="prompt"), self._entry, self._summary, classes="filter")
        yield Horizontal(self._table, self._view, id="cameras")
        yield Horizontal(self._chart, self._events, id="history")

    def on_mount(self) -> None:
        self.run_worker(self._keep_counted())

    async def load(self) -> None:
        self._sources = await call(lambda: in_order(self.top.client.sources.list()))
        self.every_s = max(SOURCES_EVERY_S, len(self._sources) / SOURCES_PER_S)
        self._arrange()

    def subject(self) -> ActionTarget:
        source = self._table.listing.current
        row = self.top.fleet.named(source.device or "") if source else None
        return ActionTarget([row] if row else ())

    def open(self, table: object, line: object) -> bool:
        if isinstance(line, SourceStatus) and line.device:
            self.top.open_device(line.device)
            return True
        return False

    def on_table_moved(self) -> None:
        self._follow_cursor()

    def on_input_changed(self, _event: Input.Changed) -> None:
        self._arrange()

    def on_input_submitted(self) -> None:
        self.action_leave_filter()

    def action_filter(self) -> None:
        self.set_focus(self._entry)

    def action_leave_filter(self) -> None:
        self.set_focus(self._table)

    def action_back(self) -> None:
        """Clear the filter, or else leave."""
        if self._entry.value or self._entry.has_focus:
            self._entry.value = ""
            self.action_leave_filter()
        else:
            super().action_back()

    def action_next_chart(self) -> None:
        self._turns += 1
        if self._history:
            self._show_chart()

    def action_add(self) -> None:
        self.top.run_exclusively("operator", "Adding a camera", self._add)

    def action_draw(self, kind: ShapeKind) -> None:
        self.top.run_exclusively("operator", "Drawing", partial(self._draw, kind, self._table.listing.current))

    async def _add(self) -> None:
        top, current = self.top, self._table.listing.current
        added: list[SourceStatus] = []

        def submit(answers: FormValues) -> str:
            for name in (one for one in ("Device", "Workload", "URL") if not answers[one]):
                raise BadInput(f"{name} is empty: fill it in")
            added[:] = top.client.sources.add(
                answers["Device"], answers["Workload"], answers["URL"], name=answers["Name"] or None
            )
            overloaded = {one.device for one in added if one.capacity and one.capacity.verdict == "overloaded"}
            warning = f" {counted(len(overloaded))} will be overloaded: see `edgeward source capacity`."
            return f"Added {counted(len(added), 'source')}.{warning * bool(overloaded)}"

        rows = top.fleet.rows
        workloads = sorted({one.name for row in rows for one in row.device.workloads})
        fields = (
            Field(
                "Device", (current and current.device) or "", "a name or a selector", [one.device.name for one in rows]
            ),
            Field("Workload", current.workload if current else "".join(workloads[:1]), choices=workloads),
            Field("URL", hint="rtsp://user:password@host/path, or /dev/video0"),
            Field("Name", hint="camera"),
        )
        if await top.push_screen_wait(Form("Add a camera", ["The device connects to the URL."], submit, fields)):
            self._entry.value = ""
            await self.load()
            if added and (key := key_of(added[0])) in (keys := list(map(key_of, self._table.listing.lines))):
                self._table.action_go(keys.index(key))

    async def _draw(self, kind: ShapeKind, source: SourceStatus | None) -> None:
        if source is None or source.device is None:
            raise BadInput("No camera on a device is chosen: put the cursor on one, or press n to add one.")
        if await self.top.push_screen_wait(ShapeEditor(kind, source, await fetch_frame(self.top, source))):
            await self.load()

    def _arrange(self) -> None:
        shown = matching(self._sources, self._entry.value)
        self._table.empty = "No source matches." if self._sources else "No source yet: press n to add a camera."
        self._table.show(shown)
        total = f"{len(shown):,} of {len(self._sources):,}" if self._entry.value else counted(len(shown), "source")
        states, is_wide = Counter(one.state for one in shown).most_common(), self.has_class("-wide")
        tally = [_health(state, f"{count:,} {state * (is_wide and len(states) < 4)} ") for state, count in states]
        self._summary.show("", [(f"{total}  ", styles.BOLD), *tally])
        self._follow_cursor()

    def _follow_cursor(self) -> None:
        before, source = self._view.source, self._table.listing.current
        self._view.source = source
        if before and source and (key_of(before), before.settings) == (key_of(source), source.settings):
            return
        self._history, self._turns = (), 0
        # Panels that are blank already are not drawn again, which would be most of a key's time.
        if not self._are_panels_blank:
            self._are_panels_blank = True
            self._view.clear()
            self._chart.show("Counts", ())
            self._events.clear()
        self.run_worker(partial(self._fill_panels, source), group="camera", exclusive=True)  # type: ignore[arg-type]

    async def _fill_panels(self, source: SourceStatus | None) -> None:
        await asyncio.sleep(SETTLE_S)
        if source and source.device:
            self._are_panels_blank = False
            await asyncio.gather(self._view.follow(), self._keep_history(source))

    def _counts_cell(self, source: SourceStatus) -> styles.Cell:
        if not (source.settings.lines or source.settings.zones):
            return "-", styles.FAINT
        if (counts := self._today.get(key_of(source))) is None:
            return "…", styles.FAINT
        spans: list[styles.Span] = []
        for one in filter(is_known, counts):
            figures = f"{one.forward:,}→ {one.backward:,}←" if one.line else f"{one.entered:,} in"
            spans += [(f"{'  ' * bool(spans)}{figures}", styles.BOLD), (f" {one.line or one.zone}", styles.FAINT)]
        return spans or ("not watched", styles.WARNING)

    def _coverage_cell(self, source: SourceStatus) -> styles.Cell:
        if not (counts := self._today.get(key_of(source))):
            return ""
        least = min(one.coverage for one in counts)
        words = "<1%" if 0 < least < 0.01 else f"{int(100 * least)}%"
        return words, styles.PLAIN if least >= WATCHED_FROM else styles.WARNING

    async def _keep_counted(self) -> None:
        """Fetch today's counts for the rows in sight, once these have stood still."""
        counted_at: dict[CameraKey, float] = {}
        before: list[CameraKey] = []
        while True:
            await asyncio.sleep(SETTLE_S)
            seen = [self._table.listing.lines[index] for index in self._table.visible_rows]
            keys = [key_of(one) for one in seen if one.settings.lines or one.settings.zones]
            is_settled, before, now = keys == before, keys, time.monotonic()
            if is_settled and self.is_active and any(now >= counted_at.get(key, 0) for key in keys):
                with suppress(EdgewardError):
                    for workload in {key[1] for key in keys}:
                        await self._count_today([key for key in keys if key[1] == workload])
                rest_s = max(COUNTS_EVERY_S, 10 * (time.monotonic() - now))
                counted_at |= dict.fromkeys(keys, time.monotonic() + rest_s)
                self._table.redraw(self._table.listing.cursor)

    async def _count_today(self, keys: Sequence[CameraKey]) -> None:
        ids, workload = {row.id for key in keys if (row := self.top.fleet.named(key[0]))}, keys[0][1]
        found = defaultdict[CameraKey, list[PeriodCount]](list)
        # A range that ends now reaches back to the start of its period, which is midnight.
        count = partial(self.top.client.scenes.counts, workload, by=["source"], every_s=DAY_S, last_s=0.001)
        for one in await call(count, selector=selector_of_ids(sorted(ids))) if ids else ():
            found[one.group["device"] or "", workload, one.group["source"] or ""].append(one)
        self._today |= {key: found[key] for key in keys}

    async def _keep_history(self, source: SourceStatus) -> None:
        scenes, workload, device = self.top.client.scenes, source.workload, source.device or ""
        while True:
            started = time.monotonic()
            every_s = next((one for one in (900, 1800) if DAY_S / one < self._chart.size.width), 3600)
            try:
                if self.is_active:
                    found = await call(
                        scenes.search, workload, selector=device, sources=[source.name], limit=EVENTS_SHOWN
                    )
                    self._events.show(found.events[::-1])
                    counts = await call(scenes.counts, workload, selector=device, by=["source"], every_s=every_s)
                    self._history = [one for one in counts if one.group["source"] == source.name]
                    self._show_chart()
                    own = await call(self.top.client.sources.list, device, seconds=FRAMES_COUNTED_S)
                    recent = next((one.recent for one in own if key_of(one) == key_of(source)), None)
                    self._view.border_subtitle = frame_shares(recent)
            except EdgewardError as error:
                self._chart.show("Counts", (), f"! {error}")
            await asyncio.sleep(max(HISTORY_EVERY_S, 4 * (time.monotonic() - started)))

    def _show_chart(self) -> None:
        if not (shapes := list(dict.fromkeys((one.line, one.zone) for one in self._history))):
            has_shapes = (source := self._view.source) and (source.settings.lines or source.settings.zones)
            note = "It has not watched in the last 24 hours." if has_shapes else "To count, draw a line or a zone."
            self._chart.show("Counts", (), note)
            return
        line, zone = shape = shapes[self._turns % len(shapes)]
        periods = [one for one in self._history if (one.line, one.zone) == shape]
        last = periods[-1]
        # A period's first minute has not been reported yet, which is no outage.
        if not is_known(last) and datetime.now(last.start.tzinfo) - last.start < timedelta(minutes=2):
            periods = periods[:-1]
        what, length = f"{line} crossings" if line else f"{zone} entries", (last.end - last.start).total_seconds()
        title = f"{what}, max {max(map(passages, periods), default=0):,} in {format_duration(length)}"
        self._chart.show(styles.marked(title, any(one.simulated for one in periods)), periods)
