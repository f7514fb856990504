"""Sources as operators set and see them, and their results."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from edgeward_protocol.api.capacity import Capacity
from edgeward_protocol.mqtt.results import FrameResults, ResultGap
from edgeward_protocol.mqtt.scenes import EvidenceKind
from edgeward_protocol.mqtt.sources import (
    MAX_CERTIFICATE_CHARACTERS,
    MAX_URL_CHARACTERS,
    CameraFault,
    CountingLine,
    Crops,
    DetectEvery,
    Labels,
    MaskArea,
    Rectangle,
    Share,
    SourceSettings,
    Tiles,
    Zone,
)
from edgeward_protocol.names import Count, Line, Word

MAX_ADDED_AT_ONCE = 20_000

PENDING, OFFLINE, INCOMPATIBLE = "pending", "offline", "incompatible"
"""The states that the controller gives a source, beside those that devices report."""


class SettingsChange(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Changes a source's settings. What is left out stays; the fields are those of `SourceSettings` and `Keep`."""

    threshold: Share | None = None
    labels: Labels | None = None
    zones: Annotated[tuple[Zone, ...], Meta(max_length=32)] = ()
    """Each replaces the one of its name, and the others stay. So do lines and masks."""
    lines: Annotated[tuple[CountingLine, ...], Meta(max_length=32)] = ()
    masks: Annotated[tuple[MaskArea, ...], Meta(max_length=32)] = ()
    blur: Labels | None = None
    events_only: bool | None = None
    evidence: EvidenceKind | None = None
    evidence_quota_bytes: Count | None = None
    track: bool | None = None
    motion: Share | None = None
    max_fps: Annotated[float, Meta(ge=0.001, le=1000)] | None = None
    detect_every: DetectEvery | None = None
    region: Rectangle | Literal["zones"] | None = None
    tiles: Tiles | None = None
    sub_stream: Annotated[str, Meta(min_length=1, max_length=MAX_URL_CHARACTERS)] | None = None
    """A path with its query, or a URL with the scheme, host and port of the source's."""
    loop: bool | None = None
    crops: Crops | None = None
    keep_below: Share | None = None
    keep_disagreements: bool | None = None
    keep_quota_bytes: Count | None = None
    keep_every_s: Annotated[float, Meta(ge=0, le=365 * 86400)] | None = None
    ignore_faults: Annotated[tuple[CameraFault, ...], Meta(max_length=16)] | None = None
    view_accepted_at: Annotated[float, Meta(ge=0, le=1e12)] | None = None
    certificate: Annotated[str, Meta(max_length=MAX_CERTIFICATE_CHARACTERS)] | None = None
    unset: Annotated[tuple[Line, ...], Meta(max_length=128)] = ()
    """Fields of `SourceSettings` that go back to their defaults first, or `zone:NAME`, `line:NAME` and `mask:NAME`."""


def shapes_by_kind(settings: SourceSettings | SettingsChange) -> dict[str, tuple[Zone | CountingLine | MaskArea, ...]]:
    return {"zone": settings.zones, "line": settings.lines, "mask": settings.masks}


class SourceAddition(Struct, frozen=True, kw_only=True):
    """Adds a source to a workload on the selected devices."""

    selector: str
    workload: Word
    url: str
    name: Word | None = None
    """By default the file's name or `camera`, with a number if another URL has that."""
    settings: SettingsChange = SettingsChange()
    origin: str = ""
    """Stands before an error, as in `cameras.csv, line 3`."""


class SourceAdditions(Struct, frozen=True, kw_only=True):
    """Several sources, of which all are added or none."""

    sources: Annotated[tuple[SourceAddition, ...], Meta(min_length=1, max_length=MAX_ADDED_AT_ONCE)]
    later: bool = False
    """A selector may match no device yet."""


class SourceSelection(Struct, frozen=True, kw_only=True):
    """The sources that a request applies to."""

    selector: str
    workload: Word
    source: str | None = None
    """Its name or URL; None is every source of the workload."""


class SourceChange(SourceSelection, frozen=True, kw_only=True):
    """Changes the URL or settings of the selected sources."""

    url: str | None = None
    settings: SettingsChange = SettingsChange()


class FrameCounts(Struct, frozen=True, kw_only=True):
    """What became of a source's frames over a period. Only `dropped` is a sign of overload."""

    frames: int
    """That have results."""
    reused: int
    """Of `frames`, those whose results were known or predicted, with no inference."""
    skipped: int
    """Left out to keep to `max_fps`."""
    still: int
    """Left out by the motion gate."""
    dropped: int
    """Passed over because the device could not keep up."""


class SourceStatus(Struct, frozen=True, kw_only=True):
    """The state and settings of one source on one device."""

    device: str | None
    """None while the selector matches no device; the reason then names it."""
    workload: str
    name: str
    url: str
    """Without its password."""
    state: str
    reason: str = ""
    size: tuple[int, int] | None = None
    decoder: str = ""
    settings: SourceSettings = SourceSettings()
    """Without any secret in `sub_stream`."""
    capacity: Capacity | None = None
    """Of its device with all its live cameras, in the answer to an addition or a change."""
    recent: FrameCounts | None = None
    """If a list was asked for them, and the device has sent a sample in that time."""


class Watched(FrameResults, frozen=True, kw_only=True, omit_defaults=False):
    """One frame's results, with the name of its device."""

    device: str
    cursor: int = 0
    """Its place among the workload's results. Pass it as `after` to go on with the next frame."""


class ResultsPage(Struct, frozen=True, kw_only=True):
    """One page of frames' results."""

    frames: tuple[Watched, ...]
    after: int
    began: int
    """Pass both back for the next page."""
    more: bool
    """Whether that page is there already."""
    gap: ResultGap | None = None
    """What is missing before these frames."""
