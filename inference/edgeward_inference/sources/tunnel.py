"""A loopback relay that speaks TLS to a camera for FFmpeg, and sends nothing before the certificate is verified.

FFmpeg's RTSP takes no TLS options before version 8, cannot pin a certificate, and calls every refusal an I/O error.
The same tunnel, with or without TLS, adds the one kind of authentication that FFmpeg lacks before 9.1.
"""

import hashlib
import re
import selectors
import socket
import ssl
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from urllib.parse import unquote_to_bytes, urlsplit

from edgeward_inference.sources.digest import DigestChallenge
from edgeward_protocol.errors import BadInput, EdgewardError, Unreachable, Untrusted
from edgeward_protocol.mqtt.sources import PIN_PREFIX, UNCHECKED
from edgeward_protocol.source_urls import DEFAULT_PORTS, is_encrypted
from edgeward_system.tls import camera_context

_CHALLENGE = re.compile(rb'^WWW-Authenticate: *Digest +([^\r\n]*algorithm="?SHA-256(?![-\w])[^\r\n]*)\r\n', re.I | re.M)
_REQUEST = re.compile(rb"([A-Z_]+) (\S+) RTSP/1\.0\r\n")
_LONGEST_HEADER = 1024

_RTMP_LOGIN_CONNECTIONS = 3
"""Adobe's authentication connects to learn the method, again for a challenge, and again with the answer."""
_CHUNK_BYTES = 64 * 1024
"""More than a TLS record holds, so that no byte waits where the selector cannot see it."""


class DigestSigner:
    """Adds SHA-256 Digest authentication (RFC 7616) to an older FFmpeg's requests to a camera."""

    def __init__(self, user: bytes, password: bytes) -> None:
        self._user, self._password = user, password
        self._challenge: DigestChallenge | None = None
        self._received = self._unsent = b""

    def read_challenge(self, data: bytes) -> None:
        """Take the next bytes from the camera."""
        received = self._received + data
        if b"SHA-256" in received and (found := list(_CHALLENGE.finditer(received))):
            self._challenge = DigestChallenge(found[-1][1].decode("latin-1"))
            received = received[found[-1].end() :]
        self._received = received[-_LONGEST_HEADER:]

    def sign(self, data: bytes) -> bytes:
        """Take the next bytes from FFmpeg, and return the whole messages among them, with each request signed."""
        self._unsent, ready = self._unsent + data, b""
        while 0 < (size := _first_message_size(self._unsent)) <= len(self._unsent):
            message, self._unsent = self._unsent[:size], self._unsent[size:]
            if self._challenge and (request := _REQUEST.match(message)):
                method, uri = request[1].decode(), request[2].decode("latin-1")
                value = self._challenge.authorization(self._user, self._password, method, uri).encode("latin-1")
                message = b"%sAuthorization: %s\r\n%s" % (request[0], value, message[request.end() :])
            ready += message
        return ready


def _first_message_size(data: bytes) -> int:
    """Return the size of the interleaved RTCP packet or bodiless request at the start, or 0 if that is unknown."""
    if data.startswith(b"$"):
        return 4 + int.from_bytes(data[2:4], "big") if len(data) >= 4 else 0
    return data.index(b"\r\n\r\n") + 4 if b"\r\n\r\n" in data else 0


def open_tunnel(url: str, certificate: str | None, seconds: float, *, signs: bool = False) -> str:
    """Return a plain RTSP or RTMP URL on loopback, to be opened within `seconds`. The tunnel ends with either side.

    With `signs`, the tunnel keeps the URL's password from FFmpeg, and itself answers a challenge for SHA-256.
    """
    parts, connect = urlsplit(url), partial(connect_to_camera, url, certificate, seconds)
    camera = connect()
    listener = socket.create_server(("127.0.0.1", 0))
    listener.settimeout(seconds)
    credentials, at, _ = parts.netloc.rpartition("@")
    user, password = unquote_to_bytes(parts.username or ""), unquote_to_bytes(parts.password or "")
    signer = DigestSigner(user, password) if signs else None
    scheme = parts.scheme.removesuffix("s")
    again = [connect] * (_RTMP_LOGIN_CONNECTIONS - 1) if scheme == "rtmp" and credentials else []
    local = f"{scheme}://{'' if signs else credentials + at}127.0.0.1:{listener.getsockname()[1]}"
    threading.Thread(target=_serve, args=(listener, camera, again, signer), name="tunnel", daemon=True).start()
    return local + url.removeprefix(f"{parts.scheme}://{parts.netloc}")


def connect_to_camera(url: str, certificate: str | None, seconds: float) -> socket.socket:
    """Connect to a URL's host. If its scheme has TLS, return only once the certificate is trusted."""
    parts = urlsplit(url)
    address = parts.hostname or "", parts.port or DEFAULT_PORTS[parts.scheme]
    try:
        if is_encrypted(url):
            return _trusted(address, certificate, seconds)
        return socket.create_connection(address, seconds)
    except TimeoutError:
        raise Unreachable(f"the camera does not answer: is it on, and is this its port for {parts.scheme}?") from None
    except ssl.SSLError as error:
        raise Unreachable(f"TLS failed ({error.reason}): is this the camera's port for {parts.scheme}?") from None


def _trusted(address: tuple[str, int], certificate: str | None, seconds: float) -> ssl.SSLSocket:
    """Connect and verify. A pin is enough alone: cameras self-sign, for any name and by a clock that was never set."""
    if certificate == UNCHECKED:
        return _connect(address, camera_context(None, verify=False), seconds)
    if certificate and certificate.startswith(PIN_PREFIX):
        camera = _connect(address, camera_context(None, verify=False), seconds)
        if (found := _pin_of(camera)) == certificate:
            return camera
        camera.close()
        raise _refusal("it is not the one that was pinned", found)
    try:
        context = camera_context(certificate, verify=True)
    except (ssl.SSLError, TypeError):
        raise BadInput("its CA cannot be read: give it again with `edgeward source set --certificate`") from None
    try:
        return _connect(address, context, seconds)
    except ssl.SSLCertVerificationError as error:
        with _connect(address, camera_context(None, verify=False), seconds) as untrusted:
            raise _refusal(error.verify_message.rstrip("."), _pin_of(untrusted)) from None


def _connect(address: tuple[str, int], context: ssl.SSLContext, seconds: float) -> ssl.SSLSocket:
    with socket.create_connection(address, seconds) as plain:
        return context.wrap_socket(plain, server_hostname=address[0])


def _pin_of(camera: ssl.SSLSocket) -> str:
    return PIN_PREFIX + hashlib.sha256(camera.getpeercert(binary_form=True) or b"").hexdigest()


def _refusal(why: str, pin: str) -> Untrusted:
    return Untrusted(
        f"the camera's certificate is not trusted ({why}): if it is the camera's own, run "
        f"`edgeward source set DEVICE NAME SOURCE --certificate {pin}`; it also takes a CA's file, or `unchecked`"
    )


def _serve(
    listener: socket.socket,
    camera: socket.socket,
    again: Sequence[Callable[[], socket.socket]],
    signer: DigestSigner | None,
) -> None:
    """Relay one connection, and then one for each of `again`, which connects to the camera anew."""
    seconds = listener.gettimeout()
    with suppress(OSError, EdgewardError), listener, camera:
        for number in range(len(again) + 1):
            with listener.accept()[0] as ffmpeg, again[number - 1]() if number else camera as remote:
                if number == len(again):
                    listener.close()
                _relay(ffmpeg, remote, signer, seconds)


def _relay(ffmpeg: socket.socket, camera: socket.socket, signer: DigestSigner | None, seconds: float | None) -> None:
    with suppress(OSError), selectors.DefaultSelector() as selector:
        for one, other in ((camera, ffmpeg), (ffmpeg, camera)):
            one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            selector.register(one, selectors.EVENT_READ, (one, other))
        while True:
            for key, _ in selector.select():
                source, target = key.data
                # What has come may be half a record, or no data at all.
                source.setblocking(False)
                with suppress(ssl.SSLWantReadError, BlockingIOError):
                    if not (data := source.recv(_CHUNK_BYTES)):
                        return
                    if signer and source is camera:
                        signer.read_challenge(data)
                    elif signer:
                        data = signer.sign(data)
                    target.settimeout(seconds)
                    target.sendall(data)
