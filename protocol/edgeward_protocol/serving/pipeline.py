"""The messages between the agent and its pipeline, the one process that reads all sources.

The agent notifies it of its configuration and of a stop, and requests pictures. The pipeline sends its status,
each frame's results and scene records, and requests flushes. It sends frames to the workers over their frame links, and
through the agent only while a worker has none. Even then, the pixels stay in its ring buffers.
"""

from msgspec import Raw, Struct

from edgeward_protocol.mqtt.pictures import Collected, FetchedEvidence, PictureRequest, Snapped
from edgeward_protocol.mqtt.sources import Source, SourceReport, SourceSample
from edgeward_protocol.serving.calls import Inferred
from edgeward_protocol.serving.tuning import TuningProgress
from edgeward_protocol.serving.worker import LinkAddress, Look, Shadow

DECODER_PROBE_MODULE = "edgeward_inference.sources.hardware_decoding"
PIPELINE_MODULE = "edgeward_inference.pipeline"
MAX_REASON_CHARACTERS = 500


class ModelInputs(Struct, frozen=True, kw_only=True):
    """What the pipeline must know of a model that takes more than one frame by itself."""

    cameras: tuple[str, ...] = ()
    """The names of the sources that feed it together. The first sets the pace, and has the results."""
    max_skew_s: float = 0.0
    has_state: bool = False


class DecoderProbe(Struct, frozen=True, kw_only=True):
    """Whether an interpreter can decode on a GPU, as `DECODER_PROBE_MODULE` prints it."""

    api: str = ""
    device: str | None = None
    """The one that works, if any does."""
    is_built_in: bool = True
    """Whether this PyAV could use a GPU at all."""
    reason: str = ""


class Configure(Struct, frozen=True, kw_only=True, tag="configure"):
    """Sets the pipeline's sources. Passwords travel this way, and never in arguments or the environment.

    The payload of the first is a JSON object with each source's last `SceneRecorded` payload, by `WORKLOAD+NAME`.
    """

    sources: tuple[Source, ...]
    serving: frozenset[str]
    """The workloads that have a proven version."""
    render_node: str | None = None
    """Of a GPU that has shown that it decodes; on Windows, its adapter's number."""
    models: dict[str, ModelInputs] = {}
    """By workload."""


class PipelineStatus(Struct, frozen=True, kw_only=True, tag="status"):
    """The sources' states and counts. It comes at least every second, so that silence means a hang."""

    reports: tuple[SourceReport, ...]
    samples: tuple[SourceSample, ...]
    """Since the last."""


class FrameProcessed(Struct, frozen=True, kw_only=True, tag="saw"):
    """One frame was processed. The payload is a `FrameResults`, which the agent passes on unread."""

    workload: str
    source: str = ""
    playback: str | None = None
    frame: int = 0
    """These are as in the payload."""


class SceneRecorded(Struct, frozen=True, kw_only=True, tag="scene"):
    """New scene records of a source. The payload is its checkpoint just after them, as JSON.

    The agent stores both in one transaction. So a pipeline that starts again knows exactly which records were made.
    """

    workload: str
    source: str
    records: tuple[Raw, ...]
    """Each is a `SceneRecord`, decoded apart, so that an invalid one does not end the pipeline."""


class Flush(Struct, frozen=True, kw_only=True, tag="flush"):
    """Answered by `Flushed` once the results and scene records sent so far would outlast a kill or a power cut."""

    ended: tuple[tuple[str, str], ...] = ()
    """Workload and name of the sources that have just ended. Their last frame is sent even on a metered link."""


class Flushed(Struct, frozen=True, kw_only=True, tag="flushed"):
    """Answers `Flush`."""


class Stop(Struct, frozen=True, kw_only=True, tag="stop"):
    """The agent is about to close the pipe, and will store all results that it hears until the pipeline has gone."""


class LinkRequest(Struct, frozen=True, kw_only=True, tag="link"):
    """Asks for the frame link of a workload's serving worker."""

    workload: str


class LinkReply(Struct, frozen=True, kw_only=True, tag="linked"):
    """Answers `LinkRequest`."""

    link: LinkAddress | None = None
    """None while no worker serves, or while a shadow must see the frames."""
    timeout_s: float = 0.0
    """A frame that takes longer is sent again through the agent, which then deals with the worker."""
    simulated: bool = False


class FrameRequest(Struct, frozen=True, kw_only=True, tag="show"):
    """Asks for a worker to run a frame. A `Look` is answered by `FrameReply`, and a `Shadow` by `ShadowReply`."""

    workload: str
    request: Look | Shadow
    must_locate: tuple[str, ...] = ()
    """The request fails unless the model gives boxes with these labels, so that finding none means something."""


class FrameReply(Struct, frozen=True, kw_only=True, tag="shown"):
    """The serving worker's answer to a frame."""

    answer: Inferred
    shadowed: bool = False
    """A candidate would like to see frames too."""


class ShadowReply(Struct, frozen=True, kw_only=True, tag="judged"):
    """Whether a shadowed candidate agrees on a frame."""

    agrees: bool | None
    """None if the candidate passed the frame over."""


class FetchPictures(Struct, frozen=True, kw_only=True, tag="fetch"):
    """Asks the pipeline for a snapshot, kept frames or evidence."""

    workload: str
    request: PictureRequest


PipelineMessage = (
    Configure
    | Stop
    | PipelineStatus
    | FrameProcessed
    | SceneRecorded
    | Flush
    | Flushed
    | LinkRequest
    | LinkReply
    | FrameRequest
    | FrameReply
    | ShadowReply
    | FetchPictures
    | Snapped
    | Collected
    | FetchedEvidence
    | TuningProgress
)
