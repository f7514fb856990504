"""Video is read as FFmpeg's own tools show it."""

import gc
import shutil
import subprocess
from fractions import Fraction

import av
import numpy as np
import pytest

from edgeward_inference.sources.frames import Frame
from edgeward_inference.sources.model_input import crop
from edgeward_inference.sources.scaling import IS_PYAV_15, plane_pixels
from edgeward_inference.sources.video import read_video
from edgeward_protocol.errors import BadInput
from tests.inference.cameras.footage import plain, write_video

CORNERS = np.vstack([np.hstack([plain("red"), plain("green")]), np.hstack([plain("blue"), plain("red") * 0])])


def encoded(path, frames, prepare):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=25, options={"preset": "ultrafast"})
        stream.width, stream.height = frames[0].width, frames[0].height
        prepare(stream)
        for frame in (*frames, None):
            container.mux(stream.encode(frame))
    return str(path)


def first_picture(path):
    return np.asarray(next(read_video(path)).picture()).astype(int)


@pytest.mark.skipif(IS_PYAV_15, reason="it cannot write a display matrix")
@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_turned_and_mirrored_video_is_upright(tmp_path, degrees, is_mirrored):
    frames = [av.VideoFrame.from_ndarray(CORNERS, "rgb24")]
    path = encoded(tmp_path / "a.mp4", frames, lambda stream: stream.set_display_rotation(degrees, hflip=is_mirrored))
    expected = np.rot90(CORNERS, degrees // 90)[:, :: -1 if is_mirrored else 1]
    assert np.abs(first_picture(path) - expected).mean() < 8
    if ffmpeg := shutil.which("ffmpeg"):
        command = [ffmpeg, "-v", "error", "-i", path, "-f", "rawvideo", "-pix_fmt", "rgb24", "-"]
        shown = np.frombuffer(subprocess.check_output(command, stdin=subprocess.DEVNULL), np.uint8)
        assert np.abs(first_picture(path).ravel() - shown).mean() < 8


@pytest.mark.parametrize(("aspect", "width"), [(Fraction(2), 384), (Fraction(2, 3), 128), (Fraction(1), 192)])
def test_pixels_are_made_square(tmp_path, aspect, width):
    frames = [av.VideoFrame.from_ndarray(CORNERS, "rgb24")]
    path = encoded(tmp_path / "a.mp4", frames, lambda one: setattr(one.codec_context, "sample_aspect_ratio", aspect))
    picture = first_picture(path)
    assert picture.shape == (128, width, 3)
    assert np.abs(picture[[5, 5], [5, -5]] - CORNERS[[5, 5], [5, -5]]).max() < 6


@pytest.mark.parametrize(("size", "matrix"), [((1280, 720), "ITU709"), ((720, 576), "ITU601")])
def test_video_without_a_colour_tag_has_the_matrix_of_its_size(tmp_path, size, matrix):
    tagged = av.VideoFrame.from_ndarray(plain("green", size), "rgb24").reformat(format="yuv420p", dst_colorspace=matrix)
    path = encoded(tmp_path / "a.mp4", [av.VideoFrame.from_ndarray(tagged.to_ndarray(), "yuv420p")], lambda _: None)
    assert np.abs(first_picture(path)[9, 9] - (20, 220, 20)).max() < 5


def test_transport_stream_that_starts_late_begins_at_zero(tmp_path):
    frames = [av.VideoFrame.from_ndarray(CORNERS, "rgb24") for _ in range(50)]
    for number, frame in enumerate(frames, 25 * 3600):
        frame.pts = number
    path = encoded(tmp_path / "a.ts", frames, lambda _: None)
    assert [frame.position_s for frame in read_video(path)] == pytest.approx([number / 25 for number in range(50)])


def test_frames_are_freed_without_the_garbage_collector(tmp_path):
    path = str(write_video(tmp_path / "a.mp4", 30))
    gc.collect()
    gc.disable()
    try:
        before = sum(type(each) is av.VideoFrame for each in gc.get_objects())
        assert sum(1 for _ in read_video(path)) == 30
        assert sum(type(each) is av.VideoFrame for each in gc.get_objects()) - before < 5
    finally:
        gc.enable()


@pytest.mark.parametrize("number", [4, 5])
@pytest.mark.parametrize("damage", ["zeroed", "missing"])
def test_damaged_h265_is_marked_until_the_next_key_frame(tmp_path, damage, number):
    noise = list(np.random.default_rng(0).integers(0, 256, (12, 64, 96, 3), np.uint8))
    settings = {"x265-params": "keyint=4:min-keyint=4:bframes=0:scenecut=0:log-level=none:pools=none"}
    whole = write_video(tmp_path / "whole.mp4", noise, codec="libx265", **settings)
    if IS_PYAV_15:
        with pytest.raises(BadInput, match=r"set the camera to H\.264"):
            next(read_video(str(whole)))
        return
    assert [frame.is_patched for frame in read_video(str(whole))] == [False] * 12
    with av.open(str(whole)) as container, av.open(str(tmp_path / "a.mp4"), "w") as copy:
        stream = copy.add_stream_from_template(container.streams.video[0])
        for place, packet in enumerate(list(container.demux())[:-1]):
            if place == number:
                if damage == "missing":
                    continue
                packet.update(bytes(packet)[: packet.size // 2].ljust(packet.size, b"\0"))
            packet.stream = stream
            copy.mux(packet)
    frames = [frame for frame in read_video(str(tmp_path / "a.mp4")) if isinstance(frame, Frame)]
    marked = [round(frame.position_s * 25) for frame in frames if frame.is_patched]
    assert marked == list(range(number + (damage == "missing"), 8))


@pytest.mark.parametrize("height", [2, 4, 6, 50])
def test_crop_of_any_even_height_has_just_the_pixels_of_its_region(height):
    frame = av.VideoFrame.from_ndarray(np.random.default_rng(0).integers(0, 256, (96, 64), np.uint8), "yuv420p")
    for part, whole, step in zip(crop(frame, (2, 4, 20, 4 + height)).planes, frame.planes, (1, 2, 2), strict=True):
        wanted = plane_pixels(whole)[4 // step : (4 + height) // step, 2 // step : 20 // step]
        assert np.array_equal(plane_pixels(part), wanted)
