"""Counts through a real pipeline, with the motion gate, on drawn scenes and a stand-in model that reads the pixels."""

import numpy as np
import pytest
from PIL import Image

from edgeward_inference.pipeline.motion_gate import LONGEST_SKIP_S, MotionGate
from edgeward_inference.pipeline.ring_buffer import map_frame, yuv_planes
from edgeward_inference.sources.frames import Frame
from edgeward_protocol.mqtt.results import MAX_FRAME_RESULTS_BYTES, Crossings
from edgeward_protocol.mqtt.sources import CountingLine, SourceSettings, Zone
from edgeward_protocol.serving.calls import Inferred, Result
from edgeward_protocol.wire import encode
from tests.fleet.site import until
from tests.inference.cameras.footage import write_video
from tests.inference.cameras.harness import source

DOOR = CountingLine(name="door", start=(0.7, 1), end=(0.7, 0))
YARD = Zone(name="yard", points=((0.2, 0.2), (0.8, 0.2), (0.8, 0.8), (0.2, 0.8)))


class Model:
    """Stands where a worker does. `find` takes a frame's brightness and returns its results."""

    def __init__(self, find):
        self.find = find

    def ask(self, look, kind, seconds):
        results = self.find(yuv_planes(map_frame(look.frame), look.frame.size)[0])
        return Inferred(version="1", variant="portable", latency_ms=1, results=tuple(results)), b""


def bright_spot(light):
    rows, columns = np.nonzero(light > 128)
    if len(rows):
        box = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
        yield Result(label="car", score=0.9, index=0, box=tuple(map(float, box)))


def drawn(path, lefts, rate, size=(14, 28)):
    frames = np.zeros((len(lefts), 180, 320, 3), np.uint8)
    for pixels, left in zip(frames, lefts, strict=True):
        if left is not None:
            pixels[80 : 80 + size[1], left : left + size[0]] = 255
    return write_video(path, list(frames), rate=rate, preset="ultrafast")


def test_object_smaller_than_the_motion_gate_is_followed_over_a_line_and_leaves_its_zone(stage, tmp_path):
    stage.workers["spots"] = Model(bright_spot)
    video = drawn(tmp_path / "a.mp4", [None] * 5 + list(range(100, 250, 3)) + [None] * 300, 10)
    seen = stage.play(source(video, "spots", motion=0.05, zones=(YARD,), lines=(DOOR,)))
    assert max(frame.zones["yard"] for frame in seen) == 1
    assert (seen[-1].zones, seen[-1].lines) == ({"yard": 0}, {"door": Crossings(forward=1)})
    assert max(np.diff([frame.position_s for frame in seen])) < LONGEST_SKIP_S + 0.11
    assert stage.counts["still"] > 250


@pytest.mark.parametrize(("noise", "change", "passes"), [(0, 12, True), (5, 0, False), (5, 40, True)])
def test_motion_gate_sees_a_faint_change_in_a_clean_picture_and_none_in_noise(noise, change, passes):
    before, after = np.random.default_rng(0).normal(60, noise, (2, 90, 160))
    after[:30, :30] += change
    gate, frames = MotionGate(), [Frame(Image.fromarray(each.astype(np.uint8)), "") for each in (before, after)]
    assert [gate.passes(frame, SourceSettings(motion=0.04), 0) for frame in frames] == [True, passes]


def test_source_with_too_few_frames_for_its_line_is_degraded_and_one_with_enough_is_not(stage, tmp_path):
    stage.workers["spots"] = Model(bright_spot)

    def visits(name, rate):
        lefts = [left if left < 260 else None for left in range(40, 640, 100 // rate)] * 2
        video = drawn(tmp_path / f"{name}.mp4", lefts, rate, size=(50, 90))
        return source(video, "spots", name, lines=(DOOR,), loop=True, max_fps=200)

    stage.run(visits("slow", 1), visits("fast", 10))
    assert 'the frame rate, 1 a second, is too low for line "door"' in stage.reaches("degraded", "slow").reason
    until(lambda: any(one.source == "fast" and one.lines["door"].forward > 3 for one in stage.seen))
    assert (stage.reports["fast"].state, stage.reports["fast"].reason) == ("running", "")


def test_totals_outlast_a_kill_of_the_pipeline(stage, tmp_path):
    stage.workers["spots"] = Model(bright_spot)
    video = drawn(tmp_path / "a.mp4", [*range(180, 280, 8), *[None] * 20], 10)
    looping = source(video, "spots", lines=(DOOR,), loop=True, max_fps=200)
    stage.run(looping)
    until(lambda: stage.seen and stage.seen[-1].lines["door"].forward > 1)
    stage.pipeline.kill()
    stage.pipeline.stop()
    total = stage.seen[-1].lines["door"].forward
    stage.start()
    stage.run(looping)
    assert until(lambda: stage.seen)[0].lines["door"].forward in (total, total + 1)


def test_results_that_do_not_fit_a_message_are_counted_by_label_and_the_best_stay(stage, tmp_path):
    crowd = [
        Result(
            label=f"kind {n % 2}",
            score=n / 3000,
            index=0,
            box=(70 + n % 60 * 3, 40 + n // 60 * 2, 71 + n % 60 * 3, 41 + n // 60 * 2),
        )
        for n in range(3000)
    ]
    stage.workers["crowd"] = Model(lambda light: crowd)
    (frame,) = stage.play(source(drawn(tmp_path / "a.mp4", [None], 10), "crowd", zones=(YARD,)))
    assert MAX_FRAME_RESULTS_BYTES * 0.8 < len(encode(frame)) <= MAX_FRAME_RESULTS_BYTES
    assert frame.zones == {"yard": 3000}
    assert sum(one.label == "kind 0" for one in frame.results) + frame.omitted["kind 0"] == 1500
    assert min(one.score for one in frame.results) == sum(frame.omitted.values()) / 3000
