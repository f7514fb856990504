from itertools import islice

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from PIL import Image

from edgeward_inference.scenes import Scene, SceneState
from edgeward_inference.scenes.drawing import annotate
from edgeward_inference.scenes.tracking import MAX_TRACKS
from edgeward_inference.tasks.masks import pack_mask
from edgeward_protocol.mqtt.results import Crossings, FrameResults, Sighting
from edgeward_protocol.mqtt.sources import CountingLine, SourceSettings, Zone
from edgeward_protocol.serving.calls import Result
from edgeward_protocol.wire import decode, encode
from tests.inference.test_tasks import saved
from tests.inference.workers import load, results_of

SIZE = (1000, 500)
GATE = CountingLine(name="gate", start=(0.5, 1), end=(0.5, 0.5))
LEFT = Zone(name="left", points=((0, 0), (0.5, 0), (0.5, 1), (0, 1)))
SETTINGS = SourceSettings(lines=(GATE,), zones=(LEFT,))


def person(x, y=400, label="person", score=0.9, scale=1):
    return Result(label=label, score=score, index=0, box=tuple(scale * each for each in (x - 30, y - 150, x + 30, y)))


def play(frames, scene=None, start=0):
    scene = scene or Scene(SETTINGS)
    return [scene.observe(results, SIZE, start + number / 10) for number, results in enumerate(frames)]


def walk(start, end, step=20, **options):
    return [[person(x, **options)] for x in range(start, end, step if end > start else -step)]


def counts(seen):
    return seen[-1].lines["gate"].forward, seen[-1].lines["gate"].backward


def numbers(seen):
    return {each.track for frame in seen for each in frame.results}


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        (walk(300, 700), (1, 0)),
        (walk(700, 300), (0, 1)),
        (walk(300, 700) + walk(700, 300), (1, 1)),
        (walk(300, 700, y=200), (0, 0)),
        (walk(100, 900, step=80), (1, 0)),
        (walk(300, 440) + [[]] * 6 + walk(560, 700), (1, 0)),
        (walk(300, 500) + [[person(497)], [person(503)]] * 20 + walk(520, 700), (1, 0)),
        (walk(300, 500) + walk(500, 700, label="statue"), (1, 0)),
        ([[person(x), person(x + 1, label="statue")] for x in range(300, 700, 20)], (1, 0)),
    ],
    ids=["right", "left", "back", "past its end", "fast", "hidden", "lingering", "relabelled", "two labels"],
)
def test_one_walker_keeps_a_number_and_is_counted_once_a_crossing(frames, expected):
    seen = play(frames)
    assert (counts(seen), numbers(seen)) == (expected, {1})
    assert max(frame.zones["left"] for frame in seen) == 1


def test_two_who_pass_each_other_keep_their_numbers():
    seen = play([[person(x), person(1010 - x)] for x in range(300, 700, 20)])
    assert {tuple(each.track for each in frame.results) for frame in seen} == {(1, 2)}
    assert counts(seen) == (1, 1)


def test_pause_of_a_motion_gate_keeps_who_stayed_and_forgets_who_left():
    scene = Scene(SETTINGS)
    play([[person(100), person(480)], [person(100)]], scene)
    later = play([[person(100), person(520)]], scene, start=3600)
    assert (numbers(later), counts(later)) == ({1, 3}, (0, 0))


def test_crossing_under_way_survives_saving_and_a_new_resolution():
    scene = Scene(SETTINGS)
    play(walk(700, 300) + walk(300, 500), scene)
    restored = Scene(SETTINGS, decode(encode(scene.state), SceneState, "the state"))
    seen = [restored.observe([person(520 + 20 * n, scale=2)], (2000, 1000), 3.1 + n / 10) for n in range(3)]
    assert (numbers(seen), counts(seen)) == ({1}, (1, 1))


def test_moved_line_keeps_its_counts_and_a_removed_one_loses_them():
    scene = Scene(SETTINGS)
    play(walk(300, 620), scene)
    scene.settings = replace(SETTINGS, lines=(replace(GATE, start=(0.8, 1), end=(0.8, 0)),))
    assert counts(play([[person(610)]], scene, start=1.6)) == (1, 0)
    scene.settings = SourceSettings()
    assert numbers(play([[person(610)]], scene)) == {None}
    assert scene.state.lines == {}


def test_labels_and_threshold_choose_what_is_shown_and_counted():
    cars = replace(SETTINGS, lines=(replace(GATE, labels=("car",)),), zones=(replace(LEFT, labels=("car",)),))
    seen = play(walk(300, 700), Scene(cars))
    assert (counts(seen), seen[0].zones) == ((0, 0), {"left": 0})
    found = [person(100), person(200, score=0.4), person(300, label="dog"), Result(label="person", score=1, index=0)]
    (frame,) = play([found], Scene(replace(SETTINGS, threshold=0.5, labels=("person",))))
    assert [(each.track, each.zones) for each in frame.results] == [(1, ("left",)), (None, ())]


def test_feet_cut_off_by_the_frame_are_in_a_zone_drawn_to_the_edge():
    assert play([[person(100, y=500)]])[0].zones == {"left": 1}


def test_crowd_of_noise_leaves_a_bounded_state():
    scene, random = Scene(SETTINGS), np.random.default_rng(0)
    for number in range(3):
        specks = [
            Result(label=str(number), score=1, index=0, box=(x, y, x + 1, y + 1))
            for x, y in (random.random((600, 2)) * 499).tolist()
        ]
        assert scene.observe(specks, SIZE, 0).zones == {"left": 600}
    assert len(scene.state.tracks) == MAX_TRACKS


@given(st.lists(st.tuples(st.lists(st.integers(0, 1000), max_size=4), st.floats(0, 5)), max_size=12))
def test_saving_between_any_frames_changes_nothing_whatever_the_clock_does(frames):
    scene, state = Scene(SETTINGS), SceneState()
    for places, time in frames:
        results, restored = [person(x) for x in places], Scene(SETTINGS, state)
        seen = scene.observe(results, SIZE, time)
        assert restored.observe(results, SIZE, time) == seen
        given = [each.track for each in seen.results if each.track is not None]
        assert (len(seen.results), len(set(given))) == (len(places), len(given))
        state = decode(encode(restored.state), SceneState, "the state")


def test_real_visitor_leaves_over_a_line_and_the_next_gets_a_new_number(tmp_path, vision):
    loaded = load(vision / "models/yolox_nano.onnx", tmp_path, task="detect")
    door = replace(GATE, start=(0.75, 1), end=(0.75, 0))
    scene = Scene(SourceSettings(labels=("0",), threshold=0.5, lines=(door,)))
    with av.open(vision / "video/one-by-one-person-detection.mp4") as video:
        seen = [
            scene.observe(results_of(loaded, saved(frame.to_image(), "BMP")), (frame.width, frame.height), frame.time)
            for frame in islice(video.decode(video=0), 180, 240)
        ]
    assert (numbers(seen), counts(seen)) == ({1, 2}, (1, 0))


def test_drawing_on_a_smaller_copy_puts_masks_zones_and_lines_in_place():
    mask = pack_mask(np.array([[True, False]]))
    results = (
        Sighting(label="猫\n", score=0.5, index=0, box=(600, 100, 900, 400), mask=mask, track=7),
        Sighting(label="day", score=1, index=0),
    )
    frame = FrameResults(
        workload="w",
        source="s",
        frame=0,
        time=0,
        size=SIZE,
        version="1",
        variant="v",
        latency_ms=1,
        results=results,
        lines={"gate": Crossings(forward=2)},
    )
    image = Image.new("RGB", (500, 250))
    drawn = annotate(image, frame, SETTINGS)
    assert image.getbbox() is None
    assert [any(drawn.getpixel(point)) for point in ((330, 120), (420, 120))] == [True, False]
    assert [drawn.getpixel(point) for point in ((250, 60), (250, 240))] == [(0, 255, 255), (255, 255, 0)]


def thing(left, top, right, bottom, label="car"):
    return Result(label=label, score=0.9, index=0, box=(left, top, right, bottom))


ACROSS = CountingLine(name="gate", start=(0, 0.5), end=(1, 0.5))
GONE = [[]] * 20


@pytest.mark.parametrize("hidden", [[10], [10, 30, 50], range(10, 40), [0], range(50, 60)], ids=str)
def test_parked_car_that_is_partly_hidden_neither_crosses_nor_leaves_its_zone_until_it_backs_out(hidden):
    bay = Zone(name="bay", points=((0, 0.5), (1, 0.5), (1, 1), (0, 1)))
    parked = [[thing(400, 140, 620, 235 if number in hidden else 280)] for number in range(60)]
    leaving = [[thing(400, 140 - y, 620, 280 - y)] for y in range(0, 130, 6)]
    seen = play(parked + leaving, Scene(SourceSettings(lines=(ACROSS,), zones=(bay,))))
    assert (counts(seen[:60]), counts(seen), numbers(seen)) == ((0, 0), (0, 1), {1})
    assert {frame.zones["bay"] for frame in seen[2:60]} == {1}


def test_box_that_jumps_over_the_line_for_one_frame_is_no_crossing():
    assert counts(play([[person(515 if number % 10 == 5 else 485)] for number in range(60)] + GONE)) == (0, 0)


@pytest.mark.parametrize("top", [0, 40], ids=["cut off by the frame", "head at the horizon"])
def test_walker_who_comes_towards_the_camera_crosses_though_the_top_of_the_box_stays(top):
    widths = {bottom: (bottom - top) / 3 if top else 80 for bottom in range(180, 340, 4)}
    frames = [[thing(500 - width / 2, top, 500 + width / 2, bottom)] for bottom, width in widths.items()]
    assert counts(play(frames, Scene(SourceSettings(lines=(ACROSS,))))) == (1, 0)


@pytest.mark.parametrize("rate", [2, 5, 25])
@pytest.mark.parametrize("widths", [1, 1.75, 2.5])
def test_lone_objects_that_move_more_than_their_width_each_frame_are_counted(rate, widths):
    one = [[thing(x, 300, x + 50, 430)] for x in np.arange(10, 940, 50 * widths).tolist()] + [[]] * 2 * rate
    scene = Scene(SETTINGS)
    seen = [scene.observe(results, SIZE, number / rate) for number, results in enumerate(one * 3)]
    assert (counts(seen), numbers(seen), scene.count_warning) == ((3, 0), {1, 2, 3}, "")


@pytest.mark.parametrize("wrong", [[480], [500], [520], [540], [560], [480, 500, 520, 540]], ids=str)
def test_car_that_is_called_a_truck_near_the_line_counts_as_a_car(wrong):
    frames = [[person(x, label="truck" if x in wrong else "car")] for x in range(300, 700, 20)] + GONE
    lines = tuple(replace(GATE, name=label, labels=(label,)) for label in ("car", "truck"))
    everywhere = Zone(name="trucks", points=((0, 0), (1, 0), (1, 1), (0, 1)), labels=("truck",))
    seen = play(frames, Scene(SourceSettings(lines=lines)))
    assert seen[-1].lines == {"car": Crossings(forward=1), "truck": Crossings()}
    assert counts(play(frames, Scene(replace(SETTINGS, labels=("truck",))))) == (0, 0)
    assert {frame.zones["trucks"] for frame in play(frames, Scene(SourceSettings(zones=(everywhere,))))} == {0}


@pytest.mark.parametrize(("other", "shift", "objects"), [("truck", 9, 1), ("bicycle", 18, 2)], ids=["van", "rider"])
def test_boxes_with_two_labels_are_one_object_only_if_they_nearly_coincide(other, shift, objects):
    frames = [[person(x, label="car"), person(x + shift, label=other, score=0.5)] for x in range(300, 700, 20)] + GONE
    assert counts(play(frames)) == (objects, 0)


def test_unrelated_pictures_are_each_judged_alone():
    scene = Scene(SourceSettings(zones=(replace(LEFT, labels=("cat",)),)))
    labels = ["cat", "cat", "dog", "cat"]
    seen = [scene.observe([person(100, label=label)], SIZE, n / 10, is_video=False) for n, label in enumerate(labels)]
    assert [frame.zones["left"] for frame in seen] == [1, 1, 0, 1]


def test_new_box_on_top_of_another_gets_its_number_at_the_second_sighting():
    seen = play([[person(100)], [person(100), person(130)], [person(100), person(130)]])
    assert [[each.track for each in frame.results] for frame in seen] == [[1], [1, None], [1, 2]]


def test_frame_rate_that_is_too_low_for_a_line_is_reported_until_it_is_raised():
    door, now = replace(GATE, start=(0.85, 1), end=(0.85, 0)), 0.0
    scene = Scene(SourceSettings(lines=(door,)))

    def visits(rate):
        nonlocal now
        before = scene.state.lines.get("gate", Crossings()).forward
        for start in range(400, 640, 20):
            for x in np.arange(start, start + 2400, 300 / rate).tolist():
                scene.observe([thing(x - 80, 100, x + 80, 400)] if x < 980 else [], SIZE, now := now + 1 / rate)
        return scene.state.lines["gate"].forward - before

    assert (visits(10), scene.count_warning) == (12, "")
    assert visits(1) < 12
    assert scene.count_warning.startswith('the frame rate, 1 a second, is too low for line "gate"')
    assert (visits(10), scene.count_warning) == (12, "")


def test_totals_that_the_first_release_saved_are_read():
    saved = b"""{"tracks": [{"number": 7, "label": "car", "box": [0, 0, 1, 1], "seen": 3.0, "speed": null,
        "missed": false, "clear_of": {}}], "last_number": 7, "lines": {"gate": {"forward": 4, "backward": 2}}}"""
    seen = play(walk(300, 700), Scene(SETTINGS, decode(saved, SceneState, "the state")))
    assert (counts(seen), numbers(seen)) == ((5, 2), {8})


def test_best_guess_for_a_crop_is_drawn_on_top():
    guesses = [
        Sighting(label=label, score=score, index=0, within=person(500)) for label, score in (("a", 0.9), ("b", 0.1))
    ]
    fields = {"workload": "w", "source": "s", "frame": 0, "time": 0, "version": "1", "variant": "v", "latency_ms": 1}
    both, best = (
        annotate(Image.new("RGB", SIZE), FrameResults(size=SIZE, results=tuple(shown), **fields), SourceSettings())
        for shown in (guesses, guesses[:1])
    )
    assert both.crop((470, 250, 505, 265)).tobytes() == best.crop((470, 250, 505, 265)).tobytes()


def test_outage_with_someone_in_view_does_not_blame_the_frame_rate():
    scene = Scene(SourceSettings(lines=(CountingLine(name="door", start=(0.75, 0), end=(0.75, 1)),)))
    person = [Result(label="person", score=0.9, index=0, box=(50, 50, 150, 350))]
    for number in range(100):
        scene.observe(person, (768, 432), number / 25)
    for number in range(100):
        scene.observe([], (768, 432), 8 + number / 25)
    assert scene.count_warning == ""
