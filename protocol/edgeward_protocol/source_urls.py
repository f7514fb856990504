"""Where a source is, and how to show that without its password."""

import re
from collections.abc import Iterable
from enum import Enum
from urllib.parse import quote, unquote_to_bytes

from msgspec.structs import replace

from edgeward_protocol.errors import BadInput
from edgeward_protocol.mqtt.sources import MAX_URL_CHARACTERS, Source, SourceSettings

HIDDEN = "***"
DEFAULT_PORTS = {"rtsp": 554, "rtsps": 322, "http": 80, "https": 443, "rtmp": 1935, "rtmps": 443}
"""By the schemes of streams. Over HTTP, a stream is MJPEG."""
# People paste passwords as they are, so the credentials reach to the last "@", whatever lies between.
_URL = re.compile(
    r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]+)://(?:(?P<user>[^:]*)(?::(?P<password>.*))?@)?(?P<rest>.*)", re.S
)
SECRET_NAME = r"[?&;/_][a-z0-9.-]{0,32}(?:pass(?:word|wd|code|phrase)?|pwd?|token|secret|key|auth|jwt|sig(?:nature)?)="
"""A pattern for the start of a parameter that is known to be a secret. Some cameras take one in the path."""
_PARAMETER = re.compile(rf"({SECRET_NAME})([^&]+)", re.I)
# What cameras, recorders and relays take to choose a stream, such as Axis, Dahua, Hikvision, ONVIF and go2rtc.
_HARMLESS_NAMES = frozenset(
    """action audio audiocodec backchannel bitrate cam camera ch chid channel channelid chn codec compression enablesrtp
    endtime fps framerate h264 h265 height inst line linktype mirror mp4 multicast profile proto quality resolution
    rotation src starttime stream streamprofile streamtype subtype tcp track trackid transport transportmode type udp
    unicast user username video videocodec width""".split()  # noqa: SIM905
)
_ANY_CAMERA = "rtsp://camera"
_PLAIN_VALUE = re.compile(rf"[\w.,:+-]{{0,48}}(?:={re.escape(HIDDEN)})?")
_NAMED = re.compile(r"(?P<name>[A-Za-z_][\w.\[\]-]{0,31})=(?P<value>[^=].*|)", re.S)


class SourceKind(Enum):
    """The kinds of place that a source's URL can name."""

    STREAM = "stream"
    V4L2 = "v4l2"
    PATH = "path"
    """A video file or a picture folder."""


def kind_of(url: str) -> SourceKind:
    """Classify a source's URL, or raise `BadInput` for one that no device could open."""
    if not (0 < len(url) <= MAX_URL_CHARACTERS and url.isprintable()):
        raise BadInput(f"a source's URL must be one line of 1 to {MAX_URL_CHARACTERS} printable characters")
    parts = _URL.fullmatch(_split(url)[0])
    if parts and parts["scheme"].lower() in DEFAULT_PORTS and parts["rest"][:1] not in ("", "/", ":"):
        return SourceKind.STREAM
    if re.match(r"/dev/(video\d+$|v4l/)", path_of(url)):
        return SourceKind.V4L2
    if re.match(r"/|[A-Za-z]:[\\/]|\\\\", path_of(url)):
        return SourceKind.PATH
    raise BadInput(
        f'source "{redact_url(url)[:200]}" is not valid: use rtsp://HOST/PATH, the same with rtsps, http, https, '
        "rtmp or rtmps, /dev/videoN, or the absolute path of a video file or picture folder on the device"
    )


def is_encrypted(url: str) -> bool:
    return url[:8].lower() in ("rtsps://", "https://", "rtmps://")


def protocol_of(url: str) -> str | None:
    """Return `rtsp`, `http` or `rtmp` for a stream with or without TLS, and None for anything else."""
    scheme, mark, _ = url[:8].lower().partition("://")
    return scheme.removesuffix("s") if mark and scheme in DEFAULT_PORTS else None


def path_of(url: str) -> str:
    """Return the path that a `file://` URL names, and any other text unchanged."""
    if url[:7].lower() != "file://":
        return url
    return re.sub(r"^/(?=[A-Za-z]:)", "", unquote_to_bytes(url[7:]).decode(errors="replace"))


def redact_url(url: str) -> str:
    """Return a URL for logs, reports and screens: without its password, or any parameter not known to be harmless.

    It also hides the password of a URL that is mistyped. Two cameras may look alike here: compare `camera_identity`.
    """
    url = camera_identity(url)
    is_path = url.startswith(("/", "file://")) or re.match(r"[A-Za-z]:\\|\\\\", url)
    return url if is_path else hide_parameters(url)


def redact_sub_stream(path: str) -> str:
    """Return a sub-stream's path and query without what `redact_url` hides in a URL."""
    return redact_url(_ANY_CAMERA + path).removeprefix(_ANY_CAMERA)


def redact_settings(settings: SourceSettings) -> SourceSettings:
    if settings.sub_stream is None:
        return settings
    return replace(settings, sub_stream=redact_sub_stream(settings.sub_stream))


def redact_source(source: Source) -> Source:
    """Return a source that is fit to be shown, without the secrets of its URL and its sub-stream."""
    return replace(source, url=redact_url(source.url), settings=redact_settings(source.settings))


def camera_identity(url: str) -> str:
    """Return what stays the same in a URL when its password or token changes. It is not fit to be shown."""
    head, tail = _split(url)
    if not url.startswith(("/", "file://")):
        head = re.sub(r"^((?:[^:/@]*:/+)?[^:]*:).*@", rf"\1{HIDDEN}@", head, flags=re.S)
    return head + _PARAMETER.sub(rf"\1{HIDDEN}", tail)


def sources_that_hide(source: Source, sources: Iterable[Source]) -> list[Source]:
    """Return the sources that blank or blur something in the camera of `source`, under whatever login.

    Two sources have the same camera if they share a stream, which may be the sub-stream of either.
    """

    def streams(one: Source) -> set[str]:
        urls = filter(None, (path_of(one.url), sub_stream_url(one)))
        return {re.sub(r"(?<=://)[^/]*@", "", camera_identity(url)).lower() for url in urls}

    return [one for one in sources if one.settings.hides_anything and streams(one) & streams(source)]


def hide_parameters(url: str) -> str:
    """Return a URL with `HIDDEN` for each value in its query or path that is not known to be harmless."""
    path, mark, query = url.partition("?")
    if "://" in path:
        path = re.sub(r"(?<=[/;&])[^/;&=]+=[^/;&]+", lambda found: _hide_parameter(found[0]), path)
    return path + mark + "&".join(map(_hide_parameter, query.split("&")))


def _hide_parameter(text: str) -> str:
    if named := _NAMED.fullmatch(text):
        is_harmless = named["name"].lower() in _HARMLESS_NAMES and _PLAIN_VALUE.fullmatch(named["value"])
        return text if is_harmless or not named["value"] else f"{named['name']}={HIDDEN}"
    return text if not text or text.lower() in _HARMLESS_NAMES else HIDDEN


def sub_stream_url(source: Source) -> str | None:
    """Return the URL of a source's sub-stream, with the login and host of its own. Only a stream can have one."""
    head = _split(source.url)[0]
    parts = _URL.fullmatch(head)
    if source.settings.sub_stream is None or parts is None or protocol_of(source.url) is None:
        return None
    return head[: parts.start("rest")] + re.split("[/?]", parts["rest"])[0] + source.settings.sub_stream


def address_of(url: str) -> str | None:
    """Return a stream's `scheme://host:port` in lower case, and None for anything else."""
    parts = _URL.fullmatch(_split(url)[0])
    if parts is None or protocol_of(url) is None:
        return None
    scheme, host = parts["scheme"].lower(), re.split("[/?]", parts["rest"])[0].lower()
    return f"{scheme}://{host}" if re.search(r":\d+$", host) else f"{scheme}://{host}:{DEFAULT_PORTS[scheme]}"


def sub_stream_path(given: str, url: str) -> str:
    """Return the path and query to store for the sub-stream of the source at `url`.

    Args:
        given: The path and query, or a whole URL of the same camera.
    Raises:
        BadInput: It is no other stream of that camera. The message does not quote it, since it may hold a secret.
    """
    if (address := address_of(url)) is None:
        raise BadInput(f'only a network camera has a sub-stream, and "{redact_url(url)[:200]}" is none: leave it out')
    path = given.strip()
    if not (path.isprintable() and len(path) <= MAX_URL_CHARACTERS):
        raise BadInput(f"a sub-stream must be one line of up to {MAX_URL_CHARACTERS} printable characters")
    if other := address_of(path):
        if other != address:
            raise BadInput(
                f"the sub-stream has another scheme, host or port than its camera, {address}: "
                "give only its path, as in /stream2, or add it as a source of its own"
            )
        if _user(path) not in (None, _user(url)):
            raise BadInput("the sub-stream has another user than its camera, whose login it uses: give only its path")
        path = path_and_query(path)
    if not path.startswith(("/", "?")):
        raise BadInput(f"a sub-stream is a path such as /stream2, or a URL that starts with {address}/")
    # A login reaches to the last "@", so what follows one would be taken for the host, and be sent the password.
    if "@" in _split(path)[0]:
        raise BadInput('the path of the sub-stream has an "@": write it as %40')
    if HIDDEN in path:
        raise BadInput(f"the sub-stream has {HIDDEN} in place of a secret: give the secret itself")
    if path == path_and_query(url):
        raise BadInput("the sub-stream is the source's own stream: give the path of the camera's smaller one")
    return path


def path_and_query(url: str) -> str:
    """Return all that follows the host and port of a URL, and any other text unchanged."""
    head, tail = _split(url)
    parts = _URL.fullmatch(head)
    return re.sub("^[^/?]*", "", parts["rest"]) + tail if parts else url


def _user(url: str) -> bytes | None:
    parts = _URL.fullmatch(_split(url)[0])
    return unquote_to_bytes(parts["user"]) if parts and parts["user"] is not None else None


def stream_url_variants(url: str) -> tuple[str, ...]:
    """Return a stream's URL for FFmpeg. `%41` in a password may be meant as typed or as `A`, so there can be two."""
    head, tail = _split(url)
    parts = _URL.fullmatch(head)
    assert parts is not None
    scheme, rest = parts["scheme"].lower(), (parts["rest"] + tail).replace(" ", "%20")
    if parts["user"] is None:
        return (f"{scheme}://{rest}",)
    typed = (parts["user"], parts["password"] or "")
    decoded = ":".join(quote(unquote_to_bytes(each), safe="") for each in typed)
    literal = ":".join(quote(each, safe="") for each in typed)
    return tuple(f"{scheme}://{credentials}@{rest}" for credentials in dict.fromkeys((decoded, literal)))


def _split(url: str) -> tuple[str, str]:
    """Split a URL at its first secret parameter, in which an "@" does not end the credentials."""
    found = _PARAMETER.search(url)
    return (url[: found.start()], url[found.start() :]) if found else (url, "")
