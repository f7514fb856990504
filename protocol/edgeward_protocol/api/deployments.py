"""Deployments, rollout policies and their status."""

from datetime import datetime
from enum import Enum
from typing import Annotated, Literal

from msgspec import Meta, Struct

from edgeward_protocol.api.capacity import Capacity
from edgeward_protocol.mqtt.desired import ShadowPolicy
from edgeward_protocol.mqtt.reported import Trial
from edgeward_protocol.names import Count, Line, Word
from edgeward_protocol.serving.proofs import ProofReport


class Action(str, Enum):
    """What a deployment does."""

    DEPLOY = "deploy"
    ROLLBACK = "rollback"
    REMOVE = "remove"


class RolloutState(str, Enum):
    """The state of a rollout as a whole."""

    ROLLING = "rolling"
    PAUSED = "paused"
    DONE = "done"
    FAILED = "failed"
    """Every device that it could reach rejected the version, or cannot run it."""
    HALTED = "halted"
    """By the failure budget."""
    ABORTED = "aborted"
    SUPERSEDED = "superseded"
    """Newer deployments took all its devices before it was done."""


UNDER_WAY_STATES = frozenset({RolloutState.ROLLING, RolloutState.PAUSED})
UNDONE_STATES = frozenset({RolloutState.HALTED, RolloutState.ABORTED})


class Policy(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a deployment spreads. What is None is inherited from the deployment before, or else has its default."""

    waves: Line | None = None
    """How many devices have it after each wave: `1,10%,100%`."""
    soak_s: Annotated[float, Meta(ge=0, le=30 * 86400)] | None = None
    max_failures: Count | None = None
    shadow: bool | None = None
    shadow_policy: ShadowPolicy | None = None
    window: Line | None = None
    """When devices may start: `Mon-Fri 22:00-04:00 Europe/Berlin`."""
    max_downloads: Annotated[int, Meta(ge=1, le=10_000_000)] | None = None
    max_rate: Annotated[int, Meta(ge=1, le=2**53)] | None = None
    """Bytes a second for each device."""
    autotune: bool | None = None
    max_error_percent: Annotated[float, Meta(ge=0, le=100)] | None = None
    max_p99_ms: Annotated[float, Meta(gt=0)] | None = None
    max_temperature_c: float | None = None
    require_bench: Line | None = None
    """The suite that each variant must have passed on real hardware. Empty for none."""
    allow_change: bool | None = None
    """Accepts a version that sees something else than the serving one. It is never inherited."""
    variant: Word | None = None
    """Devices take this variant or none, in place of their fastest. It is never inherited."""

    @property
    def starts_with_one(self) -> bool:
        """Whether one device goes alone first, even where the first wave grows to hold each kind of hardware."""
        return self.waves is None or self.waves.partition(",")[0].strip() == "1"

    @property
    def watches_health(self) -> bool:
        """Whether a wave ends only when its devices have reported inferences."""
        limits = (self.max_error_percent, self.max_p99_ms, self.max_temperature_c)
        return bool(self.soak_s) or any(limit is not None for limit in limits)


class DeployRequest(Struct, frozen=True, kw_only=True):
    """Asks to roll a pushed version out to the selected devices."""

    name: Word
    version: str
    selector: str
    policy: Policy = Policy()
    inherit: bool = True
    variant: Word | None = None
    """In place of the policy's."""


class RollbackRequest(Struct, frozen=True, kw_only=True):
    """Asks to return the selected devices to an earlier version."""

    version: str | None = None
    selector: str = "all"


class Selection(Struct, frozen=True, kw_only=True):
    """The devices that a request applies to."""

    selector: str = "all"


class PinRequest(Struct, frozen=True, kw_only=True):
    """Asks to pin the selected devices to a version, or to unpin them."""

    selector: str
    pinned: bool = True
    version: str | None = None
    """By default, the one that serves."""


class Steering(Struct, frozen=True, kw_only=True):
    """Asks to pause, resume, promote or abort a rollout."""

    action: Literal["pause", "resume", "promote", "abort"]


class PreviewRequest(Struct, frozen=True, kw_only=True):
    """Asks for a dry run of a manifest, pushed or not. Without one, only the selector and policy are checked."""

    selector: str
    manifest: bytes | None = None
    policy: Policy = Policy()
    inherit: bool = True


class DeviceStatus(Struct, frozen=True, kw_only=True):
    """The state of one workload on one device."""

    name: str
    state: str
    version: str | None
    """The one that serves."""
    variant: str | None
    manifest: str | None = None
    """The digest of the one that serves."""
    reason: str
    bytes_downloaded: int = 0
    bytes_total: int = 0
    target: str | None = None
    """The version that the device should run."""
    kind: str
    online: bool
    simulated: bool
    wave: int | None = None
    """From 1."""
    settled: bool = False
    """Nothing more will happen here until someone acts."""
    proofs: tuple[ProofReport, ...] = ()
    proofs_version: str | None = None
    """The version that the proofs and trials are of."""
    trials: tuple[Trial, ...] = ()
    capacity: Capacity | None = None
    """In a dry run, if live cameras feed the workload there: whether the device could carry them with this version."""


class CameraFigures(Struct, frozen=True, kw_only=True):
    """What a group of cameras saw over a period."""

    frames: int
    objects_per_frame: float | None
    """Each frame also stands for those that were left out around it, as by a motion gate."""
    mean_score: float | None
    errors: int
    """Frames that were damaged, or on which the model failed."""


class CameraGroup(Struct, frozen=True, kw_only=True):
    """A group of cameras, before and after a wave."""

    cameras: int
    before: CameraFigures
    """In the hour before the wave."""
    now: CameraFigures


class CameraComparison(Struct, frozen=True, kw_only=True):
    """The cameras that the latest wave updated, beside some that still run the version before."""

    updated: CameraGroup
    not_updated: CameraGroup | None = None
    finding: str = ""
    """What is amiss, if anything is."""


class Rollout(Struct, frozen=True, kw_only=True):
    """A deployment's progress through its waves."""

    state: RolloutState
    wave: int
    waves: int
    reason: str
    policy: Policy
    watched: bool = False
    """A gate may still undo it, even if every device runs the version."""
    inconclusive: bool = False
    """Its gate lacks the data to pass. It goes on when they come, or when an operator promotes it."""
    cameras: CameraComparison | None = None


class Status(Struct, frozen=True, kw_only=True):
    """The state of a workload across the fleet."""

    name: str
    version: str | None
    """Of the newest deployment; None if it removes the workload or gives devices different versions."""
    deployment: int | None
    """None in a dry run."""
    rollout: Rollout | None = None
    devices: tuple[DeviceStatus, ...]
    refusal: str | None = None
    """Of a dry run: why the deployment itself would be refused."""


class HistoryEntry(Struct, frozen=True, kw_only=True):
    """One past deployment of a workload."""

    deployment: int
    action: Action
    version: str | None
    selector: str
    state: RolloutState
    by: str
    time: datetime
