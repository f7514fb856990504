"""A real RTSP server on loopback, and a camera that sends to it."""

import base64
import hashlib
import json
import os
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from itertools import count

import av
import pytest

from tests.fleet.site import until
from tests.inference.cameras.footage import plain

MEDIAMTX = os.environ.get("EDGEWARD_MEDIAMTX") or shutil.which("mediamtx")
needs_mediamtx = pytest.mark.skipif(not MEDIAMTX, reason="install mediamtx, or set EDGEWARD_MEDIAMTX to its path")


class RtspServer:
    """Anyone may publish. `passwords` has those who may read."""

    def __init__(self, folder, passwords, identity=None):
        """With `identity`, a file of a key and its certificate, it speaks rtsps too."""
        with socket.create_server(("127.0.0.1", 0)) as free, socket.create_server(("127.0.0.1", 0)) as other:
            self.port, self.tls_port = free.getsockname()[1], other.getsockname()[1]
        users = [{"user": "any", "permissions": [{"action": "publish"}]}]
        for user, password in passwords.items():
            # The server's own settings take such characters only in a hash.
            digest = base64.b64encode(hashlib.sha256(password.encode()).digest()).decode()
            users.append({"user": user, "pass": f"sha256:{digest}", "permissions": [{"action": "read"}]})
        settings = {"rtspAddress": f"127.0.0.1:{self.port}", "rtspTransports": ["tcp"], "authInternalUsers": users}
        settings |= dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False) | {"paths": {"all_others": None}}
        if identity:
            settings |= {"rtspEncryption": "optional", "rtspsAddress": f"127.0.0.1:{self.tls_port}"}
            settings |= dict.fromkeys(("rtspServerKey", "rtspServerCert"), str(identity))
        self._settings, self.log = folder / "mediamtx.yml", folder / "mediamtx.log"
        self._settings.write_text(json.dumps(settings))
        self.start()

    def start(self):
        with self.log.open("w") as log:
            self.process = subprocess.Popen([MEDIAMTX, self._settings], stdout=log, stderr=log, cwd=self.log.parent)
        until(lambda: "[RTSP]" in self.log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()

    def stop(self):
        self.process.kill()
        self.process.wait()

    def url(self, credentials="", path="live"):
        return f"rtsp://{credentials}{credentials and '@'}127.0.0.1:{self.port}/{path}"

    @contextmanager
    def camera(self, colour, size=(96, 64), path="live"):
        camera = Camera(self.url(path=path), colour, size)
        camera.start()
        try:
            yield camera
        finally:
            camera.off.set()
            camera.join()


class Camera(threading.Thread):
    """50 frames a second of `colour` at `size`. Both may change on the way; without a colour it stalls."""

    def __init__(self, url, colour, size):
        super().__init__(daemon=True)
        self.url, self.colour, self.size, self.off = url, colour, size, threading.Event()

    def run(self):
        options = {"preset": "ultrafast", "tune": "zerolatency", "g": "10", "x264-params": "repeat-headers=1"}
        with suppress(av.error.FFmpegError), av.open(self.url, "w", "rtsp", {"rtsp_transport": "tcp"}) as container:
            stream = container.add_stream("libx264", rate=50, options=options)
            stream.width, stream.height = self.size
            encoder = stream.codec_context
            for number in count():
                if self.off.wait(0.02):
                    return
                if (colour := self.colour) is None:
                    continue
                if (size := self.size) != (encoder.width, encoder.height):
                    before, encoder = encoder, av.CodecContext.create("libx264", "w")
                    encoder.width, encoder.height, encoder.pix_fmt = *size, "yuv420p"
                    encoder.time_base, encoder.options = before.time_base, options
                frame = av.VideoFrame.from_ndarray(plain(colour, size), "rgb24")
                frame.pts = number
                container.start_encoding()
                for packet in encoder.encode(frame):
                    packet.stream = stream
                    container.mux(packet)
