"""URLs, the lag rule, video as a tensor, and the backlog."""

import base64
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from edgeward_agent.cameras.outbox import Backlog, FrameRun
from edgeward_bundles.task import Task
from edgeward_inference.pipeline.frame_queue import FrameQueue
from edgeward_inference.pipeline.ring_buffer import RingBuffer
from edgeward_inference.pipeline.source_session import NumberedFrame
from edgeward_inference.serving import frame_inference
from edgeward_inference.sources import hardware_decoding
from edgeward_inference.sources.frames import Frame
from edgeward_inference.sources.video import LagLimiter, read_video
from edgeward_inference.tasks.preprocessing import preprocess
from edgeward_inference.workload import Workload
from edgeward_protocol.errors import EdgewardError
from edgeward_protocol.mqtt.results import FrameResults
from edgeward_protocol.serving.tensors import TensorSpec
from edgeward_protocol.serving.worker import Look
from edgeward_protocol.source_urls import redact_url, stream_url_variants
from edgeward_protocol.wire import encode
from tests.inference.cameras.footage import write_video


@given(st.text("@:/%# ?&=\\[]X4é", min_size=1))
def test_no_password_is_shown_or_changes_the_host(password):
    url = f"rtsp://admin:{password}@cam:554/live"
    assert redact_url(url) == "rtsp://admin:***@cam:554/live"
    assert all(re.fullmatch(r"rtsp://admin:[\w%]+@cam:554/live", each) for each in stream_url_variants(url))
    in_query = f"rtsp://cam:554/live?user=a&password={password.replace('&', 'X')}&channel=1"
    assert redact_url(in_query) == "rtsp://cam:554/live?user=a&password=***&channel=1"
    assert stream_url_variants(in_query) == (in_query.replace(" ", "%20"),)


def test_password_with_every_odd_character_reaches_the_camera_whole():
    def camera(listener):
        with listener.accept()[0] as connection, connection.makefile("rb") as lines:
            for line in lines:
                if line.startswith(b"Authorization: Basic "):
                    return base64.b64decode(line.split()[-1])
                if line == b"\r\n":
                    connection.sendall(b'RTSP/1.0 401 No\r\nCSeq: 1\r\nWWW-Authenticate: Basic realm="a"\r\n\r\n')
        return None

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        heard = pool.submit(camera, listener)
        with pytest.raises(EdgewardError) as failure:
            next(read_video(f"rtsp://me@site:Xy@Zq:Wv/Uk%Tj# Sh+@127.0.0.1:{listener.getsockname()[1]}/live"))
    assert heard.result() == b"me@site:Xy@Zq:Wv/Uk%Tj# Sh+"
    assert "Xy" not in str(failure.value)


def test_cpu_decodes_where_vaapi_does_not_start(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware_decoding, "hwdevices_available", lambda: ["vaapi"])
    frames = list(read_video(str(write_video(tmp_path / "a.mp4", 3)), str(tmp_path / "renderD128")))
    assert [frame.decoder for frame in frames] == ["h264"] * 3


@pytest.mark.parametrize(("decoding_s", "clock"), [(0.01, 1), (0.01, 1.0005), (0.06, 1)])
def test_delay_stays_short_and_only_a_decoder_that_is_too_slow_skips(decoding_s, clock):
    lag, now, delays, decoded = LagLimiter(), 0.0, [], []
    for number in range(100_000):
        arrival = number * 0.04 * clock
        waited_s, now = max(0.0, arrival - now), max(now, arrival)
        if not lag.should_skip(number * 0.04, now, waited_s, is_key=number % 50 == 0):
            assert number % 50 == 0 or decoded[-1] == number - 1
            delays.append(now - arrival)
            decoded.append(number)
            now += decoding_s
    assert max(delays) < 1.1
    assert len(decoded) == 100_000 if decoding_s < 0.04 else len(decoded) > 40_000


@pytest.mark.parametrize(
    ("task", "dtype", "shape"),
    [
        ({"resize": "letterbox-corner", "colour": "bgr", "filter": "linear"}, "float32", (1, 3, 48, 48)),
        ({"resize": "letterbox", "mean": (10, 60, 200), "deviation": (1, 2, 1)}, "float32", (2, 3, 48, 48)),
        ({"resize": "crop", "short_side": 60, "filter": "bicubic"}, "uint8", (1, 48, 48, 3)),
        ({"colour": "grey"}, "float16", (1, 1, 48, 48)),
    ],
)
@pytest.mark.parametrize(("space", "levels"), [("ITU601", "MPEG"), ("ITU709", "MPEG"), ("ITU601", "JPEG")])
def test_video_becomes_the_tensor_that_the_same_picture_would(tmp_path, task, dtype, shape, space, levels):
    corners = np.array([[[250, 10, 10], [10, 250, 10]], [[10, 10, 250], [240, 240, 240]]], np.uint8)
    picture = Image.fromarray(corners).resize((320, 180), Image.Resampling.BILINEAR)
    video = av.VideoFrame.from_image(picture).reformat(format="yuv420p", dst_colorspace=space, dst_color_range=levels)
    video.colorspace, video.color_range = {"ITU601": 6, "ITU709": 1}[space], {"MPEG": 1, "JPEG": 2}[levels]
    task, spec = Task(kind="classify", size=(48, 48), **task), TensorSpec(name="x", dtype=dtype, shape=shape)
    fed, ring = [], RingBuffer(1, tmp_path)
    with ring.holding(video) as held:
        for region in (None, (100, 20, 200, 160)):
            look = Look(frame=held, region=region)
            frame_inference.run_on_frame(
                look, b"", Workload(lambda given: fed.append(given["x"].copy()) or {"y": np.ones((1, 2))}, [spec], task)
            )
            expected = preprocess(picture.crop(region), task, spec)[0]
            assert fed[-1].dtype == expected.dtype
            assert np.abs(fed[-1].astype(float) - expected).mean() < 3
    ring.release()


@pytest.mark.parametrize("size", [(320, 180), (640, 360), (1920, 1080)])
@pytest.mark.parametrize("how", ["linear", "bilinear"])
def test_scaling_video_moves_nothing(tmp_path, size, how):
    (width, height), fed, ring = size, [], RingBuffer(1, tmp_path)
    y, x = np.indices((height, width)) + 0.5
    spot = 255 * np.exp(-((x - width / 2) ** 2 + (y - height / 2) ** 2) / (width / 20) ** 2)
    video = av.VideoFrame.from_image(Image.fromarray(spot.astype(np.uint8)).convert("RGB")).reformat(format="yuv420p")
    task, spec = Task(kind="classify", size=(416, 234), filter=how), TensorSpec(name="x", dtype="float32", shape=None)
    with ring.holding(video) as held:
        frame_inference.run_on_frame(
            Look(frame=held),
            b"",
            Workload(lambda given: fed.append(given["x"]) or {"y": np.ones((1, 2))}, [spec], task),
        )
    ring.release()
    centre = [np.average(axis + 0.5, weights=fed[0][0, 1]) for axis in np.indices((234, 416))]
    assert centre == pytest.approx([117, 208], abs=0.1)


def run_of(first, count, stream="run"):
    fields = {"workload": "w", "source": "s", "time": 0, "size": (1, 1), "version": "1", "variant": "v"}
    frames = [FrameResults(frame=n, latency_ms=1, results=(), **fields) for n in range(first, first + count)]
    return FrameRun(stream, first, first + count - 1, b",".join(map(encode, frames)))


def test_backlog_keeps_the_newest_within_its_bound_and_gives_each_once_in_order(tmp_path):
    backlog = Backlog(tmp_path / "results", max_bytes=500_000)
    lost = sum(backlog.add([run_of(first, 100)]) for first in range(1, 10_000, 100))
    lost += backlog.add([FrameRun("next", 1, 1, b"{rotten"), run_of(2, 1, "next")])
    backlog.close()
    assert (tmp_path / "results").stat().st_size < 550_000
    backlog, sent = Backlog(tmp_path / "results"), []
    while run := backlog.oldest():
        assert run == run_of(run.first, run.last - run.first + 1, run.stream)
        sent += [(run.stream, number) for number in range(run.first, run.last + 1)]
        backlog.confirm(run.stream, run.last)
    assert 5000 < lost < 9000
    assert sent == [*(("run", number) for number in range(lost + 1, 10_001)), ("next", 2)]
    backlog.close()


@pytest.mark.parametrize(("place", "counts"), [(None, True), (0, False)], ids=["camera", "file"])
def test_waiting_for_a_lane_is_latency_only_for_a_camera(place, counts):
    mailbox, now_s = FrameQueue(), time.monotonic()
    mailbox.put(NumberedFrame(Frame(Image.new("RGB", (2, 2)), "test", uptime_s=now_s - 2), 0, place))
    assert (mailbox.take()[1].frame.uptime_s < now_s) is counts
