from collections import Counter
from contextlib import closing
from datetime import datetime
from itertools import count, pairwise
from random import Random
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest
from click.testing import CliRunner
from msgspec.structs import replace
from sqlalchemy import select

from edgeward.commands import scenes as commands
from edgeward.commands.options import parse_time
from edgeward_controller.record_log.kinds import COUNTS, SCENE_EVENTS, SCENE_PERIODS, PartialCount
from edgeward_controller.record_log.log import Topic
from edgeward_controller.record_log.retention import set_limits
from edgeward_controller.record_log.sealing import FRESH_S, seal
from edgeward_controller.scenes import search
from edgeward_controller.scenes.counts import CountQuery, Shape, _Totals, count_scenes
from edgeward_controller.scenes.rollups import sum_due, sum_topic
from edgeward_controller.scenes.search import EventQuery, search_events
from edgeward_controller.scenes.writer import Arrival, store_scene_batches
from edgeward_controller.scheduler.retention import delete_expired_data
from edgeward_controller.store.device_cache import view_of
from edgeward_controller.store.tables import DeviceRow, EventRow
from edgeward_protocol.errors import BadInput, NotFound, Unreachable
from edgeward_protocol.mqtt.scenes import Detail, Occupancy, SceneBatch, SceneEvent, ScenePeriod, pack_batch
from edgeward_protocol.mqtt.sources import CountingLine, Source, SourceSettings
from edgeward_protocol.time_zones import period_bounds
from tests.controller.record_log.plane import Plane

BERLIN, HOUR = ZoneInfo("Europe/Berlin"), 3600
START = int(datetime(2026, 3, 2, 8, tzinfo=BERLIN).timestamp())
TOPICS = [Topic(kind, "w") for kind in (SCENE_EVENTS, SCENE_PERIODS, COUNTS)]
_IDS = count()


def event(after_s, kind="crossed", label="person", **fields):
    place = {"line": "door", "direction": "forward"} if kind == "crossed" else {"zone": "queue"}
    fields = {"id": f"e{next(_IDS)}", "workload": "w", "source": "s", "time": START + after_s} | place | fields
    return SceneEvent(kind=kind, label=label, **fields)


def minutes(first, number, **fields):
    return [
        ScenePeriod(workload="w", source="s", time=START + 60 * one, **{"watched_s": 60, "lines": ("door",)} | fields)
        for one in range(first, first + number)
    ]


class Site(Plane):
    def __init__(self, folder):
        super().__init__(folder)
        self.now = START + 2 * HOUR
        with self.change() as change:
            for name, site in zip("abc", ("north", "north", "south"), strict=True):
                change.db.get(DeviceRow, name).labels = {"site": site, "zone": "x"}

    def report(self, device, records, first=None, clock_s=0):
        batch = SceneBatch(
            stream="run", first=first or self.sent[device] + 1, clock=self.now + clock_s, records=records
        )
        arrival = device, Arrival(pack_batch(batch), self.now)
        [(_, receipt)], _ = store_scene_batches(self.inventory, self.change, [arrival], self.now)
        self.sent[device] = receipt.sequence

    def counts(self, bounds=(START, START + HOUR, START + 2 * HOUR), enrolled=None, **options):
        with self.inventory.read() as db:
            devices = list(view_of(db).entries.values())
        query = CountQuery(
            workload="w", bounds=bounds, zone=BERLIN, devices=devices, enrolled=enrolled or {}, **options
        )
        return count_scenes(self.log, query, self.now)

    def search(self, devices="abc", limit=100, **options):
        names = {one: one.upper() for one in devices}
        return search_events(
            self.log, EventQuery(workload="w", since=0, until=2e9, devices=names, limit=limit, **options)
        )

    def seal_all(self):
        self.now += FRESH_S + 1
        for topic in TOPICS:
            seal(self.log, topic, self.now)

    def install_camera(self, device):
        settings = SourceSettings(lines=(CountingLine(name="door", start=(0, 0), end=(1, 1)),))
        with self.change() as change:
            change.db.get(DeviceRow, device).sources = (Source(name="s", workload="w", url="/a", settings=settings),)


@pytest.fixture
def site(tmp_path):
    with closing(Site(tmp_path)) as site:
        yield site


def test_each_event_counts_once_whatever_is_repeated_summed_or_sealed(site):
    random, sent, expected = Random(1), {one: [] for one in "abc"}, Counter()
    for step in range(12):
        device = random.choice("abc")
        for _ in range(random.randint(1, 9)):
            after_s, label = random.uniform(0, 2 * HOUR), random.choice(["person", "=it's"])
            sent[device].append(event(after_s, label=label))
            expected[int(after_s // HOUR), "south" if device == "c" else "north", label] += 1
        first = random.randint(1, site.sent[device] + 1)
        site.report(device, sent[device][first - 1 :], first)
        random.choice([site.seal_all, lambda: sum_topic(site.log, TOPICS[0], site.now), lambda: None])()
        if step % 3 == 2:
            rows = site.counts(by=("site", "class"))
            assert +Counter({(one.start.hour - 8, *one.group.values()): one.forward for one in rows}) == expected
    by_minute = site.counts(bounds=range(START, START + 2 * HOUR + 1, 300))
    assert sum(one.forward for one in by_minute) == len(site.search().events) == expected.total()


def test_outage_lowers_coverage_and_a_camera_that_never_reported_counts_too(site):
    for device in "ab":
        site.install_camera(device)
    site.report("a", [*minutes(0, 90), event(5), event(9, direction="backward")])
    assert [(one.forward, one.backward, one.coverage) for one in site.counts()] == [(1, 1, 0.5), (0, 0, 0.25)]
    assert [(one.group, one.coverage) for one in site.counts(by=("source",))[:2]] == [
        ({"device": "a", "source": "s"}, 1),
        ({"device": "b", "source": "s"}, 0),
    ]


def test_replaced_device_and_its_spare_cover_the_range_together(site):
    site.install_camera("b")
    site.report("a", minutes(0, 60))
    site.report("b", minutes(60, 30))
    site.now = START + 90 * 60 + 20
    assert [one.coverage for one in site.counts(enrolled={"b": START + HOUR})] == [1, 1]


def test_zone_has_dwell_time_and_occupancy_by_class_and_in_all(site):
    held = (("", 3, 5), ("person", 2, 4), ("dog", 1, 3))
    zones = tuple(Occupancy(zone="queue", label=label, mean=mean, peak=peak) for label, mean, peak in held)
    empty = minutes(10, 10, lines=(), zones=(Occupancy(zone="queue"),))
    visits = [event(1, "entered"), event(9, "left", dwell_s=8), event(50, "left", "dog", dwell_s=20)]
    site.report("a", [*minutes(0, 10, lines=(), zones=zones), *empty, *visits])

    def first_hour(**options):
        rows = site.counts(bounds=(START, START + HOUR), **options)
        return [(one.entered, one.left, one.dwell_s, one.occupancy, one.peak, one.coverage) for one in rows]

    for _ in range(2):
        dog, person = (0, 1, 20, 0.5, 3, 0.3333), (1, 1, 8, 1, 4, 0.3333)
        assert first_hour() == [(1, 2, 14, 1.5, 5, 0.3333)]
        assert (first_hour(by=("class",)), first_hour(labels=("dog",))) == ([dog, person], [dog])
        site.now += HOUR
        sum_due(site.log, site.now)
        site.seal_all()


def test_counts_outlive_their_events(site):
    site.report("a", [*minutes(0, 60), event(5)])
    before = site.counts()
    with site.log.data.write() as db:
        for topic in TOPICS[:2]:
            set_limits(db, topic, 60, None)
    sum_due(site.log, site.now + 20)
    delete_expired_data(site.inventory, site.now + 100)
    assert (site.search().events, site.counts()) == ([], before)


@pytest.mark.parametrize("limits", [(60, None), (None, 1)])
def test_events_do_not_expire_before_they_are_summed(site, limits):
    site.report("a", [*minutes(0, 60), event(5)])
    before = site.counts()
    with site.log.data.write() as db:
        set_limits(db, TOPICS[0], *limits)
    delete_expired_data(site.inventory, site.now + 100)
    assert site.counts() == before
    sum_due(site.log, site.now + HOUR)
    delete_expired_data(site.inventory, site.now + HOUR)
    assert (site.search().events, site.counts()) == ([], before)


def test_minutes_whose_events_have_expired_do_not_read_as_watched_and_empty(site):
    site.report("a", [*minutes(0, 10), event(5), event(299)])
    sum_topic(site.log, TOPICS[0], site.now)
    with site.log.data.write() as db:
        set_limits(db, TOPICS[0], 60, None)
    delete_expired_data(site.inventory, site.now + 100)
    rows = site.counts(bounds=(START, START + 300, START + 600))
    assert [(one.forward, one.coverage) for one in rows] == [(0, 0), (0, 1)]


def test_wrong_clock_is_corrected_and_a_lost_record_is_logged_once(site):
    for _ in range(2):
        site.report("a", [event(5 - 86400 * 365)], first=3, clock_s=-86400 * 365)
    assert [one.time for one in site.search().events] == [START + 5]
    with site.inventory.read() as db:
        assert db.scalars(select(EventRow.message)).all() == ["its spool overflowed, and 2 scene records were lost"]


def test_search_gives_the_newest_matches_from_any_segment(site, monkeypatch):
    monkeypatch.setattr(search, "FIRST_RECORDS", 1)
    plate = event(30, "left", "o'car", dwell_s=2.5, details=(Detail(workload="p", label="B 1", score=0.5, index=0),))
    site.report("b", [event(10), plate, event(50)])
    site.seal_all()
    site.report("a", [event(20), event(40)])
    found = site.search(limit=3)
    assert ([(one.device, one.time - START) for one in found.events], found.more) == (
        [("B", 30), ("A", 40), ("B", 50)],
        True,
    )
    [one] = site.search("b", labels=["o'car"], kinds=["left"], zones=["queue"]).events
    assert (one.id, one.details, one.summary) == (plate.id, plate.details, "left queue after 2 s")
    assert site.search("c").events == []


def test_range_without_data_has_no_rows_and_wrong_names_are_refused(site):
    site.install_camera("a")
    assert site.counts() == []
    with pytest.raises(NotFound, match=r'no line "dor".*"door"'):
        site.counts(shapes=[Shape("dor", None)])
    for key, fault in (("sit", 'no device has "sit".*"site"'), ("zone", "write the label as label:zone")):
        with pytest.raises(BadInput, match=fault):
            site.counts(by=(key,))


@pytest.mark.parametrize(
    ("zone", "day", "every_s", "hours"),
    [
        ("Europe/Berlin", "2026-03-29", HOUR, [1] * 23),
        ("Europe/Berlin", "2026-10-25", HOUR, [1] * 25),
        ("Europe/Berlin", "2026-10-25", 6 * HOUR, [7, 6, 6, 6]),
        ("Europe/Berlin", "2026-03-29", 2 * HOUR, [2, 1, *[2] * 10]),
        ("Europe/Berlin", "2026-03-29", 24 * HOUR, [23]),
        ("Europe/Berlin", "2026-03-29", 168 * HOUR, [167]),
        ("America/Santiago", "2026-09-06", 24 * HOUR, [23]),
        ("Asia/Kathmandu", "2026-03-29", 12 * HOUR, [12, 12]),
        ("Australia/Lord_Howe", "2026-10-04", HOUR, [1, 1, 0.5, *[1] * 21]),
    ],
)
def test_periods_follow_the_zones_clock(zone, day, every_s, hours):
    since, until = (parse_time(text, ZoneInfo(zone)).timestamp() for text in (day, f"{day}T23:59"))
    bounds = period_bounds(since, until, every_s, ZoneInfo(zone))
    assert [(end - start) / HOUR for start, end in pairwise(bounds)] == hours
    assert datetime.fromtimestamp(bounds[-1], ZoneInfo(zone)).strftime("%H:%M") == "00:00"


@pytest.mark.parametrize(
    ("text", "zone", "fault"),
    [
        ("2026-03-01T14:00", None, "has no time zone"),
        ("2026-10-25T02:30", BERLIN, "skip or repeat"),
        ("2026-03-29T02:30", BERLIN, "skip or repeat"),
        ("yesterday", BERLIN, "is not a time"),
    ],
)
def test_time_that_is_not_one_moment_is_refused(text, zone, fault):
    with pytest.raises(BadInput, match=fault):
        parse_time(text, zone)


def test_totals_have_the_figures_of_a_stored_count_in_their_order():
    assert PartialCount.__struct_fields__[-len(_Totals.__struct_fields__) :] == _Totals.__struct_fields__


def test_command_points_out_a_mistyped_class_and_a_minute_that_is_not_reported_yet(site, monkeypatch):
    site.report("a", [event(5), *minutes(0, 60)])

    def answer(_name, *, by, labels, every_s, **_):
        assert every_s == 7 * 86400
        rows = site.counts(by=by, labels=labels)
        return [*rows[:-1], replace(rows[-1], start=datetime.now(BERLIN))]

    monkeypatch.setattr(commands, "Client", lambda: SimpleNamespace(scenes=SimpleNamespace(counts=answer)))
    done = CliRunner().invoke(commands.counts, ["w", "--labels", "persn", "--by", "line", "--every", "1w"])
    assert 'No "persn" was seen in this range; did you mean "person"?' in done.stderr
    assert [line.split("  ")[-1].strip() for line in done.stdout.splitlines()[1:]] == ["100%", "not yet"]


def test_lost_segment_of_one_topic_stops_no_other_from_being_summed(site):
    site.report("a", [event(5)])
    site.seal_all()
    site.files()[0].unlink()
    site.report("a", minutes(0, 1))
    sum_due(site.log, site.now + HOUR)
    assert len(site.parts(TOPICS[2])) == 1
    with pytest.raises(Unreachable, match="has lost records/scene-events"):
        sum_due(site.log, site.now + 2 * HOUR)
