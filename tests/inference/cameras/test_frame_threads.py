"""A file gives the same frames on several threads as on one, also where it is damaged."""

import random

import av
import numpy as np
import pytest

from edgeward_inference.sources import frame_threads
from edgeward_inference.sources.frames import Frame
from edgeward_inference.sources.scaling import IS_PYAV_15
from edgeward_inference.sources.video import read_video
from tests.inference.cameras.footage import write_video

FRAMES = 20
X264 = "keyint=6:min-keyint=6:scenecut=0:b-adapt=0:"
X265 = X264 + "log-level=none:pools=none:"
ENCODINGS = {
    "h264": {"x264-params": X264 + "bframes=0"},
    "h264 with B-frames": {"x264-params": X264 + "bframes=2"},
    "h264 with open groups": {"x264-params": X264 + "bframes=3:open-gop=1"},
    "h265": {"codec": "libx265", "x265-params": X265 + "bframes=0"},
    "h265 with open groups": {"codec": "libx265", "x265-params": X265 + "bframes=3"},
    "mpeg4": {"codec": "mpeg4", "g": "6"},
}


def panning(path, **options):
    noise = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
    return write_video(path, [np.roll(noise, 2 * number, axis=1) for number in range(FRAMES)], **options)


def summary(path, threads):
    """Each frame's time and size, and its pixels unless it is flagged. Each failure's reason."""
    return [
        (one.position_s, one.size, one.is_patched or np.asarray(one.picture()).tobytes())
        if isinstance(one, Frame)
        else one.reason
        for one in read_video(str(path), threads=threads)
    ]


def overwrite_packet(whole, number, target):
    with av.open(str(whole)) as container:
        packet = list(container.demux(video=0))[number]
    data = bytearray(whole.read_bytes())
    data[packet.pos : packet.pos + packet.size] = random.Random(number).randbytes(packet.size)
    target.write_bytes(data)
    return target


@pytest.fixture
def openings(monkeypatch):
    opened, real = [], av.open
    monkeypatch.setattr(av, "open", lambda *args, **options: opened.append(args) or real(*args, **options))
    return opened


@pytest.fixture(params=ENCODINGS)
def encoding(request):
    if IS_PYAV_15 and "h265" in request.param:
        pytest.skip("PyAV 15 does not read H.265")
    return request.param


def test_damage_in_any_packet_gives_the_frames_and_flags_of_one_thread(tmp_path, encoding):
    whole = panning(tmp_path / "whole.mp4", **ENCODINGS[encoding])
    for number in range(1, FRAMES):
        damaged = overwrite_packet(whole, number, tmp_path / "damaged.mp4")
        expected = summary(damaged, 1)
        assert any(isinstance(one, str) for one in expected)
        if encoding == "h265 with open groups" and number in (11, 17):
            # These are key frames. FFmpeg makes up their leading frame only if it has seen two key frames before.
            expected.remove((number / 25, (96, 64), True))
        assert summary(damaged, 2) == summary(damaged, 4) == expected, f"packet {number}"


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize("name", ["a.avi", "a.asf", "a.flv", "a.mkv", "a.mp4", "a.mpg", "a.ts"])
def test_b_frames_have_their_times_in_order_in_each_container(tmp_path, name, threads):
    whole = panning(tmp_path / name, **ENCODINGS["h264 with B-frames"])
    assert [one[0] for one in summary(whole, threads)] == pytest.approx([number / 25 for number in range(FRAMES)])


def test_frames_of_a_turned_video_stay_upright_after_damage(tmp_path):
    if IS_PYAV_15:
        pytest.skip("PyAV 15 cannot write a rotation")
    whole = panning(tmp_path / "whole.mp4", turn=90, **ENCODINGS["h264"])
    frames = summary(overwrite_packet(whole, 8, tmp_path / "damaged.mp4"), 4)
    assert [one[1] for one in frames if not isinstance(one, str)] == [(64, 96)] * (FRAMES - 1)


def test_sound_file_stays_on_its_threads(tmp_path, openings, encoding):
    whole = panning(tmp_path / "a.mp4", **ENCODINGS[encoding])
    expected = summary(whole, 1)
    openings.clear()
    assert (summary(whole, 4), len(expected), len(openings)) == (expected, FRAMES, 1)


@pytest.mark.parametrize(("name", "limit"), [("a.h264", 10**6), ("a.mp4", 8000)])
def test_file_without_timestamps_or_with_large_groups_goes_on_whole(tmp_path, monkeypatch, openings, name, limit):
    monkeypatch.setattr(frame_threads, "MAX_BACKLOG_BYTES", limit)
    whole = panning(tmp_path / name, **{"x264-params": "bframes=2:qp=20"})
    expected = summary(whole, 1)
    openings.clear()
    assert (summary(whole, 4), len(expected), len(openings)) == (expected, FRAMES, 2)
