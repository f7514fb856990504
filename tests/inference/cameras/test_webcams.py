"""FFmpeg's own V4L2 reader, on a webcam whose driver is webcam.c."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import av
import pytest

from tests.inference.cameras.footage import plain

READ = """
import sys
from edgeward_inference.sources import container, video
from edgeward_protocol.errors import Unreachable
container.path_of = lambda url: sys.argv[1]
video.STALL_S = 2
try:
    for frame in video.read_video("/dev/video0"):
        pixel = frame.picture().getpixel((0, 0))
        print(frame.size, "rgb"[pixel.index(max(pixel))], abs(max(pixel) - 220) < 4)
except Unreachable as error:
    print(error)
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
def test_webcam_is_read_in_its_own_colours_and_its_stall_is_noticed(tmp_path):
    driver, device = tmp_path / "webcam.so", tmp_path / "device"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", driver, Path(__file__).with_name("webcam.c")], check=True)
    frames = [av.VideoFrame.from_ndarray(plain(colour, (256, 128)), "rgb24") for colour in ("red", "blue")]
    # FFmpeg's direct way from RGB to YUYV rounds down.
    frames = [frame.reformat(format="yuv422p") for frame in frames]
    device.write_bytes(b"".join(frame.to_ndarray(format="yuyv422").tobytes() for frame in frames))
    environment = os.environ | {"LD_PRELOAD": str(driver)}
    said = subprocess.check_output([sys.executable, "-c", READ, device], env=environment, text=True, timeout=500)
    assert said.splitlines() == [*["(256, 128) r True", "(256, 128) b True"] * 6, "the camera sends nothing"]
