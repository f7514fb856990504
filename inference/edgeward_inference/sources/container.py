"""Opens cameras and video files. FFmpeg's errors hold the URL, so only their bare cause leaves here."""

import errno
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import av
from av.codec.hwaccel import HWAccel
from av.container import InputContainer

from edgeward_inference.sources.hardware_decoding import acceleration
from edgeward_inference.sources.mjpeg import MjpegBody, open_mjpeg
from edgeward_inference.sources.scaling import IS_PYAV_15
from edgeward_inference.sources.tunnel import open_tunnel
from edgeward_protocol.errors import BadInput, EdgewardError, Unauthenticated, Unreachable
from edgeward_protocol.mqtt.sources import UNCHECKED
from edgeward_protocol.source_urls import SourceKind, is_encrypted, kind_of, path_of, protocol_of, stream_url_variants

OPEN_S = 10.0
STALL_S = 5.0
MAX_PIXELS = 8192 * 4352

_PYAV = tuple(map(int, av.__version__.split(".")[:2]))
_OPTIONS: Mapping[SourceKind, dict[str, str]] = {
    # UDP loses packets in every burst, and a camera's sound would hide a stall of its video.
    SourceKind.STREAM: {"rtsp_transport": "tcp", "allowed_media_types": "video", "fpsprobesize": "0"},
    SourceKind.V4L2: {},
    # A playlist must not make the device fetch from the network.
    SourceKind.PATH: {"protocol_whitelist": "file"},
}
# FFmpeg would wait for sound that never comes, and a server must not make it fetch anything else.
_RTMP_OPTIONS = {"fpsprobesize": "0", "analyzeduration": "500000", "protocol_whitelist": "rtmp,rtmps,tcp,tls"}
_RTMP_REFUSALS = (errno.EIO, errno.EPERM, errno.EPIPE, errno.ECONNRESET)
# A title need not be UTF-8. PyAV 19 takes any bytes, and has dropped the option.
_LENIENT_METADATA: dict[str, Any] = {"metadata_errors": "replace"} if _PYAV < (19,) else {}
# Before 17.1, PyAV crashes over these if a track appears only after the header, as in RTMP, FLV and MPEG-PS.
_TRACK_OPTIONS = {"max_pixels": str(MAX_PIXELS)} if _PYAV >= (17, 1) else {}
_FFMPEG_HAS_SHA_256 = av.library_versions["libavformat"] >= (63, 16)
"""For Digest authentication. FFmpeg 9.1 has it, and 9.0 does not."""
_TEXT_FORMATS = ("tty", "bin", "xbin", "adf", "idf")
"""FFmpeg would draw these as a terminal does."""


@contextmanager
def open_video(url: str, render_node: str | None, certificate: str | None) -> Iterator[InputContainer]:
    """Open a camera or a video file, and close it after the block."""
    if _PYAV < (17,) and not IS_PYAV_15:
        raise BadInput(f"video needs PyAV 17 or later, and the workers have {av.__version__}: upgrade it")
    with ExitStack() as opened:
        if protocol_of(url) == "http":
            container = _open_mjpeg(opened.enter_context(open_mjpeg(url, certificate, OPEN_S, STALL_S)))
        elif protocol_of(url) == "rtmp":
            container = _open_rtmp(url, render_node, certificate)
        else:
            container = _open_rtsp_or_local(url, render_node, certificate)
        yield opened.enter_context(container)


def _open_mjpeg(body: MjpegBody) -> InputContainer:
    # The stream has no timestamps, and FFmpeg would make them up at 25 frames a second.
    options = {"fpsprobesize": "0", "use_wallclock_as_timestamps": "1", "max_pixels": str(MAX_PIXELS)}
    try:
        return _checked(av.open(body, "r", format="mpjpeg", options=options, **_LENIENT_METADATA))
    except av.error.FFmpegError as error:
        raise translate_error(error, SourceKind.STREAM) from None


def _open_rtmp(url: str, render_node: str | None, certificate: str | None) -> InputContainer:
    """Try each spelling of the URL. A server that refuses a stream seldom says why, and often just hangs up."""
    refusal: EdgewardError = Unreachable(
        "the server refused the stream: is it being sent, and are the path and the password right? "
        "Some servers take a login only as ?user=NAME&pass=PASSWORD"
    )
    for address in _rtmp_addresses(url):
        try:
            return _checked(_open(address, SourceKind.STREAM, render_node, certificate, signs=False))
        except av.error.FFmpegError as error:
            is_rejected = isinstance(error, av.error.UnknownError)
            if is_rejected and urlsplit(address).username:
                refusal = Unauthenticated("the server refused the user name or the password")
            elif not (is_rejected or isinstance(error, av.error.EOFError) or error.errno in _RTMP_REFUSALS):
                raise translate_error(error, SourceKind.STREAM) from None
    raise refusal


def _rtmp_addresses(url: str) -> list[str]:
    """Return the spellings of a URL with plain credentials, since FFmpeg's RTMP does not decode them."""
    addresses = []
    for address in stream_url_variants(url):
        encoded = "".join(urlsplit(address).netloc.rpartition("@")[:2])
        if not set(plain := unquote(encoded)) & set("/?# "):
            addresses.append(address.replace(encoded, plain, 1))
    if not addresses:
        raise BadInput('RTMP cannot carry a user name or password with a space, "/", "?" or "#": choose another')
    return addresses


def _open_rtsp_or_local(url: str, render_node: str | None, certificate: str | None) -> InputContainer:
    """Try each spelling of the URL, and each kind of authentication."""
    kind = kind_of(url)
    addresses = stream_url_variants(url) if kind is SourceKind.STREAM else (path_of(url),)
    has_login = kind is SourceKind.STREAM and urlsplit(addresses[0]).username
    # A camera that does not ask for SHA-256 is sent no password in the second round, so that locks no account.
    rounds = (False, True) if has_login and not _FFMPEG_HAS_SHA_256 else (False,)
    *first, last = [
        partial(_open, each, kind, render_node, certificate, signs) for signs in rounds for each in addresses
    ]
    try:
        for attempt in first:
            with suppress(av.error.HTTPUnauthorizedError):
                return _checked(attempt())
        return _checked(last())
    except av.error.FFmpegError as error:
        raise translate_error(error, kind) from None


def translate_error(error: av.error.FFmpegError, kind: SourceKind) -> EdgewardError:
    """Translate an FFmpeg error into one that names the cause and omits the URL."""
    if isinstance(error, av.error.HTTPUnauthorizedError | av.error.HTTPForbiddenError):
        return Unauthenticated("the camera refused the user name or the password")
    if isinstance(error, av.error.HTTPNotFoundError):
        return BadInput("the camera has no stream at this path")
    if kind is SourceKind.STREAM and error.errno == errno.EPROTONOSUPPORT:
        return BadInput("the camera does not send RTSP over TCP: turn that on in its settings, or use a relay")
    if isinstance(error, av.error.ExitError):
        return Unreachable("the camera sends nothing")
    if kind is SourceKind.PATH and isinstance(error, av.error.InvalidDataError | av.error.EOFError):
        return BadInput("the file is no video, or is damaged")
    return Unreachable(f"cannot read it: {error.strerror}")


def _open(
    address: str, kind: SourceKind, render_node: str | None, certificate: str | None, signs: bool
) -> InputContainer:
    is_checked = is_encrypted(address) and certificate != UNCHECKED
    # A camera that has been checked may redirect FFmpeg, which then speaks TLS itself.
    tls = {"tls_verify": str(int(is_checked))} if is_encrypted(address) else {}
    options = _OPTIONS[kind] | tls
    if protocol_of(address) == "rtmp":
        options = _RTMP_OPTIONS if is_checked else _RTMP_OPTIONS | tls

    def attempt(hwaccel: HWAccel | None) -> InputContainer:
        container: InputContainer = av.open(
            open_tunnel(address, certificate, OPEN_S, signs=signs) if is_checked or signs else address,
            "r",
            format="v4l2" if kind is SourceKind.V4L2 else None,
            timeout=None if kind is SourceKind.PATH else (OPEN_S, STALL_S),
            hwaccel=hwaccel,
            options=_TRACK_OPTIONS,
            container_options=options,
            **_LENIENT_METADATA,
        )
        if kind is SourceKind.V4L2:
            _stop_blocking(Path(address))
        return container

    if kind is SourceKind.V4L2 and "video4linux2,v4l2" not in av.formats_available:
        raise BadInput("this system has no V4L2")
    if on_gpu := acceleration(render_node):
        # Whatever is wrong with the source itself shows again in the plain attempt.
        with suppress(av.error.FFmpegError, RuntimeError, NotImplementedError):
            return attempt(on_gpu)
    return attempt(None)


def _stop_blocking(device: Path) -> None:
    """Make a webcam non-blocking, which PyAV cannot ask for. A blocking read of a stalled one never ends."""
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if sys.platform == "linux" and descriptor.samefile(device):
                os.set_blocking(int(descriptor.name), False)


def _checked(container: InputContainer) -> InputContainer:
    videos = container.streams.video
    if not videos or container.format.name in _TEXT_FORMATS:
        problem = "it holds no video"
    elif videos[0].codec_context is None:
        problem = "FFmpeg has no decoder for its video"
    elif IS_PYAV_15 and videos[0].codec_context.name == "hevc":
        problem = "on Python 3.9 lost frames of H.265 would go unnoticed: set the camera to H.264, or use a newer image"
    elif (codec := videos[0].codec_context).width * codec.height > MAX_PIXELS:
        problem = f"its frames are {codec.width}x{codec.height}, and the limit is 8192x4352"
    else:
        return container
    container.close()
    raise BadInput(problem)
