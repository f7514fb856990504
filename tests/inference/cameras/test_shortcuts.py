"""Known answers, regions, tiles and predicted frames, on drawn scenes."""

import random

import av
import numpy as np
import pytest
from PIL import Image

from edgeward_bundles.task import Task
from edgeward_inference.pipeline.chains import activity_of
from edgeward_inference.pipeline.detector import Detector
from edgeward_inference.pipeline.known_answers import LONGEST_REUSE_S
from edgeward_inference.pipeline.model_client import Answer, ModelFrames, ScaledInput
from edgeward_inference.pipeline.motion_gate import MotionGate
from edgeward_inference.scenes import Scene
from edgeward_inference.scenes.scene import Activity
from edgeward_inference.sources.frames import Frame
from edgeward_inference.sources.main_stream import is_same_view
from edgeward_inference.sources.model_input import plan_scaling, scaled_planes, whole_pixels
from edgeward_protocol.camera_views import region_of, views_of
from edgeward_protocol.mqtt.results import Crossings
from edgeward_protocol.mqtt.scenes import SceneEvent
from edgeward_protocol.mqtt.sources import CountingLine, MaskArea, SourceSettings
from edgeward_protocol.serving.calls import Inferred, Result
from edgeward_protocol.source_urls import sources_that_hide
from tests.inference.cameras.footage import plain, write_video
from tests.inference.cameras.harness import source
from tests.inference.cameras.test_counting import DOOR, YARD, Model, bright_spot, drawn

SIZE, TASK = (640, 360), Task(kind="detect", size=(160, 90), resize="stretch", filter="bilinear")
GROUND = np.random.default_rng(0).integers(20, 110, (18, 32)).repeat(20, 0).repeat(20, 1)
CLOCK = MaskArea(name="clock", points=((0, 0), (0.2, 0), (0.2, 0.2), (0, 0.2)))


def scene(*boxes, seed=0):
    pixels = np.full((540, 640), 128, np.uint8)
    pixels[:360] = GROUND + np.random.default_rng(seed).normal(0, 2, GROUND.shape)
    for left, top, right, bottom in boxes:
        pixels[top:bottom, left:right] = 235
    return ModelFrames(Frame(av.VideoFrame.from_ndarray(pixels, "yuv420p"), ""), None)


class Spots:
    """Finds the bright part of what it is shown, if that is at least 4 pixels of its input wide."""

    def __init__(self):
        self.shown, self.version, self.flickers = [], 1, False

    def repeatable_input(self, frame, look):
        plan = plan_scaling(whole_pixels(look.region, frame.size), TASK)
        return ScaledInput(scaled_planes(frame.pixels, *plan), plan[0], self.version)

    def infer(self, frames, look):
        planes, (left, top, right, bottom), _ = self.repeatable_input(frames.frame, look)
        self.shown.append(look.region)
        x, y, found = (right - left) / 160, (bottom - top) / 90, []
        for one in bright_spot(planes[0] - 60 * (planes[0] > 60)):
            if one.box[2] - one.box[0] >= 4 and not (self.flickers and len(self.shown) % 2):
                box = left + one.box[0] * x, top + one.box[1] * y, left + one.box[2] * x, top + one.box[3] * y
                found.append(Result(label="car", score=0.9, index=0, box=box))
        return Answer(Inferred(version="1", variant="v", latency_ms=1, results=tuple(found)))


class Camera:
    def __init__(self, **settings):
        self.model, self.time_s = Spots(), 0
        self.source, self.detector = source("rtsp://camera/", **settings), Detector(self.model)

    def show(self, *boxes, may_reuse=True):
        self.time_s += 1
        frames = scene(*boxes, seed=self.time_s)
        return self.detector.detect(self.source, frames, self.time_s, restart=False, may_reuse=may_reuse)


PARKED = 300, 200, 360, 240


def test_unchanged_picture_keeps_its_answer_once_that_came_twice_and_not_for_ever():
    camera = Camera()
    answers = [camera.show(PARKED) for _ in range(int(LONGEST_REUSE_S) + 5)]
    assert [number for number, one in enumerate(answers) if not one.is_reused] == [0, 1, 1 + LONGEST_REUSE_S]
    assert all(one.inferred.results[0].box == pytest.approx(PARKED, abs=4) for one in answers)
    assert not camera.show(PARKED, may_reuse=False).is_reused


@pytest.mark.parametrize("change", ["small object", "new version", "flicker"])
def test_answer_is_not_reused_after(change):
    camera = Camera()
    camera.model.flickers = change == "flicker"
    for _ in range(3):
        camera.show(PARKED)
    camera.model.version += change == "new version"
    assert not camera.show(PARKED, *[(40, 300, 48, 308)] * (change == "small object")).is_reused


@pytest.mark.parametrize(("masks", "runs"), [((), 5), ((CLOCK,), 2)])
def test_clock_under_a_mask_is_no_change(masks, runs):
    camera = Camera(masks=masks)
    for second in range(5):
        camera.show((10 + 16 * second, 10, 22 + 16 * second, 30))
    assert len(camera.model.shown) == runs


def test_only_the_tile_in_which_something_moves_is_inferred_beside_the_whole():
    camera = Camera(tiles=(3, 2))
    for _ in range(3):
        camera.show()
    camera.model.shown.clear()
    camera.show((20, 20, 60, 60))
    assert [region and region[:2] for region in camera.model.shown] == [None, (0, 0)]


def test_crop_of_a_parked_object_is_not_inferred_again_though_its_box_trembles_and_others_move():
    camera = Camera()
    for second in range(6):
        crop = Result(label="car", score=1, index=0, box=(290 + second % 2 * 2, 190, 370, 250 + second % 3))
        frames = scene(PARKED, (20 * second, 20, 20 * second + 40, 60), seed=second)
        (found,) = camera.detector.detect_in(camera.source, frames, second, [crop], may_reuse=True).inferred.results
        assert (found.within.box, found.box) == (crop.box, pytest.approx(PARKED, abs=2))
    assert len(camera.model.shown) == 2


@pytest.mark.parametrize("seed", range(4))
def test_tiles_find_an_object_of_any_size_and_place_once_and_whole(seed):
    chance = random.Random(seed)
    for width in (10, 10, 10, 30, 30, 90, 200):
        left, top = chance.randrange(640 - width), chance.randrange(360 - width)
        box = left, top, left + width, top + width
        assert len(Camera().show(box).inferred.results) == (width > 10)
        (found,) = Camera(tiles=(3, 3)).show(box).inferred.results
        assert found.box == pytest.approx(box, abs=4)


def test_region_around_zones_has_room_for_what_stands_in_them_and_its_tiles_cover_it():
    settings = SourceSettings(region="zones", zones=(YARD,), tiles=(2, 1))
    assert region_of(settings) == pytest.approx((0.05, 0, 0.95, 0.95))
    assert views_of(settings)[1:] == [(0.05, 0, 0.55, 0.95), (0.45, 0, 0.95, 0.95)]
    assert views_of(SourceSettings(region="zones")) == [(0, 0, 1, 1)]


def test_motion_outside_the_region_passes_no_frame_but_the_scene_is_not_still():
    gate, settings = MotionGate(), SourceSettings(motion=0.05, region=(0.5, 0.5, 1, 1))

    def passes(time_s, left, top):
        pixels = np.zeros((90, 160), np.uint8)
        pixels[top : top + 15, left : left + 15] = 200
        return gate.passes(Frame(Image.fromarray(pixels), ""), settings, time_s)

    assert [passes(step / 10, 10 * step, 5) for step in range(15)] == [True] + [False] * 14
    assert gate.still_share(settings) == 0
    assert passes(1.5, 100, 60)


@pytest.mark.parametrize(
    ("shapes", "matters"),
    [
        ({"lines": (DOOR,)}, False),
        ({"zones": (YARD,)}, False),
        ({"lines": (CountingLine(name="slant", start=(0.1, 0.9), end=(0.9, 0.1)),)}, True),
        ({"lines": (CountingLine(name="near", start=(0.52, 1), end=(0.52, 0)),)}, True),
        ({"track": True}, True),
    ],
)
def test_stirring_within_a_parked_object_is_no_motion_unless_it_could_hide_a_count(shapes, matters):
    settings = SourceSettings(motion=0.01, **shapes)
    tracker, gate, pixels = Scene(settings), MotionGate(), np.zeros((90, 160), np.uint8)
    for time_s in range(3):
        tracker.observe([Result(label="car", score=1, index=0, box=(48, 27, 80, 63))], (160, 90), time_s)
    gate.passes(Frame(Image.fromarray(pixels), ""), settings, 0)
    pixels[30:60, 50:78] = 200
    assert gate.has_changed(Frame(Image.fromarray(pixels), ""), settings, tracker.activity) is matters
    pixels[30:60, 80:90] = 200
    assert gate.has_changed(Frame(Image.fromarray(pixels), ""), settings, tracker.activity)


@pytest.mark.parametrize("is_moving", [False, True])
def test_what_is_counted_in_crops_may_move_within_a_parked_object(is_moving):
    class Session:
        def __init__(self, activity, **settings):
            self.source, self.activity = source("rtsp://camera/", **settings), activity

    bus, inner = Session(Activity(parked=((0, 0, 1, 1),))), Activity(is_moving=is_moving)
    assert activity_of({bus: None, Session(inner): bus}) == bus.activity
    assert activity_of({bus: None, Session(inner, lines=(DOOR,)): bus}) == inner


@pytest.mark.parametrize("light", [1, 0.15])
def test_main_stream_with_a_wider_view_is_told_from_the_sub_stream_even_at_night(light):
    def picture(seed):
        return Image.fromarray((GROUND * light + np.random.default_rng(seed).normal(8, 2, GROUND.shape)).astype("u1"))

    assert is_same_view(picture(0).resize((160, 120)), picture(1))
    assert not is_same_view(picture(0).crop((80, 0, 560, 360)).resize((160, 120)), picture(1))


def test_still_video_with_a_motion_gate_reuses_answers_and_says_so(stage, tmp_path):
    video = write_video(tmp_path / "a.mp4", [plain("red")] * 20 + [plain("green")], rate=1)
    seen = stage.play(source(video, motion=0.01, max_fps=50))
    assert (seen[-1].results[0].label, seen[-1].reused, seen[0].reused) == ("green", False, False)
    assert stage.counts["reused"] == sum(one.reused for one in seen) > 0


def test_tracker_predicts_between_detections_and_the_events_are_those_of_every_frame(stage, tmp_path):
    stage.workers["spots"] = Model(bright_spot)
    video = drawn(tmp_path / "a.mp4", [*range(10, 300, 2), *[None] * 50], 25)
    shapes = {"lines": (DOOR,), "zones": (YARD,)}
    stage.play(source(video, "spots", "every", **shapes), source(video, "spots", "some", detect_every=4, **shapes))
    every, some = ([one for one in stage.seen if one.source == name] for name in ("every", "some"))
    assert [one.frame for one in some] == list(range(195))
    assert some[-1].lines == {"door": Crossings(forward=1)}
    assert 0.5 < np.mean([one.reused for one in some]) <= 0.75
    for detected, predicted in zip(every[5:145], some[5:], strict=False):
        assert predicted.results[0].box == pytest.approx(detected.results[0].box, abs=2)
    events = [one for one in stage.records if isinstance(one, SceneEvent)]
    timeline = [[(one.kind, one.position_s) for one in events if one.source == name] for name in ("every", "some")]
    assert timeline[0] == timeline[1]
    assert [kind for kind, _ in timeline[0]] == ["entered", "crossed", "left"]


def test_masks_cover_a_source_that_reads_the_sub_stream_of_the_same_camera():
    small, other = (source(f"rtsp://camera/{path}", name=path) for path in ("small", "other"))
    main = source("rtsp://u:p@camera/main", sub_stream="/small", blur=("face",))
    assert [sources_that_hide(one, [main, small, other]) for one in (small, other)] == [[main], []]
