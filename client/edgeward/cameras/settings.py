"""Parses a source's location, settings and certificate as people type them, in a flag or a spreadsheet's cell."""

import os
import re
from pathlib import Path
from typing import Literal, get_args

from edgeward_protocol.errors import BadInput
from edgeward_protocol.mqtt.scenes import EvidenceKind
from edgeward_protocol.mqtt.sources import (
    MAX_CERTIFICATE_CHARACTERS,
    MAX_DETECT_EVERY,
    MAX_TILES_ACROSS,
    PIN_PREFIX,
    UNCHECKED,
    CameraFault,
    CountingLine,
    Crops,
    MaskArea,
    Point,
    Rectangle,
    Tiles,
    Zone,
)
from edgeward_protocol.names import check_word
from edgeward_protocol.source_urls import redact_url

Size = tuple[int, int]

_SWITCHES = dict.fromkeys(("yes", "y", "true", "on", "1"), True) | dict.fromkeys(
    ("no", "n", "false", "off", "0"), False
)
_NUMBER = r"(?:\d{1,9}(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,2})?"
_BY = r"\s*[xX\N{MULTIPLICATION SIGN}]\s*"

# As we print it, or a browser, or `openssl x509 -fingerprint -sha256`.
_PIN = re.compile(r"(?:sha-?256(?: fingerprint)?[:=] ?)?((?:[0-9a-f]{2}[: ]?){32})", re.I)
_MAX_FILE_BYTES = 1_000_000


def parse_number(text: str) -> float:
    """Read a number with a decimal point or comma. A comma before three digits is ambiguous, and is refused."""
    spelt = text.strip()
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", spelt) or not re.fullmatch(_NUMBER, spelt.replace(",", "."), re.ASCII):
        raise BadInput(f'"{text[:40]}" is not a plain number: write it as 5 or 0.5')
    return float(spelt.replace(",", "."))


def parse_fraction(text: str) -> float:
    spelt = text.strip()
    value = parse_number(spelt.removesuffix("%")) / (100 if spelt.endswith("%") else 1)
    if value > 1:
        raise BadInput(f'"{text[:40]}" is more than 1: write a share such as 0.4, or 40%')
    return round(value, 9)


def parse_motion(text: str) -> float:
    """Read a share of the frame. A bare 1 could be 1%, or "yes", and as the whole frame it would skip everything."""
    if (share := parse_fraction(text)) == 1 and "%" not in text:
        raise BadInput(f'"{text.strip()[:40]}" would be the whole frame; did you mean 1%? Write it as 1% or 0.01')
    return share


def parse_rate(text: str) -> float:
    if not 0.001 <= (rate := parse_number(text)) <= 1000:
        raise BadInput(f'"{text[:40]}" is not between 0.001 and 1000 frames a second')
    return rate


def parse_detect_every(text: str) -> int:
    if (frames := parse_number(text)) not in range(1, MAX_DETECT_EVERY + 1):
        raise BadInput(f'"{text[:40]}" is not a whole number of frames from 1 to {MAX_DETECT_EVERY}')
    return int(frames)


def parse_tiles(text: str) -> Tiles:
    if not (match := re.fullmatch(rf"(\d{{1,6}}){_BY}(\d{{1,6}})", text.strip(), re.ASCII)):
        raise BadInput(f'"{text[:40]}" is not a grid: write columns and rows, as in 3x2')
    columns, rows = int(match[1]), int(match[2])
    if not 1 <= min(columns, rows) <= max(columns, rows) <= MAX_TILES_ACROSS:
        raise BadInput(f'"{text[:40]}" is not between 1 and {MAX_TILES_ACROSS} tiles each way: write it as 3x2')
    return columns, rows


def parse_region(text: str, pixels: Size | None = None) -> Rectangle | Literal["zones"]:
    """Read `zones`, or two opposite corners as `X,Y,X,Y`."""
    if text.strip().lower() == "zones":
        return "zones"
    if len(words := _coordinates(text)) != 4:
        raise BadInput(f'region "{text[:80]}" is not valid: write X,Y,X,Y, as in 0.2,0.1,0.6,0.9, or zones')
    xs, ys = zip(*_points(words, "the region", pixels), strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def parse_switch(text: str) -> bool:
    if (switch := _SWITCHES.get(text.strip().lower())) is None:
        raise BadInput(f'"{text[:40]}" is neither yes nor no')
    return switch


def parse_list(text: str) -> tuple[str, ...]:
    return tuple(label for part in re.split("[,;\n]", text) if (label := part.strip()))


def parse_faults(text: str) -> tuple[CameraFault, ...]:
    known: dict[str, CameraFault] = {name: name for name in get_args(CameraFault)}
    for name in (names := parse_list(text.lower())):
        if name not in known:
            raise BadInput(f'"{name[:40]}" is no fault of a camera: choose from {", ".join(known)}')
    return tuple(dict.fromkeys(known[name] for name in names))


def parse_pixels(text: str) -> Size:
    if not (match := re.fullmatch(rf"([1-9]\d{{0,5}}){_BY}([1-9]\d{{0,5}})", text.strip())):
        raise BadInput(f'"{text[:40]}" is not a size: write it as 1920x1080')
    return int(match[1]), int(match[2])


def parse_crops(text: str) -> Crops:
    workload, _, labels = text.partition(":")
    return Crops(workload=check_word(workload.strip(), "workload"), labels=parse_list(labels))


def parse_evidence(text: str) -> EvidenceKind:
    known: dict[str, EvidenceKind] = {name: name for name in get_args(EvidenceKind)}
    if (kind := known.get(text.strip().lower())) is None:
        raise BadInput(f'"{text[:40]}" is no kind of evidence: choose picture or clip')
    return kind


def parse_zone(text: str, pixels: Size | None = None) -> Zone:
    name, points, labels = _parse_polygon(text, "zone", pixels)
    return Zone(name=name, points=points, labels=labels)


def parse_mask(text: str, pixels: Size | None = None, *, blank: bool = False) -> MaskArea:
    name, points, labels = _parse_polygon(text, "mask", pixels)
    return MaskArea(name=name, points=points, labels=labels, blank=blank)


def _parse_polygon(text: str, kind: str, pixels: Size | None) -> tuple[str, tuple[Point, ...], tuple[str, ...]]:
    """Read `NAME=X,Y,...[:LABELS]` as a polygon. Two points are the opposite corners of a rectangle."""
    name, points, labels = _parse_shape(text, kind, pixels)
    if len(points) == 2:
        (left, top), (right, bottom) = points
        points = ((left, top), (right, top), (right, bottom), (left, bottom))
    if len(set(points)) < 3 or len(points) > 64:
        raise BadInput(f'{kind} "{name}" needs two opposite corners, or 3 to 64 different points')
    return name, points, labels


def parse_line(text: str, pixels: Size | None = None) -> CountingLine:
    name, points, labels = _parse_shape(text, "line", pixels)
    if len(points) != 2:
        raise BadInput(f'line "{name}" has {len(points)} points: it needs its start and its end')
    return CountingLine(name=name, start=points[0], end=points[1], labels=labels)


def _parse_shape(text: str, kind: str, pixels: Size | None) -> tuple[str, tuple[Point, ...], tuple[str, ...]]:
    name, _, rest = text.partition("=")
    coordinates, _, labels = rest.partition(":")
    words = _coordinates(coordinates)
    if not words or len(words) % 2:
        raise BadInput(f'{kind} "{text[:80]}" is not valid: write NAME=X,Y,X,Y..., as in door=0.2,0.1,0.6,0.9')
    name = check_word(name.strip(), f"{kind} name")
    return name, _points(words, f'{kind} "{name}"', pixels), parse_list(labels)


def _coordinates(text: str) -> list[str]:
    """Split a list of numbers and percentages. Anything else in it gives an empty list."""
    words = re.findall(r"[^\s,()\[\]]+", text)
    return words if all(re.fullmatch(f"{_NUMBER}%?", word, re.ASCII) for word in words) else []


def _points(words: list[str], what: str, pixels: Size | None) -> tuple[Point, ...]:
    whole = [100 if word.endswith("%") else (pixels or (1, 1))[place % 2] for place, word in enumerate(words)]
    shares = [round(float(word.removesuffix("%")) / size, 6) for word, size in zip(words, whole, strict=True)]
    if max(shares) > 1:
        raise BadInput(
            f"{what} reaches {words[shares.index(max(shares))]}, outside the frame: "
            "give shares of its width and height from 0 to 1, or pixels with their size, as in --pixels 1920x1080"
        )
    return tuple(zip(shares[::2], shares[1::2], strict=True))


def parse_certificate(text: str, base: Path = Path()) -> str:
    """Convert a SHA-256 fingerprint, a CA file or `unchecked` to a value for `SourceSettings.certificate`."""
    text = text.strip()
    if text.lower() == UNCHECKED:
        return UNCHECKED
    if pin := _PIN.fullmatch(text):
        return PIN_PREFIX + re.sub("[: ]", "", pin[1]).lower()
    try:
        with (base / text).open("rb") as file:
            return _certificates_in(file.read(_MAX_FILE_BYTES), base / text)
    except (OSError, ValueError):
        raise BadInput(
            f'"{text[:100]}" is not a file that can be read, nor a fingerprint: give a CA\'s file, '
            f"{PIN_PREFIX} with 64 hexadecimal digits, or {UNCHECKED}"
        ) from None


def _certificates_in(content: bytes, path: Path) -> str:
    """Return only the certificates as PEM, so that a private key in the same file is never sent."""
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import Encoding

    try:
        is_pem = b"-----BEGIN" in content
        found = x509.load_pem_x509_certificates(content) if is_pem else [x509.load_der_x509_certificate(content)]
    except (ValueError, x509.InvalidVersion):
        raise BadInput(f"{path} holds no certificate: save the CA's as PEM in UTF-8, or as DER") from None
    pem = b"".join(one.public_bytes(Encoding.PEM) for one in found).decode()
    if len(pem) > MAX_CERTIFICATE_CHARACTERS:
        raise BadInput(f"{path} holds {len(found)} certificates, which is too many: keep only the cameras' CA")
    return pem


def resolve_location(location: str | os.PathLike[str], base: Path = Path()) -> str:
    """Make a relative path absolute. URLs and absolute paths refer to the device, so they pass unchanged."""
    text = os.fspath(location).strip()
    if not text or "://" in text or re.match(r"/|[A-Za-z]:[\\/]|\\\\", text):
        return text
    path = base / os.path.expanduser(text)  # noqa: PTH111 (`Path.expanduser` raises for an unknown user)
    if os.path.lexists(path):
        return str(path.resolve())
    # It may as well be a camera's address without its scheme, and then holds a password.
    raise BadInput(
        f'there is no file or folder "{redact_url(text)[:200]}" in {base.absolute()}: '
        "give the absolute path that it has on the device, or a camera as rtsp://HOST/PATH"
    )


def check_not_url(text: str, what: str) -> str:
    """Refuse a misplaced URL, before another check quotes it cut short, where its password cannot be redacted."""
    if "://" in text:
        raise BadInput(f"a URL stands where the {what} should: the order is SELECTOR NAME URL")
    return text
