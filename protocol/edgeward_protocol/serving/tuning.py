"""The calls that tune a source: a device counts footage at full rate, and finds cheaper ways to the same counts."""

from typing import Annotated

from msgspec import Meta, Struct

from edgeward_protocol.errors import Failure
from edgeward_protocol.mqtt.sources import MAX_URL_CHARACTERS, Share, Source
from edgeward_protocol.names import Count, Line, Word

TUNER_MODULE = "edgeward_inference.tuning"
DEFAULT_SECONDS, MAX_SECONDS = 120.0, 3600.0
MIN_EVENTS = 5
"""With fewer in the footage, equal counts could well be chance, and nothing is recommended."""
ABANDONED_AFTER_S = 120.0
"""A device gives a tuning up if nobody has asked after it for this long."""

_Location = Annotated[str, Meta(min_length=1, max_length=MAX_URL_CHARACTERS)]


class StartTuning(Struct, frozen=True, kw_only=True, tag="start-tuning"):
    """Starts to tune a source, and is answered by `TuningProgress`. A device tunes one at a time."""

    source: Word | None = None
    """It may be left out if the workload has only one."""
    seconds: Annotated[float, Meta(gt=0, le=MAX_SECONDS)] | None = None
    """How long to record the camera, or how much of a file to use."""
    footage: _Location | None = None
    """A video file on the device, in place of a recording."""
    sub_stream: _Location | None = None
    """Another stream to try. By default, it is the one that the source has."""
    max_loss: Share = 0.0
    """The share of the events that may be missed or extra."""


class PollTuning(Struct, frozen=True, kw_only=True, tag="poll-tuning"):
    """Asks after a tuning, and is answered by `TuningProgress`."""

    id: Word
    cancel: bool = False


class Shortcuts(Struct, frozen=True, kw_only=True):
    """The settings of a source that save work, and that can change a count."""

    max_fps: float | None = None
    motion: float | None = None
    detect_every: int | None = None
    sub_stream: bool = False


class TuningTrial(Struct, frozen=True, kw_only=True):
    """What some settings cost on the footage, and how their events differed from those at full rate, at worst."""

    settings: Shortcuts
    variant: Word
    inferences_per_second: float
    processor_ms: float
    """For each second of video, to decode it, gate it and track its objects."""
    model_ms: float
    """For each second of video, on the processor or on an accelerator."""
    missed: Count = 0
    extra: Count = 0
    reclassified: Count = 0
    """Events that were found, but with another label. They are no loss."""
    warning: Line = ""
    """Why the device would not trust its counts."""

    @property
    def cost_ms(self) -> float:
        """The time of processor and accelerator together, for each second of video."""
        return self.processor_ms + self.model_ms


class Tuning(Struct, frozen=True, kw_only=True):
    """The result of tuning a source."""

    source: Word
    version: Line
    seconds: float
    """Of footage."""
    events: Count
    """The crossings of lines and entries to zones at full rate."""
    full_rate: TuningTrial
    """Every frame of the main stream, on the serving variant. Its events are the reference."""
    current: TuningTrial
    """The source's settings before the tuning."""
    best: TuningTrial | None = None
    """The cheapest on the serving variant whose loss is allowed. None if the footage has too few events to tell."""
    other_variant: TuningTrial | None = None
    """A cheaper one still, which needs a deployment."""
    rejected: tuple[TuningTrial, ...] = ()
    """Some cheaper ones, whose loss is too great."""
    notes: tuple[Line, ...] = ()
    is_file: bool = False
    """The source is no camera, so the settings would not have this effect on it."""
    simulated: bool = False
    device: Line = ""
    """Its name, which the client fills in."""


class TuningProgress(Struct, frozen=True, kw_only=True, tag="tuning"):
    """How far a tuning has come. It ends with a result or a failure."""

    id: str = ""
    step: Line = ""
    result: Tuning | None = None
    failure: Failure | None = None


class TuningJob(Struct, frozen=True, kw_only=True):
    """What the agent gives the tuner process. That names a variant in place of a workload when it asks for a worker."""

    request: StartTuning
    source: Source
    """With the sub-stream to try, if any."""
    uses_sub_stream: bool
    """Whether the source has that sub-stream now."""
    version: str
    variants: tuple[str, ...]
    """The serving one comes first."""
    notes: tuple[str, ...] = ()
