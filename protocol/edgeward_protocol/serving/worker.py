"""The messages between the agent and a worker: frames on its standard input and output, answered in order.

A worker exits when its input closes, whatever it is doing.
"""

from msgspec import Struct

from edgeward_protocol.errors import Failure
from edgeward_protocol.histogram import Histogram
from edgeward_protocol.serving.calls import Infer, Inferred
from edgeward_protocol.serving.proofs import ProofReport

WORKER_MODULE = "edgeward_inference.worker"
RUNTIMES_MODULE = "edgeward_inference.runtimes"
"""Run with `-m`, it prints the `capabilities.Runtime` of every runtime that loads, as one JSON list."""


class Load(Struct, frozen=True, kw_only=True, tag="load"):
    """Loads and warms up one variant; a worker does so once."""

    release: str
    """The folder of an `edgeward_bundles.folder.BundleFolder`, with its files already verified."""
    variant: str
    cache: str
    """A folder that outlives the worker, for what runtimes compile."""
    threads: int | None = None
    runtime: str | None = None
    """Another one than the variant names, which reads the same files."""
    frame_runtime: str | None = None
    """The same, for camera frames only."""
    unconfined: bool = False
    """For a PyTorch archive that an earlier agent took, and that still serves on a system that cannot confine it."""


class Loaded(Struct, frozen=True, kw_only=True, tag="loaded"):
    """Answers `Load`."""


class InferInBlock(Struct, frozen=True, kw_only=True, tag="infer-in-block"):
    """The tensors lie at the start of a shared file. The outputs follow them there, unless the answer has a payload.

    It names a path, so unlike `Infer` it never comes from outside the device. `Forbidden` says that the worker cannot
    open the file.
    """

    call: Infer
    path: str


class Prove(Struct, frozen=True, kw_only=True, tag="prove"):
    """Runs the bundle's proof on the loaded variant."""


class Proved(Struct, frozen=True, kw_only=True, tag="proved"):
    """Answers `Prove`."""

    report: ProofReport


class Measure(Struct, frozen=True, kw_only=True, tag="measure"):
    """Asks for the worker's processor time and memory."""


class Measured(Struct, frozen=True, kw_only=True, tag="measured"):
    """Answers `Measure` and `CloseLink`."""

    cpu_seconds: float
    """Since the worker started."""
    memory_bytes: int | None
    overlap_bytes: int = 0
    """Of the memory, what frames may have taken by running at once. The proof runs one input at a time."""
    link_latency: Histogram = Histogram()
    """Of the frames that came over the frame link since the last such answer."""
    link_errors: int = 0
    """How many more of them the model failed on."""
    link_busy_s: float = 0.0
    """How long the oldest of them that is still in hand has taken."""


class OpenLink(Struct, frozen=True, kw_only=True, tag="open-link"):
    """Opens the frame link: a local socket on which the pipeline sends its `Look` requests straight to the worker."""


class LinkAddress(Struct, frozen=True, kw_only=True, tag="link-address"):
    """Answers `OpenLink`."""

    address: str
    key: bytes
    """Each end proves to the other that it knows this."""


class CloseLink(Struct, frozen=True, kw_only=True, tag="close-link"):
    """Closes the frame link, once the frames in hand have been answered."""


class Time(Struct, frozen=True, kw_only=True, tag="time"):
    """Runs the proof's inputs in turn for this long, and at least three times."""

    seconds: float


class Timed(Struct, frozen=True, kw_only=True, tag="timed"):
    """Answers `Time`."""

    runs: int
    p50_ms: float
    p99_ms: float
    throughput: float
    """Inputs a second, one at a time."""
    model_cpu_ms: float = 0.0
    """The mean processor time of the model alone, which other load on the device hardly changes."""


class RingFrame(Struct, frozen=True, kw_only=True):
    """A frame in shared memory, which stays as it is until the request has been answered."""

    path: str
    size: tuple[int, int]
    yuv: bool
    """Planar 4:2:0, or else packed RGB; both with 8 bits and no padding."""
    colour_space: int = 2
    colour_range: int = 0
    """These two are FFmpeg's numbers, and by default unspecified."""


class Look(Struct, frozen=True, kw_only=True, tag="look"):
    """Runs one camera frame, and is answered by `Inferred`. Several run side by side, and are answered in order."""

    frame: RingFrame | None = None
    """Without one, the payload is a picture file, or else as `scaled_from` says."""
    scaled_from: tuple[int, int] | None = None
    """The size of a video frame. The payload is its `region`, scaled for the task already, as planes of bytes."""
    threshold: float | None = None
    top_k: int | None = None
    """These two take the place of the task's."""
    region: tuple[float, float, float, float] | None = None
    """The part that the model sees. Boxes are in the whole frame's pixels all the same."""
    tensors: str | None = None
    """The path of a .npy or .npz file, which is run in place of a picture."""
    outputs: str | None = None
    """The path at which to save the raw outputs, as a .npz file."""
    inputs: dict[str, RingFrame | str] = {}
    """For a model with several: a frame, or the path of a .npy or .npz file, by the name of its camera or input.

    `frame` then stands for the task's first camera, in whose pixels the results are.
    """
    source: str = ""
    time: float = 0.0
    """These two are for a bundle's own code."""
    stream: str = ""
    """As in `Infer`. Send the frames of one stream one at a time."""
    restart: bool = False
    """The stream's state starts again from zeros with this frame."""
    for_throughput: bool = False
    """The frame is to cost as little as possible, even if it then takes longer."""


class Shadow(Struct, frozen=True, kw_only=True, tag="shadow"):
    """Asks a candidate to run an input that the serving version has answered.

    The payload is that of `call`, followed by that of `served`. Without a task, `served` must carry its tensors.
    """

    call: Infer | Look
    served: Inferred


class Shadowed(Struct, frozen=True, kw_only=True, tag="shadowed"):
    """Answers `Shadow`."""

    agrees: bool
    agreement: float
    """From 0 to 1, as `ProofReport.accuracy`."""
    latency_ms: float
    detail: str = ""
    is_empty: bool = False
    """Neither version saw anything, so their agreement is no evidence."""


class Failed(Struct, frozen=True, kw_only=True, tag="failed"):
    """An error in answer to any request. The worker lives on."""

    failure: Failure


WorkerRequest = Load | Prove | Infer | InferInBlock | Look | Measure | Time | Shadow | OpenLink | CloseLink
WorkerReply = Loaded | Proved | Inferred | Measured | Timed | Shadowed | LinkAddress | Failed
