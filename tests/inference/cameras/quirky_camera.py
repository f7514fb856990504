"""An RTSP server on loopback that bends the protocol in the ways that users of real cameras and recorders report."""

import base64
import hashlib
import re
import secrets
import socket
import struct
import threading
from contextlib import suppress
from fractions import Fraction
from itertools import count

import av

from tests.inference.cameras.footage import colour_of, plain

USER, PASSWORD, REALM = "admin", "p@ss:word", "IP Camera(C1234)"
RATE, GROUP = 50, 12
TICKS = 90_000 // RATE
_HASHES = {"MD5": hashlib.md5, "SHA-256": hashlib.sha256}
_MEDIA = {
    "audio": "m=audio 0 RTP/AVP 8\r\na=rtpmap:8 PCMA/8000",
    "metadata": "m=application 0 RTP/AVP 107\r\na=rtpmap:107 vnd.onvif.metadata/90000",
    "video": "m=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=fmtp:96 packetization-mode=1",
}
_MEDIA["silent video"] = _MEDIA["video"]


def _encoded_group():
    """The NAL units of each frame from one key frame to the next: red, green and blue in turn."""
    encoder = av.CodecContext.create("libx264", "w")
    encoder.width, encoder.height, encoder.pix_fmt, encoder.time_base = 96, 64, "yuv420p", Fraction(1, RATE)
    encoder.options = {"preset": "ultrafast", "tune": "zerolatency", "g": str(GROUP), "threads": "1"}
    frames = [av.VideoFrame.from_ndarray(plain(colour_of(number)), "rgb24") for number in range(GROUP)]
    packets = [packet for frame in frames for packet in encoder.encode(frame)]
    return [re.split(b"\0?\0\0\1", bytes(packet))[1:] for packet in packets]


class QuirkyCamera:
    """`stamp` gives a frame's RTP time, and `schemes` the kinds of authentication on offer, in order.

    The frame at the place `cut` in each group of pictures lacks its second half.
    """

    def __init__(
        self, *, stamp=lambda n: n * TICKS, tracks=("video",), schemes=(), first=0, sprop=True, tcp=True, cut=0
    ):
        self._stamp, self._tracks, self._schemes, self._first, self._tcp = stamp, tracks, schemes, first, tcp
        self._group = _encoded_group()
        if cut:
            self._group[cut] = [unit[: len(unit) // 2] for unit in self._group[cut]]
        sets = b",".join(base64.b64encode(unit) for unit in self._group[0][:2]).decode()
        self._sprop = f";sprop-parameter-sets={sets}" if sprop else ""
        self.failed_logins = 0
        self._off = threading.Event()
        self._listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._off.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def url(self, password=PASSWORD):
        return f"rtsp://{USER}:{password}@127.0.0.1:{self._listener.getsockname()[1]}/live?channel=1"

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, connection):
        nonce, channels = secrets.token_hex(8), {}
        with suppress(OSError), connection, connection.makefile("rb") as stream:
            while start := stream.read(1):
                if start == b"$":
                    stream.read(struct.unpack(">BH", stream.read(3))[1])
                    continue
                method, uri, _ = (start + stream.readline()).decode().split()
                lines = iter(lambda: stream.readline().decode().strip(), "")
                headers = dict(line.split(": ", 1) for line in lines)
                status, extra, body = self._answer(method, uri, headers, nonce, channels)
                head = [f"RTSP/1.0 {status}", f"CSeq: {headers['CSeq']}", *extra, f"Content-Length: {len(body)}"]
                connection.sendall("\r\n".join([*head, "", body]).encode())
                if (method, status) == ("PLAY", "200 OK"):
                    threading.Thread(target=self._play, args=(connection, channels), daemon=True).start()

    def _answer(self, method, uri, headers, nonce, channels):
        if self._schemes and method != "OPTIONS" and not self._is_authorized(method, uri, headers, nonce):
            self.failed_logins += "Authorization" in headers
            return "401 Unauthorized", [f"WWW-Authenticate: {_challenge(one, nonce)}" for one in self._schemes], ""
        if method == "DESCRIBE":
            media = [
                f"{_MEDIA[kind]}{self._sprop if 'video' in kind else ''}\r\na=control:trackID={number}\r\n"
                for number, kind in enumerate(self._tracks)
            ]
            session = "v=0\r\no=- 1 1 IN IP4 127.0.0.1\r\ns=camera\r\nt=0 0\r\n"
            return "200 OK", ["Content-Type: application/sdp"], session + "".join(media)
        if method == "SETUP":
            if not self._tcp:
                return "461 Unsupported Transport", [], ""
            channels[self._tracks[int(uri[-1])]] = int(re.search(r"interleaved=(\d+)", headers["Transport"])[1])
            return "200 OK", [f"Transport: {headers['Transport']}", "Session: 1"], ""
        return "200 OK", [], ""

    def _is_authorized(self, method, uri, headers, nonce):
        scheme, _, rest = headers.get("Authorization", "").partition(" ")
        if scheme == "Basic":
            return "Basic" in self._schemes and base64.b64decode(rest).decode() == f"{USER}:{PASSWORD}"
        given = {key: a or b for key, a, b in re.findall(r'(\w+)=(?:"([^"]*)"|([^,\s]*))', rest)}
        algorithm = given.get("algorithm", "MD5")
        offered = next((one for one in self._schemes if one.split()[0] == algorithm), None)
        if offered is None or given.get("uri") != uri:
            return False

        def digest(*parts):
            return _HASHES[algorithm](":".join(parts).encode()).hexdigest()

        protection = (given.get("nc", ""), given.get("cnonce", ""), "auth") if "qop" in offered else ()
        return given.get("response") == digest(digest(USER, REALM, PASSWORD), nonce, *protection, digest(method, uri))

    def _play(self, connection, channels):
        sequences = count()
        with suppress(OSError):
            for number in count(self._first):
                if self._off.wait(1 / RATE):
                    return
                units = self._group[number % GROUP]
                for unit in units:
                    kind = 96 | 128 * (unit is units[-1])
                    header = struct.pack(">BBHII", 128, kind, next(sequences) % 2**16, self._stamp(number) % 2**32, 1)
                    connection.sendall(struct.pack(">cBH", b"$", channels["video"], 12 + len(unit)) + header + unit)


def _challenge(scheme, nonce):
    if scheme == "Basic":
        return f'Basic realm="{REALM}"'
    algorithm, *qop = scheme.split()
    return f'Digest realm="{REALM}", nonce="{nonce}", algorithm="{algorithm}"' + (', qop="auth"' if qop else "")
