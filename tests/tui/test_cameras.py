import re
import time
from datetime import UTC, datetime, timedelta

import pytest
from textual.geometry import Size

from edgeward import Client, SettingsChange
from edgeward_bundles.reference_frames.stock_photos import PHOTO_FOLDER
from edgeward_inference.scenes.scene import Scene
from edgeward_protocol.api.scenes import PeriodCount
from edgeward_protocol.mqtt.records import Sample
from edgeward_protocol.mqtt.scenes import SceneBatch, SceneEvent, ScenePeriod, pack_batch
from edgeward_protocol.mqtt.sources import CountingLine, SourceSample, SourceSettings
from edgeward_protocol.mqtt.topics import Up
from edgeward_protocol.serving.calls import Result
from edgeward_tui.widgets.count_chart import chart_rows
from edgeward_tui.widgets.shapes import LINE, line_marks, settings_marks
from tests import models
from tests.fleet.cameras import Camera
from tests.fleet.site import Site
from tests.tui.terminal import top

DOOR = CountingLine(name="door", start=(0.5, 1), end=(0.5, 0))


def test_chart_tells_an_outage_from_zero_and_from_a_period_watched_in_part():
    start = datetime(2026, 3, 2, 9, tzinfo=UTC)
    periods = [
        PeriodCount(start=start + timedelta(hours=n), end=start, group={}, line="door", forward=count, coverage=share)
        for n, (count, share) in enumerate([(100, 1), (0, 1), (0, 0), (1, 0.5)])
    ]
    rows = ["".join(words for words, _ in row) for row in chart_rows(periods, 8, 4)]
    assert rows == ["██  ░░  ", "██  ░░▁▁", "━━━━░░┄┄", "09:00"]


@pytest.mark.parametrize(("start", "end", "arrow"), [((0.5, 1), (0.5, 0), "→"), ((0, 0.5), (1, 0.5), "↓")])
def test_arrow_of_a_line_points_the_way_that_a_device_counts_as_forward(start, end, arrow):
    scene = Scene(SourceSettings(lines=(CountingLine(name="a", start=start, end=end),)))
    for step in range(40):
        walker = Result(label="person", score=0.9, index=0, box=(10 + 2 * step, 2 * step, 20 + 2 * step, 20 + 2 * step))
        seen = scene.observe([walker], (100, 100), step / 10)
    assert seen.lines["a"].forward == 1
    assert arrow in [letter for _, _, letter, _ in line_marks("a", start, end, Size(40, 20), LINE)]


def test_region_is_outlined():
    marks = settings_marks(SourceSettings(region=(0, 0.5, 0.5, 1)), Size(41, 21))
    assert {(x, y) for x, y, letter, _ in marks if letter == "+"} == {(0, 10), (20, 10), (20, 20), (0, 20)}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("cameras"), {"ryzen": 1}) as site:
        site.deploy(models.colour_classifier(site.folder / "model.onnx"), "gate", task="classify")
        yield site


@pytest.mark.slow
async def test_operator_adds_a_camera_and_draws_with_keys_and_with_the_mouse(site):
    with Client(home=site.home) as client:
        async with top(client) as operator:
            await operator.presses("6")
            await operator.sees("press n to add a camera")
            await operator.presses("n")
            await operator.pastes("ryzen-1")
            await operator.presses("enter")
            await operator.sees("URL is empty")
            await operator.presses("tab", "tab")
            await operator.pastes(str(PHOTO_FOLDER))
            await operator.presses("enter")
            await operator.is_told("Added 1 source")
            site.client.sources.set("ryzen-1", "gate", settings=SettingsChange(loop=True, max_fps=1))
            await operator.sees("ryzen-1…running", "▀▀▀", "To count, draw")
            await operator.presses("L")
            await operator.sees("New line", "╋")
            await operator.presses(*"JJJ", "space", *"KKKKK", "enter")
            await operator.sees("Save the line")
            await operator.presses("enter")
            await operator.is_told('Saved the line "line-1"')
            await operator.sees("→line-1")
            await operator.presses("Z")
            await operator.sees("New zone", "╋")
            for corner in ((0, 1), (79, 22)):
                await operator.pilot.click(offset=corner)
            await operator.presses("enter")
            await operator.sees("Save the zone")
            await operator.pastes("yard")
            await operator.presses("enter")
            await operator.is_told('Saved the zone "yard"')
    settings = site.client.sources.remove("ryzen-1", "gate")[0].settings
    (line,), (zone,) = settings.lines, settings.zones
    assert (line.start, line.end) == ((pytest.approx(0.5, abs=0.03), 1), (line.start[0], 0))
    assert zone.points == ((0, 0), (1, 0), (1, 1), (0, 1))


@pytest.mark.slow
async def test_viewer_sees_counts_and_events_as_text_but_no_frame(site):
    cameras, now = [Camera(site, name) for name in ("pole-1", "pole-2")], time.time()
    site.client.sources.add("pole-*", "gate", "/videos/door.mp4", settings=SettingsChange(lines=(DOOR,)))
    cameras[1].report_sources("down", "no signal")
    place = {"workload": "gate", "source": "door"}
    records = (
        SceneEvent(id="e", time=now, kind="crossed", label="[b]\x1b", line="door", direction="forward", **place),
        ScenePeriod(time=now // 60 * 60, watched_s=30, lines=("door",), **place),
    )
    counts = SourceSample(name="door", workload="gate", frames=40, reused=10, skipped=150, still=9, dropped=1)
    cameras[0].record(Sample(seconds=10, sources=(counts,)))
    cameras[0].say(Up.SCENES, pack_batch(SceneBatch(stream="run", first=1, clock=now, records=records)))
    with Client(token=site.client.create_token("viewer").token) as viewer:
        async with top(viewer, size=(170, 36)) as operator:
            await operator.presses("6")
            await operator.sees("pole-2…down…not watched…no signal", "pole-1…1→ 0← door")
            assert re.findall(r"(pole-\d) +gate +door +[!◌]", operator.screen) == ["pole-2", "pole-1"]
            await operator.filters("pole-1")
            await operator.sees(
                "[b]\\x1b…crossed door forward", "door crossings, max 1", "░░░", "A frame needs the role"
            )
            await operator.sees("<1% dropped, 75% skipped, 4% still, 5% reused")
            assert "draw line" not in operator.screen
    listed = site.edgeward("source", "list", "pole-1", "--last", "5m").stdout
    assert re.search(r"FRAMES +REUSED +SKIPPED +STILL +DROPPED .*\n.* 40 +10 +150 +9 +1 ", listed)
