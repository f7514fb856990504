"""A still scene is not decoded, and no motion is lost by that. Real encoders and decoders, on a drawn scene."""

import threading
import time
from collections import deque
from contextlib import contextmanager
from fractions import Fraction
from functools import cache
from itertools import count

import av
import numpy as np
import pytest
from av.video.frame import PictureType

from edgeward_inference.camera_health.monitor import CameraMonitor
from edgeward_inference.pipeline.motion_gate import MotionGate
from edgeward_inference.scenes.scene import Activity
from edgeward_inference.sources import packet_gate
from edgeward_inference.sources.decoder import Decoder
from edgeward_inference.sources.frames import Frame
from edgeward_inference.sources.packet_gate import PacketGate
from edgeward_inference.sources.scaling import IS_PYAV_15
from edgeward_inference.sources.video import LagLimiter
from edgeward_protocol.mqtt.pictures import FetchedEvidence, FetchEvidence, Snapped, Snapshot
from edgeward_protocol.mqtt.results import Crossings
from edgeward_protocol.mqtt.scenes import SceneEvent, ScenePeriod
from edgeward_protocol.mqtt.sources import SourceSettings
from tests.fleet.site import until
from tests.inference.cameras.harness import source
from tests.inference.cameras.rtsp import RtspServer, needs_mediamtx
from tests.inference.cameras.test_counting import DOOR, Model, bright_spot

RATE, SHARE = 25, 0.01
GATED = SourceSettings(motion=SHARE)
ROOM = np.random.default_rng(0).integers(20, 110, (96, 160), np.uint8).repeat(2, 0).repeat(2, 1)
STILL, PASSAGE = (None,), tuple(range(10, 290, 20))
VISIT = STILL * 130 + PASSAGE + STILL * 106
"""It begins and ends between two key frames that are a second apart."""


def room(left, noise=0):
    pixels = np.full((288, 320), 128, np.uint8)
    pixels[:192] = ROOM + noise
    if left is not None:
        pixels[80:130, left : left + 24] = 235
    return av.VideoFrame.from_ndarray(pixels, "yuv420p")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    @cache
    def record(lefts, params="keyint=25", codec="libx264", noise=0, keys=()):
        path, chance = tmp_path_factory.mktemp("footage") / "a.mkv", np.random.default_rng(0)
        params = f"scenecut=0:{params}" + (":log-level=none" if codec == "libx265" else "")
        options = {"preset": "superfast", "tune": "zerolatency", f"{codec[3:]}-params": params}
        with av.open(str(path), "w") as container:
            stream = container.add_stream(codec, RATE, options if codec != "mjpeg" else {"strict": "-1"})
            stream.width, stream.height, stream.pix_fmt = 320, 192, "yuv420p"
            for number, left in enumerate(lefts):
                frame = room(left, chance.integers(0, noise + 1, ROOM.shape))
                frame.pts, frame.time_base = number, Fraction(1, RATE)
                frame.pict_type = PictureType.I if number in keys else PictureType.NONE
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        return path

    return record


class Watcher:
    """Plays a file through the packet gate and a motion gate, as if its packets came at their times."""

    def __init__(self, path, needs_frames=lambda number: False, delay_s=lambda number: 0, is_late=lambda number: False):
        self.gate, self.needs_frames, self.number, self.still = MotionGate(), needs_frames, 0, 0
        self.frames, self.passed, self.decoded_at = {}, [], {}
        began_s = time.monotonic() - 1000
        with av.open(str(path)) as container:
            packets = PacketGate(Decoder(container.streams.video[0], is_live=True), self)
            for self.number, packet in enumerate(container.demux(video=0)):
                stamp_s = self.number / RATE
                if is_late(self.number):
                    packets.skip(packet)
                    continue
                for frame in packets.feed(packet, stamp_s, began_s + stamp_s + delay_s(self.number), has_waited=True):
                    number = round(frame.stream_time_s * RATE)
                    assert number > max(self.frames, default=-1)
                    if frame.late_s:
                        assert frame.uptime_s - frame.late_s == pytest.approx(began_s + number / RATE, abs=1e-3)
                    self.frames[number], self.decoded_at[number] = frame, self.number
                    self.passed += [number] * self.gate.passes(frame, GATED, number / RATE)
        with av.open(str(path)) as container:
            whole = [frame.to_ndarray() for frame in container.decode(video=0)]
        assert len(self.frames) + self.still + sum(map(is_late, range(len(whole)))) == len(whole)
        for number, frame in self.frames.items():
            assert not frame.is_patched
            assert np.array_equal(frame.pixels.to_ndarray(), whole[number])

    def still_share(self):
        return self.gate.still_share(GATED, Activity(self.needs_frames(self.number)))

    def has_changed(self, frame):
        return self.gate.has_changed(frame, GATED)

    def changes(self):
        return self.gate.changes

    def count_still(self, frames):
        self.still += frames


CODECS = [
    ("libx264", "keyint=25"),
    ("libx264", "keyint=25:ref=3"),
    pytest.param("libx265", "keyint=25:open-gop=0", marks=pytest.mark.skipif(IS_PYAV_15, reason="H.265 is refused")),
    pytest.param("libx265", "keyint=25:open-gop=1", marks=pytest.mark.skipif(IS_PYAV_15, reason="H.265 is refused")),
]


@pytest.mark.parametrize(("codec", "params"), CODECS)
def test_passage_between_two_key_frames_is_seen_from_its_start_and_the_rest_is_not_decoded(recorded, codec, params):
    seen = Watcher(recorded(VISIT, params, codec))
    assert set(range(130, 145)) <= set(seen.passed)
    assert seen.decoded_at[130] < 134
    assert [number for number in seen.frames if 100 <= number <= 125 or 200 <= number <= 225] == [100, 125, 200, 225]


@pytest.mark.parametrize(("codec", "params"), CODECS)
def test_change_that_sizes_do_not_show_is_found_at_the_next_key_frame_and_seen_from_its_start(recorded, codec, params):
    seen = Watcher(recorded(STILL * 149 + (100,) * 30, params, codec))
    assert 149 in seen.passed
    assert seen.decoded_at[126] == 150


@pytest.mark.parametrize(
    "how",
    [
        {"params": "keyint=25:bitrate=600:vbv-maxrate=600:vbv-bufsize=600", "noise": 4},
        {"params": "keyint=25:bitrate=100:vbv-maxrate=100:vbv-bufsize=100:nal-hrd=cbr:qpmin=20"},
        {"params": "keyint=25:intra-refresh=1"},
        {"params": "keyint=25:bframes=2"},
        {"params": "keyint=1"},
        {"codec": "mjpeg"},
    ],
    ids=["constant bit rate", "padded", "intra refresh", "B-frames", "only key frames", "MJPEG"],
)
def test_stream_without_a_signal_is_decoded_in_full(recorded, how):
    seen = Watcher(recorded(VISIT[:180], **how))
    assert (seen.still, [frame for frame in seen.frames.values() if frame.pause_s]) == (0, [])


@pytest.mark.parametrize(("limit", "value"), [("LONGEST_GROUP_S", 0.9), ("MAX_PACKETS", 20), ("MAX_BYTES", 1000)])
def test_group_past_a_limit_is_not_held(recorded, monkeypatch, limit, value):
    monkeypatch.setattr(packet_gate, limit, value)
    assert all(number == at for number, at in Watcher(recorded(VISIT)).decoded_at.items())


def test_packets_are_decoded_when_a_key_frame_is_overdue(recorded):
    seen = Watcher(recorded(STILL * 200, "keyint=200:min-keyint=1", keys=range(0, 126, 25)))
    assert 150 < seen.decoded_at[126] < 160


def test_network_jitter_starts_no_catch_up(recorded):
    seen = Watcher(recorded(VISIT), delay_s=lambda number: 0.5 * (120 <= number <= 125))
    assert [number for number in seen.frames if 100 <= number <= 125] == [100, 125]


def test_sizes_that_missed_motion_are_no_longer_trusted(recorded, monkeypatch):
    monkeypatch.setattr(packet_gate.PacketSizes, "shows_motion", lambda *_: False)
    seen = Watcher(recorded(STILL * 140 + PASSAGE + STILL * 76 + PASSAGE + STILL * 10))
    assert {*range(140, 154), *range(230, 244)} <= set(seen.passed)


def test_slow_changes_that_sizes_do_not_show_leave_them_trusted(recorded, monkeypatch):
    monkeypatch.setattr(packet_gate.PacketSizes, "shows_motion", lambda *_: False)
    seen = Watcher(recorded(STILL * 128 + (40,) * 8 + (80,) * 8 + (120,) * 60))
    assert {128, 136, 144} <= set(seen.passed)
    assert [number for number in seen.frames if 150 <= number <= 200] == [150, 175, 200]


def test_watcher_that_asks_for_frames_gets_them_from_the_last_key_frame(recorded):
    seen = Watcher(recorded(VISIT), lambda number: number in (110, 111))
    assert [seen.decoded_at[number] for number in (101, 110, 111)] == [110, 110, 111]
    assert [number for number in seen.frames if 112 <= number <= 125] == [125]


@pytest.mark.parametrize(("codec", "params"), CODECS)
def test_scene_that_came_to_rest_within_a_group_is_caught_up_from_there_if_the_next_key_frame_differs(
    recorded, codec, params
):
    seen = Watcher(recorded(STILL * 149 + (100,) * 30, params, codec), lambda number: 125 <= number <= 130)
    assert (seen.decoded_at[130], seen.decoded_at[131], 149 in seen.passed) == (130, 150, True)


@pytest.mark.parametrize(("group", "gap"), [(12, 50), (25, 50), (38, 50), (50, 50), (100, 100)])
def test_model_sees_a_frame_every_two_seconds_or_each_key_frame(recorded, group, gap):
    seen = Watcher(recorded(STILL * (50 + 5 * group), f"keyint={group}"))
    assert seen.still
    assert max(np.diff(seen.passed)) <= gap + 1


@pytest.mark.parametrize("pause_s", [1, 2, 3, 4])
def test_camera_health_samples_key_frames_as_often_as_other_frames(tmp_path, monkeypatch, pause_s):
    monitor, samples = CameraMonitor(tmp_path / "view", "camera"), []
    monkeypatch.setattr(monitor, "_learn", lambda *_: samples.append(1))
    monkeypatch.setattr("edgeward_inference.camera_health.monitor.diagnose", lambda *_: None)
    for now_s in range(0, 120, pause_s):
        monitor.observe(Frame(room(None), "h264", pause_s=pause_s), SourceSettings(), now_s)
    assert 27 <= len(samples) <= 32


@pytest.mark.parametrize(("lefts", "is_learned"), [(STILL * 100, True), (STILL * 40 + (50,) * 25 + (150,) * 35, False)])
def test_sizes_are_learned_from_groups_that_an_overloaded_decoder_skipped_unless_the_picture_changed(
    recorded, lefts, is_learned
):
    seen = Watcher(recorded(lefts + lefts[-1:]), is_late=lambda number: number < 75 and number % 25 > 10)
    assert (80 not in seen.frames) == is_learned


def test_reads_that_an_overloaded_processor_slows_down_do_not_hide_a_growing_delay():
    lag = LagLimiter()
    assert any(lag.should_skip(n / 25, 100 + n / 10, 0.015, is_key=False) for n in range(30))


def test_slow_catch_up_makes_no_packets_be_skipped():
    lag = LagLimiter()
    lag.should_skip(0, 100, 0.04, is_key=False)
    lag.excuse(1.5)
    assert not any(lag.should_skip(n / 25, 101.5 + n / 50, 0, is_key=False) for n in range(1, 76))
    assert lag.should_skip(3.04, 104.5, 0, is_key=False)


@contextmanager
def live_room(folder):
    """Yield a camera's URL, and a queue of the places at which it will show an object after its next key frame."""
    server, lefts, off = RtspServer(folder, {"user": "secret"}), deque(), threading.Event()

    def send():
        options = {"preset": "superfast", "tune": "zerolatency", "x264-params": "keyint=25:scenecut=0"}
        with av.open(server.url(), "w", "rtsp", {"rtsp_transport": "tcp"}) as container:
            stream, is_showing = container.add_stream("libx264", RATE, options), False
            stream.width, stream.height = 320, 192
            for number in count():
                if off.wait(1 / RATE):
                    return
                is_showing = bool(lefts) and (is_showing or number % 25 == 5)
                frame = room(lefts.popleft() if is_showing else None)
                frame.pts = number
                container.mux(stream.encode(frame))

    (camera := threading.Thread(target=send)).start()
    try:
        yield server.url("user:secret"), lefts
    finally:
        off.set()
        camera.join()
        server.stop()


@pytest.mark.slow
@needs_mediamtx
def test_sources_that_share_a_still_camera_watch_it_count_a_passage_and_keep_its_clip(stage, tmp_path):
    stage.workers["spots"] = Model(bright_spot)

    def own(name):
        return [one for one in stage.seen if one.source == name]

    def rests():
        """The cap skips every second frame that is decoded."""
        last = [stage.counts.copy()]

        def has_rested():
            last.append(stage.counts.copy())
            return (new := last[-1] - last[-2])["still"] >= 40 and new["skipped"] < 2

        until(has_rested)

    with live_room(tmp_path) as (url, lefts):
        gated = {"motion": SHARE, "lines": (DOOR,)}
        sources = source(url, "spots", evidence="clip", **gated), source(url, "spots", "capped", max_fps=12, **gated)
        stage.run(*sources)
        rests()
        assert stage.fetch(Snapshot(source="camera"), Snapped, "spots")[0].stale == ""
        lefts.extend(range(100, 290, 10))
        until(lambda: all(own(name)[-1].lines == {"door": Crossings(forward=1)} for name in ("camera", "capped")))
        assert next(one for one in own("camera") if one.results).results[0].box[0] == 100
        event = until(lambda: [one for one in stage.records if isinstance(one, SceneEvent) and one.evidence])[0]
        clip = stage.fetch(FetchEvidence(event=event.id, kind="clip"), FetchedEvidence, "spots")[1]
        (tmp_path / "clip.mp4").write_bytes(clip)
        with av.open(str(tmp_path / "clip.mp4")) as container:
            assert sum(1 for _ in container.decode(video=0)) >= 6 * RATE
        rests()
        assert max(np.diff([one.time for one in own("camera")])) < 2.5
        assert stage.counts["skipped"] > 20 > stage.counts["dropped"]

        stage.run(*sources, source(url, "spots", "ungated"))
        until(lambda: list(np.diff([one.frame for one in own("ungated")])).count(1) > RATE)
        stage.run()
    periods = [one for one in stage.records if isinstance(one, ScenePeriod) and one.source == "camera"]
    watched_s = own("camera")[-1].time - own("camera")[0].time
    assert sum(one.watched_s for one in periods) == pytest.approx(watched_s, abs=0.5)
