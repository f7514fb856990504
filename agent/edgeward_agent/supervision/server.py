"""Serves one workload: passes calls to its worker, and starts that again when it crashes, hangs or leaks."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from edgeward_agent.context import DeviceContext
from edgeward_agent.fpga.conflicts import uses_fabric
from edgeward_agent.reconcile.transitions import MAX_STARTS, fall_back, reopen_for_repair
from edgeward_agent.store.state import Release
from edgeward_agent.supervision import health
from edgeward_agent.supervision.model_loader import Candidate, candidate_of, load, prove
from edgeward_agent.supervision.worker import Worker, WorkerGone, WorkerLost
from edgeward_agent.telemetry.counters import WorkerCounters
from edgeward_protocol.errors import BadInput, EdgewardError, Unreachable, Untrusted
from edgeward_protocol.serving.calls import Infer, Inferred
from edgeward_protocol.serving.pipeline import LinkReply
from edgeward_protocol.serving.worker import (
    CloseLink,
    InferInBlock,
    LinkAddress,
    Look,
    Measure,
    Measured,
    OpenLink,
    Shadow,
)
from edgeward_system.backoff import backoff_s

log = logging.getLogger(__name__)

T = TypeVar("T")

CHECK_EVERY_S = 2.0
CALL_S = 120.0
BUSY_FACTOR = 6
"""A worker that is computing gets this many times as long for a frame, since the first loads libraries."""
WAIT_FOR_WORKER_S = 45.0

Observer = Callable[[Infer, bytes, Inferred, bytes], None]


@dataclass(eq=False)
class ActiveWorker:
    """The worker that serves now, with what it runs."""

    worker: Worker
    candidate: Candidate
    release: Release
    tally: WorkerCounters
    errors_in_a_row: int = 0
    has_link: bool = False
    link_lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def call_s(self) -> float:
        return min(CALL_S, self.candidate.manifest.proof.deadline_s)

    @property
    def stall_s(self) -> float:
        """How long the worker may hold a request without using the processor."""
        return health.hang_s(self.release.proof, self.call_s)

    @property
    def frame_s(self) -> float:
        """How long the worker may compute on one frame."""
        return min(self.call_s, BUSY_FACTOR * self.stall_s)

    def ask(self, request: Struct, kind: type[T], payload: bytes = b"") -> tuple[T, bytes]:
        """Ask the worker. A frame is as much work as the proof's inputs were, while a call may be any amount."""
        is_short = isinstance(request, Look | Measure | OpenLink | CloseLink)
        seconds = self.frame_s if is_short else self.call_s
        variant = self.candidate.variant
        # An accelerator may work on a large call for long while the processor idles.
        is_bounded = is_short or (variant.provider == "cpu" and not uses_fabric(variant))
        stall_s = self.stall_s if is_bounded else None
        return self.worker.ask(request, kind, seconds=seconds, payload=payload, stall_s=stall_s)

    def close_link(self) -> None:
        """Have frames come through the agent again. A worker that cannot answer this has ended, and its link too."""
        with self.link_lock, suppress(EdgewardError):
            if self.has_link:
                self.has_link = False
                self.tally.measure(self.ask(CloseLink(), Measured)[0])

    def retire(self) -> None:
        """Stop the worker after the calls and frames that it has in hand."""
        self.close_link()
        self.worker.retire()


class WorkloadServer:
    """Routes a workload's inferences to its worker, restarts that, and rolls back a version that keeps failing."""

    def __init__(self, host: DeviceContext, name: str) -> None:
        self._host, self._name = host, name
        self._changed = threading.Condition()
        self._stopped = False
        self._starting: Worker | None = None
        self._failures: list[float] = []
        self.running: ActiveWorker | None = None
        self.last_error = ""
        """Why the last worker ended."""
        self.observer: Observer | None = None
        """Sees each call and its answer, with the raw tensors."""
        self.compare_frame: Callable[[Shadow], bool | None] | None = None
        """Whether a shadowed candidate agrees on a frame; None if it passed the frame over."""
        self._begin()

    def _begin(self) -> None:
        threading.Thread(target=self._supervise, name=f"serve {self._name}", daemon=True).start()

    @property
    def keeps_failing(self) -> bool:
        return health.keeps_failing(self._failures, time.monotonic())

    def infer(self, call: Infer, payload: bytes) -> tuple[Inferred, bytes]:
        observer = self.observer
        answer, data = self._ask(replace(call, outputs=True) if observer else call, payload)
        if observer:
            observer(call, payload, answer, data)
        return (answer, data) if call.outputs else (replace(answer, tensors=()), b"")

    def infer_in_block(self, request: InferInBlock) -> tuple[Inferred, bytes]:
        """Run an inference on tensors in shared memory. A shadow does not see it."""
        return self._ask(request, b"")

    def look(self, look: Look) -> Inferred:
        """Run one camera frame."""
        return self._ask(look, b"")[0]

    def open_link(self) -> LinkReply:
        """Let the pipeline send its frames straight to the serving worker, unless a shadow must see them."""
        if running := self.running:
            with running.link_lock, suppress(EdgewardError):
                if running is self.running and self.compare_frame is None:
                    link, running.has_link = running.ask(OpenLink(), LinkAddress)[0], True
                    return LinkReply(link=link, timeout_s=running.stall_s, simulated=self._host.capabilities.simulated)
        return LinkReply()

    def start_shadow(self, observer: Observer, compare_frame: Callable[[Shadow], bool | None]) -> None:
        """Show all calls and frames to a candidate, until `observer` and `compare_frame` are set to None again."""
        self.observer, self.compare_frame = observer, compare_frame
        if running := self.running:
            running.close_link()

    def _ask(self, request: Infer | InferInBlock | Look, payload: bytes) -> tuple[Inferred, bytes]:
        while True:
            running = self._wait_for_worker()
            try:
                answer, data = running.ask(request, Inferred, payload)
            except WorkerGone as error:
                self._drop_worker(running, str(error))
                continue
            except BadInput:
                raise
            except EdgewardError as error:
                running.tally.add_error()
                running.errors_in_a_row += 1
                if isinstance(error, WorkerLost) or running.errors_in_a_row >= health.ERRORS_IN_A_ROW:
                    self._drop_worker(running, str(error))
                raise
            answer = replace(answer, has_task=running.candidate.manifest.task is not None)
            running.errors_in_a_row = 0
            running.tally.add(answer.latency_ms)
            return answer, data

    def wait_until_up(self) -> None:
        """Wait for a worker that is still starting, but not for one that has failed."""
        with self._changed:
            self._changed.wait_for(lambda: self.running or self._failures or not self._recorded(), WAIT_FOR_WORKER_S)

    def switch(self, worker: Worker, candidate: Candidate, release: Release, record: Callable[[], None]) -> None:
        """Serve from a new worker once `record` has saved that, unless it raises. Calls in hand end on the old."""
        with self._changed:
            record()
            old, starting = self.running, self._starting
            self._failures, self.last_error = [], ""
            self._serve(worker, candidate, release)
        if starting:
            starting.kill()
        if old:
            old.retire()

    def stop_worker(self) -> None:
        """Stop the worker. The caller holds the FPGA's lock, and the next worker starts when that is free again."""
        with self._changed:
            old, self.running = self.running, None
            self._changed.notify_all()
        if old:
            old.retire()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            workers = [self._starting, self.running.worker if self.running else None]
            self.running = None
            self._changed.notify_all()
        self._host.gpus_in_use.pop(self._name, None)
        for worker in filter(None, workers):
            worker.kill()

    def _serve(self, worker: Worker, candidate: Candidate, release: Release) -> None:
        tally = self._host.counters.open(self._name, release.version, release.choice.variant)
        self.running = ActiveWorker(worker, candidate, release, tally)
        self._host.gpus_in_use.pop(self._name, None)
        if candidate.fit.gpu is not None:
            self._host.gpus_in_use[self._name] = candidate.fit.gpu
        self._changed.notify_all()
        self._host.wake.set()

    def _recorded(self) -> Release | None:
        record = self._host.state.now.workloads.get(self._name)
        return record.serving if record and not self._stopped else None

    def _wait_for_worker(self) -> ActiveWorker:
        # A switch holds the lock while it syncs the state to disk, and calls must not wait for that.
        if running := self.running:
            return running
        with self._changed:
            self._changed.wait_for(lambda: self.running or not self._recorded(), WAIT_FOR_WORKER_S)
            if self.running is None:
                raise Unreachable(f'"{self._name}" is not serving now: {self.last_error or "no version is up yet"}')
            return self.running

    def _supervise(self) -> None:
        while not self._stopped:
            running, release = self.running, self._recorded()
            try:
                if running:
                    self._check(running)
                elif release:
                    self._start(release)
            except Exception:
                log.exception("could not supervise %s", self._name)
            self._wait_for_change(running, release)

    def _wait_for_change(self, running: ActiveWorker | None, release: Release | None) -> None:
        failed = release and not running and self._failures and release == self._recorded()
        wait_s = backoff_s(len(self._failures), first_s=0.25, longest_s=60) if failed else CHECK_EVERY_S
        with self._changed:
            self._changed.wait_for(
                lambda: self._stopped or self.running is not running or self._recorded() != release, wait_s
            )

    def _check(self, running: ActiveWorker) -> None:
        try:
            measured = running.ask(Measure(), Measured)[0]
        except EdgewardError as error:
            self._drop_worker(running, str(error))
            return
        running.tally.measure(measured)
        if measured.link_latency.count:
            running.errors_in_a_row = 0
        if measured.link_busy_s > running.frame_s:
            running.tally.add_error()
            self._drop_worker(running, f"the worker hung on a camera's frame for {running.frame_s:g} s")
            return
        proof = running.release.proof
        limit, proven = running.candidate.manifest.proof.max_memory_bytes, proof.memory_bytes if proof else None
        machine = self._host.capabilities.memory_bytes
        if cause := health.leak(measured.memory_bytes, limit, proven, machine, measured.overlap_bytes):
            self._drop_worker(running, cause)

    def _drop_worker(self, running: ActiveWorker, cause: str) -> None:
        """Kill a failed worker and count the failure, unless it was replaced on purpose."""
        with self._changed:
            if self.running is not running:
                return
            self.running = None
            running.worker.kill()
            self._count_failure(running.release, cause)
            self._changed.notify_all()

    def _count_failure(self, release: Release, cause: str, *, final: bool = False) -> None:
        self.last_error = cause
        self._failures = [*self._failures[-30:], time.monotonic()]
        self._host.record_event("worker", self._name, f"{release.version} stopped serving: {cause}")
        if final or self.keeps_failing:
            withdrawn = self._host.access.membership.trust.withdrawn
            self._host.state.change_record(self._name, lambda record: fall_back(record, release, cause, withdrawn))
            if (after := self._recorded()) and after != release:
                self._failures = []
                self._host.record_event(
                    "rollback", self._name, f"went back from {release.version} to {after.version} by itself"
                )

    def _start(self, release: Release) -> None:
        host = self._host
        try:
            candidate = candidate_of(host, release)
            host.releases.check_files(release.manifest, candidate.manifest.files_for(candidate.variant))
            with host.fpga.lock if uses_fabric(candidate.variant) else nullcontext():
                if self.running is None and self._recorded() == release:
                    self._start_worker(candidate, release)
        except EdgewardError as error:
            with self._changed:
                if self.running is None and self._recorded() == release:
                    if isinstance(error, Untrusted):
                        host.state.change_record(self._name, lambda record: reopen_for_repair(record, release))
                    self._count_failure(release, str(error))

    def _start_worker(self, candidate: Candidate, release: Release) -> None:
        host, name = self._host, self._name
        if candidate.logic.overlay:
            starts = host.state.now.workloads[name].overlay_starts
            if starts >= MAX_STARTS:
                self._count_failure(
                    release, f"the device went down {starts} times while programming its overlay", final=True
                )
                if self._recorded() != release:
                    return
            host.state.change_record(name, lambda record: replace(record, overlay_starts=starts + 1))
        worker = self._starting = host.start_worker(candidate.fit.environment)
        try:
            load(host, worker, candidate, afresh=bool(self._failures))
            doubted = self._failures or release.identity != host.identity or candidate.variant.provider != "cpu"
            if (doubted or candidate.variant.overlay) and (wrong := health.wrong_answers(prove(worker, candidate))):
                raise EdgewardError(f"it no longer passes its proof: {wrong}")
            with self._changed:
                if self.running is None and self._recorded() == release:
                    self._serve(worker, candidate, release)
                    log.info("%s: %s is up", name, release.version)
            if candidate.logic.overlay:
                host.refresh_capabilities()
        finally:
            self._starting = None
            host.state.change_record(name, lambda record: replace(record, overlay_starts=0))
            if self.running is None or self.running.worker is not worker:
                worker.kill()
