"""What feeds a workload, and how that goes. A source belongs to the device, so it outlives every release."""

from collections.abc import Iterable
from enum import Enum
from typing import Annotated, Literal

from msgspec import Meta, Struct

from edgeward_protocol.errors import BadInput, NotFound, suggest
from edgeward_protocol.histogram import Histogram
from edgeward_protocol.mqtt.scenes import EvidenceKind
from edgeward_protocol.names import Count, Line, Word

MAX_SOURCES = 64
MAX_SHAPES = 32
"""Of zones, of lines and of masks, for one source."""
MAX_TILES_ACROSS, MAX_DETECT_EVERY = 6, 30
COUNTING_FPS = 5.0
"""The frame rate that lines and zones need at walking pace. Below it, a camera with no `max_fps` is overloaded."""
SAMPLED_CLASSES = 32
MAX_URL_CHARACTERS = 2048
MAX_CERTIFICATE_CHARACTERS = 16_384
PIN_PREFIX, UNCHECKED = "sha256:", "unchecked"

Share = Annotated[float, Meta(ge=0, le=1)]
Point = tuple[Share, Share]
"""Shares of the frame's width and height from its top left corner, which hold when the resolution changes."""
Labels = Annotated[tuple[Line, ...], Meta(max_length=256)]
"""Of results. An empty list means all."""
Rectangle = tuple[Share, Share, Share, Share]
"""Left, top, right and bottom."""
_TilesAcross = Annotated[int, Meta(ge=1, le=MAX_TILES_ACROSS)]
Tiles = tuple[_TilesAcross, _TilesAcross]
"""Columns and rows."""
DetectEvery = Annotated[int, Meta(ge=1, le=MAX_DETECT_EVERY)]
CameraFault = Literal["dark", "covered", "blurred", "frozen", "moved"]


class Zone(Struct, frozen=True, kw_only=True):
    """A polygon, in which objects are counted."""

    name: Word
    points: Annotated[tuple[Point, ...], Meta(min_length=3, max_length=64)]
    labels: Labels = ()


class CountingLine(Struct, frozen=True, kw_only=True):
    """A line whose crossings are counted. Left to right, as seen from `start` towards `end`, is forward."""

    name: Word
    start: Point
    end: Point
    labels: Labels = ()


class MaskArea(Struct, frozen=True, kw_only=True):
    """A polygon that is ignored: a result whose box has its centre there is dropped."""

    name: Word
    points: Annotated[tuple[Point, ...], Meta(min_length=3, max_length=64)]
    labels: Labels = ()
    blank: bool = False
    """It is also black in every picture of this camera that leaves the device. It then holds for all labels."""


class Crops(Struct, frozen=True, kw_only=True):
    """Runs the model on what another workload found, which must have a source with the same URL on the device."""

    workload: Word
    labels: Labels = ()
    limit: Annotated[int, Meta(ge=1, le=64)] = 8
    """Crops of one frame, best first."""


class Keep(Struct, frozen=True, kw_only=True):
    """Frames to keep on the device for retraining. When the quota is full, the oldest go."""

    below: Share | None = None
    """A frame with a result that scores less than this."""
    disagreements: bool = False
    """A frame on which a shadowed candidate and the serving version differ."""
    quota_bytes: Count = 100_000_000
    every_s: Annotated[float, Meta(ge=0)] = 1.0
    """The least time between two kept frames."""


class SourceSettings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a source is processed. A change needs no release, and only another stream or certificate reconnects."""

    threshold: Share | None = None
    """The least score, in place of the bundle's; it may be lower."""
    labels: Labels = ()
    zones: Annotated[tuple[Zone, ...], Meta(max_length=MAX_SHAPES)] = ()
    lines: Annotated[tuple[CountingLine, ...], Meta(max_length=MAX_SHAPES)] = ()
    masks: Annotated[tuple[MaskArea, ...], Meta(max_length=MAX_SHAPES)] = ()
    blur: Labels = ()
    """Objects with these labels are blurred in every picture of this camera that leaves the device. Empty is none."""
    events_only: bool = False
    """Sends scene events and periods, but not each frame's results."""
    evidence: EvidenceKind | None = None
    """What the device keeps of each scene event."""
    evidence_quota_bytes: Count = 500_000_000
    """When it is full, the oldest evidence goes."""
    track: bool = False
    """Gives each object a number that it keeps from frame to frame. Lines imply it."""
    motion: Share | None = None
    """Skips a frame unless this share of it has changed since the last that the model saw.

    The model still sees a frame every two seconds, or each key frame of a camera that sends those more rarely, and
    every frame while a tracked object moves.
    """
    max_fps: Annotated[float, Meta(ge=0.001, le=1000)] | None = None
    """A live source skips the frames between; a file is slowed down."""
    detect_every: DetectEvery | None = None
    """The model sees only one of this many frames while the tracker can predict the rest, away from lines and zones."""
    region: Rectangle | Literal["zones"] | None = None
    """The only part of the frame that the model and the motion gate see. `zones` is the part around zones and lines."""
    tiles: Tiles | None = None
    """The model also sees the frame, or its region, in overlapping tiles, which shows it small objects."""
    sub_stream: Annotated[str, Meta(min_length=1, max_length=MAX_URL_CHARACTERS)] | None = None
    """The path and query of the same camera's smaller stream, which the model sees in place of the source's URL.

    The login is that of the URL. A query may hold a secret of its own.
    """
    loop: bool = False
    """A file or folder starts again at its end."""
    crops: Crops | None = None
    keep: Keep | None = None
    ignore_faults: Labels = ()
    """The `CameraFault`s that do not make it `degraded`, such as `moved` for a camera that pans."""
    view_accepted_at: float | None = None
    """When an operator last accepted the camera's view. A later time makes the device learn the view again."""
    certificate: Annotated[str, Meta(max_length=MAX_CERTIFICATE_CHARACTERS)] | None = None
    """What an encrypted camera's is checked against, in place of the device's own CAs.

    CAs in PEM; `sha256:` and the lower-case hexadecimal digest of the one certificate to accept; or `unchecked`.
    """

    @property
    def hides_anything(self) -> bool:
        """Whether pictures are changed before they leave the device."""
        return bool(self.blur) or any(mask.blank for mask in self.masks)


class Source(Struct, frozen=True, kw_only=True):
    """A workload's camera, video or folder, unique by name. Sources of one camera share its connection and decoder."""

    name: Word
    workload: Word
    url: Annotated[str, Meta(min_length=1, max_length=MAX_URL_CHARACTERS)]
    """RTSP, RTMP or MJPEG over HTTP, `/dev/videoN`, or a video file or picture folder on the device.

    It may hold a password, as typed or percent-encoded: show it only through `edgeward_protocol.source_urls`.
    """
    settings: SourceSettings = SourceSettings()


def find_source(sources: Iterable[Source], workload: str, name: str | None) -> Source:
    """Return the workload's source of this name among a device's sources, or without a name its only one.

    Raises:
        NotFound: It has no such source.
        BadInput: It has several, and no name is given.
    """
    own = {one.name: one for one in sources if one.workload == workload}
    if not own:
        raise NotFound(f'"{workload}" has no source on this device: add one with `edgeward source add`')
    if name is None and len(own) > 1:
        raise BadInput(f'"{workload}" has {len(own)} sources on this device: name one of {", ".join(own)}')
    if (name := name or next(iter(own))) not in own:
        raise NotFound(f'"{workload}" has no source "{name}" on this device{suggest(name, own)}')
    return own[name]


class SourceState(str, Enum):
    """The state of a source on its device."""

    WAITING = "waiting"
    """For its workload to serve."""
    CONNECTING = "connecting"
    RUNNING = "running"
    DEGRADED = "degraded"
    """Frames arrive and the model runs, but they or the counts cannot be trusted. The reason says why."""
    DOWN = "down"
    """The reason says why. The device keeps trying."""
    ENDED = "ended"
    """Every frame of a file or folder has been seen."""


class SourceReport(Struct, frozen=True, kw_only=True):
    """One source's state, as its device reports it."""

    name: Word
    workload: Word
    url: str
    """Without its password."""
    state: Line
    """A `SourceState`, but typed as text: one that this release does not know is stored and shown."""
    reason: str = ""
    size: tuple[Count, Count] | None = None
    """Width and height."""
    decoder: Line = ""
    """Such as `h264`, or `h264 (vaapi)`."""
    fps: float | None = None
    """How many frames a camera sends in a second, once that has been measured."""
    decode_ms: float | None = None
    """The processor time for each frame of a camera while all are decoded. Like `fps`, it is reported coarsely."""
    is_model_failing: bool = False
    """It is down although its frames arrive, since the model gives no answer to them."""


class SourceSample(Struct, frozen=True, kw_only=True):
    """Counts over the period of a `records.Sample`."""

    name: Word
    workload: Word
    frames: Count = 0
    """That have results."""
    reused: Count = 0
    """Of `frames`, those that the model was spared: their results were known, or were predicted by the tracker."""
    dropped: Count = 0
    """Passed over for a newer one, because the model or the decoder could not keep up."""
    skipped: Count = 0
    """Left out to keep to `max_fps`. Agents of 0.2.0 count these as dropped."""
    still: Count = 0
    """Left out by the motion gate, decoded or not."""
    errors: Count = 0
    """Frames that were damaged, or on which the model failed."""
    reconnects: Count = 0
    latency: Histogram = Histogram()
    """From the decoded frame to its results."""
    classes: Annotated[dict[Line, Count], Meta(max_length=256)] = {}
    """Results by label, for the `SAMPLED_CLASSES` commonest. Of a classifier's, only the best counts."""
    confidence: Annotated[tuple[Count, ...], Meta(max_length=10)] = ()
    """The same results by tenth of their score: ten counts, or none."""
