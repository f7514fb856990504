"""`source tune`, from the command line to a real agent that records a real RTSP camera, and back."""

import threading
import time
from contextlib import contextmanager
from itertools import count

import av
import numpy as np
import pytest
from msgspec.structs import replace

from edgeward import Conflict, SettingsChange
from tests.fleet.site import Site, children_of, until
from tests.inference.cameras.footage import spots_bundle
from tests.inference.cameras.rtsp import RtspServer, needs_mediamtx

pytestmark = [pytest.mark.slow, needs_mediamtx]

RATE = 25


@contextmanager
def two_streams(server):
    """An object goes to and fro, across the middle once a second, on /live and the smaller /small."""
    off = threading.Event()

    def send(path, width):
        with av.open(server.url(path=path), "w", "rtsp", {"rtsp_transport": "tcp"}) as container:
            stream = container.add_stream("libx264", RATE, {"preset": "ultrafast", "tune": "zerolatency", "g": "10"})
            stream.width, stream.height = width, width // 2
            for number in count():
                if off.wait(began_s + number / RATE - time.monotonic()):
                    return
                pixels = np.zeros((width // 2, width, 3), np.uint8)
                left = round(width * (0.35 + 0.25 * np.sin(np.pi * number / RATE)))
                pixels[width // 8 : width * 3 // 8, left : left + width * 3 // 10] = 255
                frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
                frame.pts = number
                container.mux(stream.encode(frame))

    began_s = time.monotonic()
    cameras = [threading.Thread(target=send, args=each) for each in (("live", 1280), ("small", 128))]
    for camera in cameras:
        camera.start()
    try:
        yield
    finally:
        off.set()
        for camera in cameras:
            camera.join()
        server.stop()


def test_tuning_changes_nothing_until_it_is_applied_and_ends_with_its_caller(tmp_path):
    with Site(tmp_path) as site:
        client, server = site.client, RtspServer(tmp_path, {"user": "Zq9x"})
        site.callback(server.stop)
        agent = site.start_agent(tmp_path / "state", "--name", "pole", "--join", client.create_token().token)
        until(lambda: client.devices("online=true"))
        recipe = spots_bundle(tmp_path / "spots") / "bundle.toml"
        recipe.write_text(recipe.read_text() + '[[variant]]\nname = "spare"\nmodel = "model.onnx"\n')
        site.deploy(recipe, "spots", "1")
        site.enter_context(two_streams(server))
        site.edgeward("source", "add", "pole", "spots", server.url("user:Zq9x"), "--line", "door=0.5,1,0.5,0")
        until(lambda: client.sources.list()[0].state == "running")
        before, tune = client.sources.list()[0].settings, ("source", "tune", "all", "spots")

        def interrupt(step):
            with pytest.raises(Conflict, match='is tuning "camera"'):
                client.sources.tune("pole", "spots")
            raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            client.sources.tune("pole", "spots", seconds=600, on_step=interrupt)
        until(lambda: not children_of(agent.pid, "edgeward_inference.tuning"))

        def move_threshold(_):
            client.sources.set("pole", "spots", settings=SettingsChange(threshold=0.4))

        with pytest.raises(Conflict, match="has changed since the tuning began"):
            client.sources.tune("pole", "spots", seconds=3, apply=True, on_step=move_threshold)
        before = replace(before, threshold=0.4)
        assert "cannot record the sub-stream" in site.edgeward(*tune, "--sub-stream", "/none", status=2).stderr
        assert "That proves nothing" in site.edgeward(*tune, "--for", "1s", "--apply", status=1).stdout
        assert client.sources.list()[0].settings == before

        shown = site.edgeward(*tune, "--for", "11s", "--sub-stream", "/small?token=Zq9x", "--apply")
        assert '"camera" now has the best settings' in shown.stdout
        assert 'variant "spare" was not tried' in shown.stdout
        assert client.sources.list()[0].settings.sub_stream == "/small?token=***"
        until(lambda: client.sources.list()[0].size == (128, 64))
        assert len(children_of(agent.pid, "edgeward_inference.worker")) == 1
        logs = [path.read_text() for path in tmp_path.rglob("*.log") if path.name != "mediamtx.log"]
        assert "Zq9x" not in "".join([shown.stdout, shown.stderr, site.edgeward("audit").stdout, *logs])
