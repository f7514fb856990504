"""RTSP as real cameras and recorders bend it."""

from contextlib import closing
from itertools import islice, pairwise

import numpy as np
import pytest

from edgeward_inference.sources.frames import Frame
from edgeward_inference.sources.video import read_video
from edgeward_protocol.errors import BadInput, Unauthenticated
from tests.inference.cameras.quirky_camera import GROUP, TICKS, QuirkyCamera

pytestmark = pytest.mark.slow

HOURS = 10_000 * 90_000


def assert_plays(camera, count=15):
    """Every frame comes, whole and in order."""
    with camera, closing(read_video(camera.url())) as stream:
        frames = list(islice(stream, count))
    assert all(isinstance(frame, Frame) and not frame.is_patched for frame in frames)
    colours = [np.argmax(frame.picture().getpixel((5, 5))) for frame in frames]
    assert [(after - before) % 3 for before, after in pairwise(colours)] == [1] * (count - 1)


STAMPS = {
    "constant": lambda n: 1234,
    "wrapping": lambda n: 2**32 + (n - 20) * TICKS,
    "reset": lambda n: HOURS * (n < 20) + n * TICKS,
    "single frames hours ahead": lambda n: n * TICKS + HOURS * (n % 25 == 20),
    "single frames hours behind": lambda n: HOURS + n * TICKS - HOURS * (n % 25 == 20),
    "milliseconds": lambda n: n * 20,
}


@pytest.mark.parametrize("stamp", STAMPS.values(), ids=STAMPS)
def test_wrong_time_stamps_cost_no_frame(stamp):
    assert_plays(QuirkyCamera(stamp=stamp), 75)


@pytest.mark.parametrize(
    "tracks", [("audio", "video"), ("metadata", "audio", "video"), ("video", "silent video"), ("silent video", "video")]
)
def test_video_is_found_in_any_order_of_tracks(tracks):
    assert_plays(QuirkyCamera(tracks=tracks))


@pytest.mark.parametrize("sprop", [True, False])
def test_stream_that_starts_between_key_frames_gives_no_damaged_frame(sprop):
    assert_plays(QuirkyCamera(first=5, sprop=sprop))


@pytest.mark.parametrize(
    "schemes",
    [["Basic"], ["MD5"], ["MD5 qop"], ["MD5", "Basic"], ["SHA-256"], ["SHA-256 qop"], ["MD5", "SHA-256", "Basic"]],
    ids=str,
)
def test_each_kind_of_authentication_works_and_a_wrong_password_is_tried_once(schemes):
    camera = QuirkyCamera(schemes=schemes)
    with pytest.raises(Unauthenticated):
        next(read_video(camera.url("wrong")))
    assert camera.failed_logins == 1
    assert_plays(camera)
    assert camera.failed_logins == 1


def test_camera_that_sends_only_over_udp_says_so():
    with QuirkyCamera(tcp=False) as camera, pytest.raises(BadInput, match="does not send RTSP over TCP"):
        next(read_video(camera.url()))


@pytest.mark.parametrize("threads", [1, 4])
def test_frame_that_lacks_its_end_is_marked_until_the_next_key_frame_on_any_device(threads):
    with QuirkyCamera(cut=4) as camera, closing(read_video(camera.url(), threads=threads)) as stream:
        frames = list(islice(stream, GROUP + 2))
    assert [frame.is_patched for frame in frames] == [False] * 4 + [True] * (GROUP - 4) + [False] * 2
