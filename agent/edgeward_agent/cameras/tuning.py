"""Runs the tuner process for `edgeward source tune`, lends it workers, and answers the calls that follow it."""

import logging
import os
import secrets
import subprocess
import threading
import time
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from edgeward_agent.cameras.tuning_plan import plan_tuning
from edgeward_agent.context import DeviceContext
from edgeward_agent.fpga.conflicts import uses_fabric
from edgeward_agent.logs.handler import lines_of, log_child_output
from edgeward_agent.probes.worker_command import worker_command
from edgeward_agent.probes.worker_environment import worker_environment, worker_python
from edgeward_agent.store.state import Release, RunChoice
from edgeward_agent.supervision.model_loader import Candidate, candidate_of, fits_here, load
from edgeward_agent.supervision.server import CALL_S, ActiveWorker, WorkloadServer
from edgeward_agent.supervision.worker import Worker
from edgeward_agent.uplink.rpc_dispatcher import CallTarget
from edgeward_protocol.errors import Conflict, EdgewardError, Failure, NotFound, Unreachable
from edgeward_protocol.mqtt.sources import Source
from edgeward_protocol.serving.calls import Inferred
from edgeward_protocol.serving.frames import pack_frame
from edgeward_protocol.serving.pipeline import FrameReply, FrameRequest, LinkReply, LinkRequest, PipelineMessage
from edgeward_protocol.serving.tuning import (
    ABANDONED_AFTER_S,
    DEFAULT_SECONDS,
    TUNER_MODULE,
    PollTuning,
    StartTuning,
    TuningJob,
    TuningProgress,
)
from edgeward_protocol.serving.worker import LinkAddress, Look, OpenLink
from edgeward_protocol.wire import decode
from edgeward_system.deadline import kill
from edgeward_system.pipe_rpc import PipeRpc
from edgeward_system.priority import lower_priority

log = logging.getLogger(__name__)

POLL_WAIT_S = 1.0
SILENCE_S = 900.0
"""Beyond the time of the recording. A variant may take minutes to compile."""
MEMORY_SHARE = 1 / 8
"""Of the device's memory, the most that a worker of the tuner's own may need."""

_OUTDATED = "the source or the serving version has changed since the tuning began: start it again"

_lock = threading.Lock()
_latest: "_TuningRun | None" = None


def answer(agent: CallTarget, workload: str, header: bytes, _payload: bytes) -> tuple[Struct, bytes]:
    """Answer a `StartTuning` or a `PollTuning` call."""
    global _latest
    request = decode(header, StartTuning | PollTuning, "the call")
    with _lock:
        if isinstance(request, StartTuning):
            if _latest and not _latest.has_ended.is_set():
                raise Conflict(f'the device is tuning "{_latest.source}": wait for that to end')
            _latest = _start(agent, workload, request)
            return _latest.progress, b""
        run = _latest
    if run is None or run.progress.id != request.id:
        raise NotFound("the device knows this tuning no more, as after a restart: start it again")
    return run.poll(cancel=request.cancel), b""


def _start(agent: CallTarget, workload: str, request: StartTuning) -> "_TuningRun":
    server = agent.workloads[workload].server if workload in agent.workloads else None
    if server is None or (running := server.running) is None:
        raise Unreachable(f'"{workload}" is not serving now')
    workers = _Workers(agent.host, server, running)
    sources, task = agent.host.state.now.sources, running.candidate.manifest.task
    job = plan_tuning(request, workload, sources, task, running.release.version, workers.variants)
    return _TuningRun(agent.host, replace(job, notes=(*job.notes, *workers.notes)), workers)


class _Workers:
    """Gives the tuner one variant at a time. A worker of its own yields to the cameras, and is timed on one thread.

    The serving variant is lent from the serving worker if a second copy would need the accelerator, or too much memory.
    """

    def __init__(self, host: DeviceContext, server: WorkloadServer, running: ActiveWorker) -> None:
        self._host, self._server, self._running = host, server, running
        self._lock = threading.Lock()
        self._own: tuple[str, Worker] | None = None
        self._is_closed = False
        release, serving = running.release, running.release.choice.variant
        passed = dict.fromkeys([serving, *(one.variant for one in release.proofs if one.passed)])
        self._candidates = {name: found for name in passed if (found := self._own_candidate(release, name))}
        self.variants = [serving, *(name for name in self._candidates if name != serving)]
        self.notes = [
            f'variant "{name}" was not tried, since it needs the FPGA or too much memory'
            for name in passed
            if name not in self.variants
        ]
        proven = {serving, *(one.variant for one in release.proofs)}
        self.notes += [
            f'variant "{fit.variant.name}" was not tried, since it has had no proof here: deploy with --autotune'
            for fit in fits_here(host, running.candidate.manifest)
            if not fit.mismatches and fit.variant.name not in proven
        ]

    @property
    def is_outdated(self) -> bool:
        """Whether another version or variant serves than when the tuning began."""
        record, began = self._host.state.now.workloads.get(self._running.tally.name), self._running.release
        now = record.serving if record else None
        return now is None or (now.manifest, now.choice.variant) != (began.manifest, began.choice.variant)

    def answer(self, request: PipelineMessage) -> tuple[PipelineMessage, bytes]:
        assert isinstance(request, LinkRequest | FrameRequest)
        worker = self._worker_for(request.workload)
        if isinstance(request, LinkRequest):
            if worker is None:
                return self._server.open_link(), b""
            return LinkReply(link=worker.ask(OpenLink(), LinkAddress, seconds=CALL_S)[0], timeout_s=CALL_S), b""
        look = request.request
        assert isinstance(look, Look)
        return FrameReply(
            answer=worker.ask(look, Inferred, seconds=CALL_S)[0] if worker else self._server.look(look)
        ), b""

    def close(self) -> None:
        self._is_closed = True
        if own := self._own:
            own[1].kill()

    def _own_candidate(self, release: Release, variant: str) -> Candidate | None:
        is_serving, manifest = variant == release.choice.variant, self._running.candidate.manifest
        choice = release.choice if is_serving else RunChoice(variant=variant, runtime=manifest.variant(variant).runtime)
        is_on_cpu = manifest.variant(variant).provider == "cpu"
        choice = replace(choice, threads=1 if is_on_cpu else None)
        candidate = candidate_of(self._host, replace(release, choice=choice, design=None))
        needed = max((one.memory_bytes or 0 for one in release.proofs if one.variant == variant), default=0)
        is_large = needed > MEMORY_SHARE * (self._host.capabilities.memory_bytes or 0)
        return None if is_large or uses_fabric(candidate.variant) or (is_serving and not is_on_cpu) else candidate

    def _worker_for(self, variant: str) -> Worker | None:
        """Return a worker that has the variant loaded, or None for the serving one."""
        if (candidate := self._candidates.get(variant)) is None:
            if self.is_outdated:
                raise Conflict(_OUTDATED)
            return None
        with self._lock:
            if self._own is None or self._own[0] != variant:
                if self._own:
                    self._own[1].kill()
                self._host.releases.check_files(candidate.digest, candidate.manifest.files_for(candidate.variant))
                self._own = variant, self._host.start_worker(candidate.fit.environment)
                if self._is_closed:
                    self.close()
                lower_priority(self._own[1].pid)
                load(self._host, self._own[1], candidate)
            return self._own[1]


class _TuningRun:
    """One tuner process, and what it has reported."""

    def __init__(self, host: DeviceContext, job: TuningJob, workers: _Workers) -> None:
        self._host, self._job, self._workers = host, job, workers
        self.source, self.progress = job.source.name, TuningProgress(id=secrets.token_hex(8), step="starting")
        self.has_ended, self._source_at_start = threading.Event(), self._source_now()
        self._polled_s = self._heard_s = time.monotonic()
        python, pipe = worker_python(host.root), subprocess.PIPE
        try:
            self._process = subprocess.Popen(
                [*worker_command(python, TUNER_MODULE), host.folder.path],
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                env=worker_environment(host.root, os.environ),
            )
        except OSError as error:
            raise EdgewardError(f"cannot start the tuner with {python}: {error.strerror}") from None
        for target in (self._listen, self._read_stderr, self._watch):
            threading.Thread(target=target, name="tuning", daemon=True).start()

    def poll(self, *, cancel: bool) -> TuningProgress:
        """Return the progress, after a short wait for the end."""
        self._polled_s = time.monotonic()
        if cancel:
            kill(self._process)
        self.has_ended.wait(POLL_WAIT_S)
        return (
            self.progress if self.has_ended.is_set() else TuningProgress(id=self.progress.id, step=self.progress.step)
        )

    def _source_now(self) -> Source | None:
        key = self._job.source.workload, self.source
        return next((one for one in self._host.state.now.sources if (one.workload, one.name) == key), None)

    def _listen(self) -> None:
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        try:
            with suppress(OSError), self._process.stdin as requests, self._process.stdout as reports:
                requests.write(pack_frame(self._job))
                requests.flush()
                PipeRpc(requests, self._hear, self._workers.answer).listen(reports)
        finally:
            kill(self._process)
            self._workers.close()
            if not (self.progress.result or self.progress.failure):
                error = EdgewardError("the tuner was stopped, or ended without a result: see `edgeward logs`")
                self.progress = replace(self.progress, failure=Failure.of(error))
            self.has_ended.set()

    def _hear(self, message: PipelineMessage, _payload: bytes) -> None:
        assert isinstance(message, TuningProgress)
        if self._workers.is_outdated or self._source_now() != self._source_at_start:
            self.progress = TuningProgress(id=self.progress.id, failure=Failure.of(Conflict(_OUTDATED)))
            kill(self._process)
            return
        result = message.result and replace(message.result, simulated=self._host.capabilities.simulated)
        self.progress, self._heard_s = replace(message, id=self.progress.id, result=result), time.monotonic()

    def _read_stderr(self) -> None:
        assert self._process.stderr is not None
        with self._process.stderr as pipe:
            for line in lines_of(pipe):
                log_child_output("pipeline", self._job.source.workload, line)

    def _watch(self) -> None:
        longest_s = SILENCE_S + (self._job.request.seconds or DEFAULT_SECONDS)
        while not self.has_ended.wait(POLL_WAIT_S):
            if time.monotonic() > min(self._polled_s + ABANDONED_AFTER_S, self._heard_s + longest_s):
                log.warning('gave up tuning "%s", since it hung or nobody asked after it', self.source)
                kill(self._process)
