"""What a device found when it proved a variant."""

from msgspec import Struct

REFERENCE_FRAMES = "reference frames"
"""The name of the check on the frames that a device's own cameras saw."""


class Check(Struct, frozen=True, kw_only=True):
    """The result of one check in a proof."""

    name: str
    passed: bool
    detail: str
    """What was found and what was needed."""
    inconclusive: bool = False
    """It had no data to judge, so it has not passed either."""

    @property
    def outcome(self) -> str:
        return "passed" if self.passed else "inconclusive" if self.inconclusive else "failed"


class ReferenceFigures(Struct, frozen=True, kw_only=True):
    """How a variant did on the device's reference frames, beside the version that served."""

    frames: int = 0
    errors: int = 0
    """Frames on which the variant failed."""
    confident: int = 0
    """Objects of which the serving version was confident."""
    found: int = 0
    """Those of them that the variant found too."""
    served_objects: int = 0
    objects: int = 0
    """These two count all that the serving version and the variant saw."""


class SiteAccuracy(Struct, frozen=True, kw_only=True):
    """How a variant did on one source's labelled frames, beside the version that served."""

    source: str
    frames: int
    objects: int
    f1: float
    served_f1: float
    margin: float
    """The difference in F1 that so many frames can show by chance."""
    is_better: bool = False
    """It passed, and is more accurate by more than the margin."""


class ProofReport(Struct, frozen=True, kw_only=True):
    """The result of one variant's proof."""

    variant: str
    passed: bool
    reason: str = ""
    checks: tuple[Check, ...] = ()
    p50_ms: float | None = None
    p99_ms: float | None = None
    memory_bytes: int | None = None
    """The worker's peak."""
    accuracy: float | None = None
    """Agreement with the reference, from 0 to 1: of classes or boxes on samples, or else 1 less the tensors' error."""
    accelerator_share: float | None = None
    """Of the time in the runtime."""
    runtime_share: float | None = None
    """Of the latency, the part in the runtime. The rest is pre- and postprocessing, on the CPU."""
    overlaps_frames: bool = False
    """Camera frames run side by side: on the CPU with a core each, and otherwise around the accelerator's own time."""
    reference_frames: ReferenceFigures | None = None
    """None unless it was to replace a version that cameras feed."""
    labelled_frames: tuple[SiteAccuracy, ...] = ()

    def check(self, name: str) -> Check | None:
        return next((check for check in self.checks if check.name == name), None)
