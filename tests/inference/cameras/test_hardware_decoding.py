"""Finding a GPU that decodes. With `EDGEWARD_VAAPI_PREFIX`, real PyAV, FFmpeg and libva drive a stand-in driver."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest
from av.video.reformatter import VideoReformatter

from edgeward_agent.doctor.checks import check_video
from edgeward_agent.doctor.facts import gather_facts
from edgeward_agent.probes.video_decoding import SWITCH, VIDEO_PREFIX, decoding_devices, find_video_decoding
from edgeward_agent.probes.worker_command import worker_command
from edgeward_inference.sources.display import as_displayed
from edgeward_inference.sources.hardware_decoding import SAMPLE
from tests.inference.cameras.footage import write_video

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="VAAPI is for Linux")

READ = """
import json, sys
from edgeward_inference.sources.video import read_video
print(json.dumps([(f.decoder, int(f.pixels.to_ndarray().sum())) for f in read_video(*sys.argv[1:])]))
"""


def add_node(root, name="renderD128", driver="amdgpu"):
    (node := root / "dev/dri" / name).parent.mkdir(parents=True, exist_ok=True)
    node.symlink_to(os.devnull)
    (root / "sys/bus/drivers" / driver).mkdir(parents=True)
    (root / "sys/class/drm" / name / "device").mkdir(parents=True)
    (root / "sys/class/drm" / name / "device/driver").symlink_to(root / "sys/bus/drivers" / driver)
    return str(node)


def sample_frames():
    with av.open(io.BytesIO(SAMPLE), format="h264") as container:
        return list(container.decode(video=0))


def test_only_a_gpu_is_tried_and_the_operator_can_forbid_that(tmp_path):
    add_node(tmp_path, driver="zocl-drm")
    assert find_video_decoding(tmp_path, os.environ).probe is None
    assert [add_node(tmp_path, "renderD129")] == decoding_devices(tmp_path)
    assert find_video_decoding(tmp_path, {SWITCH: "off"}).probe is None


def test_doctor_names_the_command_that_brings_vaapi(tmp_path):
    add_node(tmp_path)
    (finding,) = check_video(gather_facts(tmp_path, tmp_path, os.environ))
    assert "has no vaapi" in finding.found
    assert f"micromamba create -y -p /{VIDEO_PREFIX} -c conda-forge python=3.{sys.version_info.minor}" in finding.fix


@pytest.mark.parametrize("color_range", [1, 2])
def test_frame_from_a_gpu_keeps_its_values(color_range):
    planar = av.VideoFrame.from_ndarray(np.random.default_rng(0).integers(0, 256, (48, 32), np.uint8), "yuv420p")
    frame = planar.reformat(format="nv12")
    frame.color_range, frame.colorspace = color_range, 1
    shown = as_displayed(frame, None, VideoReformatter())
    assert (shown.format.name, shown.color_range, shown.colorspace) == ("yuv420p", color_range, 1)
    np.testing.assert_array_equal(shown.to_ndarray(), planar.to_ndarray())


@pytest.fixture
def gpu(tmp_path):
    """The environment of a machine at `tmp_path` that has a render node and a PyAV with VAAPI."""
    if not (prefix := os.environ.get("EDGEWARD_VAAPI_PREFIX")):
        pytest.skip("EDGEWARD_VAAPI_PREFIX is not set")
    (tmp_path / VIDEO_PREFIX).parent.mkdir()
    (tmp_path / VIDEO_PREFIX).symlink_to(prefix)
    driver, source = tmp_path / "radeonsi_drv_video.so", Path(__file__).with_name("vaapi_driver.c")
    includes = [f"-I{prefix}/include", f"-I{prefix}/include/libdrm"]
    subprocess.run(["cc", "-shared", "-fPIC", *includes, source, "-o", driver], check=True)
    (frames := tmp_path / "frames").write_bytes(
        b"".join(f.to_ndarray(format="nv12").tobytes() for f in sample_frames())
    )
    return {**os.environ, "LD_PRELOAD": str(driver), "LIBVA_DRIVERS_PATH": str(tmp_path), "VAAPI_FRAMES": str(frames)}


def test_gpu_is_found_and_decodes_what_it_can_and_the_cpu_the_rest(tmp_path, gpu):
    node = add_node(tmp_path)
    video = find_video_decoding(tmp_path, gpu)
    assert (video.python, video.device) == (tmp_path / VIDEO_PREFIX / "bin/python", node)
    (tmp_path / "read.py").write_text(READ)
    (sample := tmp_path / "sample.h264").write_bytes(SAMPLE)

    def read(path):
        command = [*worker_command(video.python, "read"), path, node]
        return json.loads(subprocess.check_output(command, env=gpu | {"PYTHONPATH": str(tmp_path)}))

    assert read(sample) == [["h264 (vaapi)", frame.to_ndarray().sum()] for frame in sample_frames()]
    assert [decoder for decoder, _ in read(write_video(tmp_path / "high.mp4", 3))] == ["h264"] * 3


@pytest.mark.parametrize(
    ("fault", "words"), [("no driver", "does not decode H.264"), ("garbage", "wrong pixels"), ("crash", "status -6")]
)
def test_gpu_that_fails_is_not_used(tmp_path, gpu, fault, words):
    add_node(tmp_path)
    if fault == "garbage":
        (tmp_path / "frames").write_bytes(bytes(10**6))
    gpu |= {"no driver": {"LIBVA_DRIVERS_PATH": os.devnull}, "crash": {"VAAPI_FRAMES": ""}}.get(fault, {})
    video = find_video_decoding(tmp_path, gpu)
    assert (video.python, video.device) == (Path(sys.executable), None)
    assert words in video.probe.reason
