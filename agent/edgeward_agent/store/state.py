"""The one record of what the device runs. It changes by one rename, so a power cut leaves the old or the new."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from edgeward_protocol.errors import BadInput
from edgeward_protocol.kits import AgentOrder
from edgeward_protocol.mqtt.desired import DesiredWorkload, Endpoints, Intervals, Position
from edgeward_protocol.mqtt.reported import State, Trial
from edgeward_protocol.mqtt.sources import Source
from edgeward_protocol.serving.proofs import ProofReport
from edgeward_protocol.wire import decode, encode
from edgeward_system.durable import write_durably

log = logging.getLogger(__name__)

FORMAT = 1


class RunChoice(Struct, frozen=True, kw_only=True):
    """The variant, runtime and thread count with which a bundle runs."""

    variant: str
    runtime: str
    threads: int | None = None
    frame_runtime: str | None = None
    """Another runtime, for camera frames, if it is cheaper on one thread."""


class Design(Struct, frozen=True):
    """Names the overlay of a variant."""

    manifest: str
    variant: str


class Release(Struct, frozen=True, kw_only=True):
    """A version that passed its proof here."""

    manifest: str
    version: str
    choice: RunChoice
    identity: str
    """Of the hardware and software on which it was proven and chosen."""
    design: Design | None = None
    """For a variant with no overlay of its own: the one that another release had loaded."""
    proofs: tuple[ProofReport, ...] = ()
    trials: tuple[Trial, ...] = ()
    given_up: bool = False
    """An operator or a halted rollout took the device off it."""
    narrowed: bool = False
    """It won only among the variants that the order named, and others would have fitted."""

    def would_win_among(self, variants: tuple[str, ...]) -> bool:
        """Whether this choice still stands for an order that allows only `variants`."""
        if self.narrowed:
            return variants == (self.choice.variant,)
        return not variants or self.choice.variant in variants

    @property
    def proof(self) -> ProofReport | None:
        return next((proof for proof in self.proofs if proof.variant == self.choice.variant), None)


class UpdateOutcome(Struct, frozen=True, kw_only=True):
    """How one attempt at a version ended."""

    manifest: str
    attempt: int
    state: State
    reason: str = ""
    identity: str = ""
    bytes_downloaded: int = 0
    bytes_total: int = 0
    proofs: tuple[ProofReport, ...] = ()
    trials: tuple[Trial, ...] = ()


class WorkloadRecord(Struct, frozen=True, kw_only=True):
    """The stored state of one workload."""

    wanted: DesiredWorkload
    told: DesiredWorkload | None = None
    """The controller's last word, which differs from `wanted` after an install from a file."""
    installed: bool = False
    serving: Release | None = None
    previous: Release | None = None
    outcome: UpdateOutcome | None = None
    """Of `wanted`; None while the update is under way."""
    proof_starts: int = 0
    """Proofs of `wanted` that began and never ended, because the device went down in them."""
    overlay_starts: int = 0
    """The same for programming the overlay of `serving`."""


class AgentState(Struct, frozen=True, kw_only=True):
    """The content of state.json."""

    format: int = FORMAT
    position: Position = Position()
    intervals: Intervals = Intervals()
    endpoints: Endpoints = Endpoints()
    reconnect_jitter_s: float = 0.5
    workloads: dict[str, WorkloadRecord] = {}
    removed: dict[str, DesiredWorkload] = {}
    """The removals that the controller still repeats, which must not undo a later install from a file."""
    sources: tuple[Source, ...] = ()
    """With their passwords, for which the file is private."""
    restarts: dict[str, int] = {}
    """The highest number seen for each key of `Desired.restarts`."""
    agent: AgentOrder | None = None


class _Format(Struct):
    format: int


def read_state(path: Path) -> AgentState:
    """Read the state, or if it is damaged its spare copy, which names the same releases and may lag in all else."""
    for copy in filter(Path.exists, (path, _spare(path))):
        try:
            text = copy.read_bytes()
            # A newer format may give the other fields other shapes.
            found = decode(text, _Format, str(copy)).format
            if found <= FORMAT:
                return decode(text, AgentState, str(copy))
        except (BadInput, OSError) as error:
            log.error("ignoring a damaged record: %s", error)
        else:
            raise BadInput(f"{copy} has format {found}, and this agent reads up to {FORMAT}: install a newer agent")
    return AgentState()


def _spare(path: Path) -> Path:
    return path.with_suffix(".spare")


def _essentials(state: AgentState) -> object:
    serving = {name: record.serving for name, record in state.workloads.items() if record.serving}
    return state.endpoints, state.sources, serving


class StateFile:
    """The state in memory, as `now`, with each change written through to disk."""

    def __init__(self, path: Path, on_change: Callable[[], None]) -> None:
        self._path = path
        self._on_change = on_change
        self._lock = threading.RLock()
        self.now = read_state(path)

    def change(self, step: Callable[[AgentState], AgentState], *, must_persist: bool = False) -> None:
        """Apply `step` and save. On a full disk it holds in memory alone, so the device can still report.

        With `must_persist` it raises OSError instead, and nothing changes.
        """
        with self._lock:
            after = step(self.now)
            if after == self.now:
                return
            try:
                write_durably(self._path, encode(after), private=True)
            except OSError as error:
                if must_persist:
                    raise
                log.warning("cannot save %s: %s", self._path, error.strerror)
            if _essentials(after) != _essentials(self.now):
                with suppress(OSError):
                    write_durably(_spare(self._path), encode(after), private=True)
            self.now = after
        self._on_change()

    def change_record(
        self, name: str, step: Callable[[WorkloadRecord], WorkloadRecord], *, must_persist: bool = False
    ) -> None:
        """Change one workload's record, unless the workload has been removed."""

        def change(state: AgentState) -> AgentState:
            if name not in state.workloads:
                return state
            return replace(state, workloads={**state.workloads, name: step(state.workloads[name])})

        self.change(change, must_persist=must_persist)
