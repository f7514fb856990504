"""The messages from a device to the controller. None names its sender: the topic does."""

from enum import Enum
from typing import Annotated

from msgspec import Meta, Struct

from edgeward_protocol.capabilities import Capabilities
from edgeward_protocol.kits import Installation
from edgeward_protocol.mqtt.desired import Position
from edgeward_protocol.mqtt.sources import MAX_SOURCES, SourceReport
from edgeward_protocol.names import Count, Digest, Line, Word
from edgeward_protocol.serving.proofs import ProofReport, ReferenceFigures

MAX_WORKLOADS = 64
MAX_REASON_CHARACTERS = 2000


class State(str, Enum):
    """The state of one attempt at a version on one device."""

    PENDING = "pending"
    DOWNLOADING = "downloading"
    PROVING = "proving"
    RUNNING = "running"
    REJECTED = "rejected"
    ROLLED_BACK = "rolled-back"
    INCOMPATIBLE = "incompatible"


FAILED_STATES = frozenset({State.REJECTED, State.ROLLED_BACK, State.INCOMPATIBLE})
ENDED_STATES = FAILED_STATES | {State.RUNNING}


class Session(Struct, frozen=True):
    """One connection of one run of the agent."""

    run: Word
    connection: Count


class Trial(Struct, frozen=True, kw_only=True):
    """One way of running a bundle, as autotune measured it."""

    variant: Word
    runtime: Word
    threads: Count | None = None
    passed: bool
    chosen: bool = False
    p50_ms: float | None = None
    p99_ms: float | None = None
    per_second: float | None = None
    memory_bytes: Count | None = None
    power_w: float | None = None
    accuracy: float | None = None
    """Agreement with the bundle's reference model, from 0 to 1."""
    reference_frames: ReferenceFigures | None = None


class Serving(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The version and variant that serve."""

    manifest: Digest
    version: Line
    variant: Word
    proofs: tuple[ProofReport, ...] = ()
    trials: tuple[Trial, ...] = ()
    """These two are given after a failed attempt, whose own then stand in the report."""


class WorkloadReport(Struct, frozen=True, kw_only=True):
    """The outcome of (name, manifest, attempt), and what serves meanwhile."""

    name: Word
    manifest: Digest | None = None
    attempt: Count = 0
    state: Line
    """A `State`, but typed as text: one that this release does not know is stored and shown."""
    reason: str = ""
    serving: Serving | None = None
    bytes_downloaded: Count = 0
    bytes_total: Count = 0
    proofs: tuple[ProofReport, ...] = ()
    trials: tuple[Trial, ...] = ()
    down: bool = False
    """The worker of `serving` keeps failing."""
    held: bool = False
    """An application on the device said "not now"."""
    installed_over: Count | None = None
    """It came from a file on the device, in place of this attempt, and stays until the controller names another."""


class Heartbeat(Struct, frozen=True, kw_only=True):
    """Says that a device is alive, and which desired state it has."""

    session: Session
    position: Position
    nonce: Line
    revision: Count
    """Of the latest report in this run, so that the controller notices a lost one."""


class Identity(Struct, frozen=True, kw_only=True):
    """The part of a report that seldom changes."""

    agent_version: Line
    name: Line = ""
    """As enrolled; only used for a device that a restored inventory does not know."""
    features: tuple[Line, ...] = ()
    capabilities: Capabilities = Capabilities()
    installation: Installation | None = None
    """None unless the agent runs from a kit."""


class Report(Heartbeat, frozen=True, kw_only=True):
    """A device's whole actual state."""

    workloads: Annotated[tuple[WorkloadReport, ...], Meta(max_length=MAX_WORKLOADS)] = ()
    identity: Identity | None = None
    """Sent on every connect, on a change, and when asked for."""
    sources: Annotated[tuple[SourceReport, ...], Meta(max_length=MAX_SOURCES)] = ()


class Will(Struct, frozen=True, kw_only=True):
    """The MQTT will, which the broker publishes when a session ends."""

    session: Session
