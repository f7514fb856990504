"""What workloads see in their sources.

A device sends a `ResultBatch` on `topics.Up.RESULTS`, and repeats it until the controller answers with a
`desired.Stored` on `topics.Down.RESULTS_STORED`. The controller passes over the sequence numbers that it has had, and
stores the rest. Consumers get them as `Published` on `topics.results(workload, device id)`.
"""

from msgspec import Struct, field

from edgeward_protocol.names import Count, Int64, Line, Word
from edgeward_protocol.serving.calls import Result

MAX_FRAME_RESULTS_BYTES = 128 * 1024
"""As JSON. A frame with more loses its weakest results, and counts them in `omitted`."""


class Sighting(Result, frozen=True, kw_only=True, omit_defaults=True):
    """A result with its track and zones."""

    track: Int64 | None = None
    zones: tuple[str, ...] = ()
    """Those in which it stands."""
    within: Result | None = None
    """Of a model that runs on crops: what the other workload found. Both boxes are in the frame's pixels."""


class Crossings(Struct, frozen=True, kw_only=True):
    """The crossings of a counting line since it was drawn."""

    forward: Count = 0
    backward: Count = 0


class FrameResults(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a workload found in one frame of a source."""

    workload: Word
    source: Word
    frame: Count
    """Counts decoded frames from 0, so a step of more than 1 shows frames that were dropped or still."""
    time: float
    """When the frame was decoded, in seconds since 1970 by the device's clock."""
    position_s: float | None = None
    """Of a frame in a video file."""
    file: str | None = None
    """Of a picture in a folder."""
    damaged: bool = False
    """The decoder made up a part of the frame, so its results may be wrong."""
    reused: bool = False
    """The model did not run: the picture was as in an earlier frame, or the tracker predicted the boxes."""
    size: tuple[Count, Count]
    """Width and height."""
    version: Line
    variant: Word
    latency_ms: float
    """From the decoded frame to its results."""
    simulated: bool = False
    results: tuple[Sighting, ...]
    zones: dict[str, Int64] = field(default_factory=dict)
    """How many objects are in each."""
    lines: dict[str, Crossings] = field(default_factory=dict)
    omitted: dict[str, Int64] = field(default_factory=dict)
    """By label, how many results were left out for lack of room. `zones` and `lines` count them all the same."""
    thinned: Count = 0
    """How many frames before this one the model saw, but the device did not send, as on a metered link."""
    playback: Word | None = None
    """Names one pass through a file or folder that plays once. After a crash, frames that it repeats are dropped."""


class ResultBatch(Struct, frozen=True, kw_only=True):
    """The oldest unconfirmed results of one stream; one batch is under way at a time. Each run has its own stream."""

    stream: Word
    first: Count
    """The sequence number of `frames[0]`; the rest follow on. They start at 1, and jump where the spool overflowed."""
    frames: tuple[FrameResults, ...]

    @property
    def last(self) -> int:
        return self.first + len(self.frames) - 1


class ResultGap(Struct, frozen=True, kw_only=True):
    """Results that a reader will never get: those with cursors above `after`, up to and including `through`."""

    after: int
    through: int
    lost: int | None
    """How many frames of the workload, on any device. None if that is unknown, as after a restore."""

    def __str__(self) -> str:
        if self.lost is None:
            return f"results after cursor {self.after} may be missing, since the controller was restored or upgraded"
        return f"the results of {self.lost} frames after cursor {self.after} expired before they were read"


class Published(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """For consumers: frames of one workload on one device, in order, or else the notice of a gap."""

    device: Line
    """Its name."""
    device_id: str
    frames: tuple[FrameResults, ...]
    cursor: int | None = None
    """Of the last frame. The others count up to it. A frame that is delivered again has the same one."""
    gap: ResultGap | None = None
