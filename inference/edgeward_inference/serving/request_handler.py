"""Answers each of the agent's requests to a worker exactly once: load, infer, prove, shadow and measure."""

import dataclasses
import mmap
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import cache
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from edgeward_bundles.folder import BundleFolder
from edgeward_bundles.manifest import CODE_RUNTIMES
from edgeward_inference.model_state import ModelState
from edgeward_inference.proof.cases import PROOF_CONTEXT, decode_summary, read_case, summarise_outputs
from edgeward_inference.proof.checks import ProofMeasurements, Trial, compare_shadow, evaluate_proof, failure_reason
from edgeward_inference.proof.latency import TimedRuns, summarise_latencies, time_runs, timed_answer
from edgeward_inference.runtimes.base import Runtime
from edgeward_inference.runtimes.registry import find_runtime
from edgeward_inference.sandbox.custom_code import CustomCode
from edgeward_inference.sandbox.process import sandbox_pids
from edgeward_inference.sandbox.runtime import ConfinedRuntime
from edgeward_inference.serving.frame_link import LinkServer, ServedModel, as_failure
from edgeward_inference.serving.model_pool import MAX_CONCURRENCY, ModelPool, Run, frame_memory, has_room_for_replica
from edgeward_inference.tasks.pictures import decode_picture
from edgeward_inference.tensor_io import npz_bytes, pack_parts, read_tensors, unpack
from edgeward_inference.workload import Answer, Context, Input, Workload
from edgeward_protocol.errors import BadInput, Conflict, EdgewardError, Forbidden, NotFound, suggest
from edgeward_protocol.histogram import Histogram
from edgeward_protocol.serving import worker
from edgeward_protocol.serving.calls import Infer, Inferred
from edgeward_protocol.serving.frames import pack_frame
from edgeward_protocol.serving.proofs import Check, ProofReport
from edgeward_protocol.serving.worker import InferInBlock, Load, Look, Shadow, Shadowed, Timed
from edgeward_protocol.wire import decode
from edgeward_system.resources import usable_cores

_TIMED_INPUTS = 4
_LATENCY_SECONDS = 5.0


@cache
def open_block(path: str) -> memoryview:
    """Map a block that the inference port shares, for good: they are few, and remapping costs more than a copy."""
    try:
        with Path(path).open("r+b") as file:
            return memoryview(mmap.mmap(file.fileno(), 0))
    except OSError as error:
        raise Forbidden(f"cannot open {path}: {error.strerror}") from None


def write_to_block(room: memoryview, parts: Sequence[bytes | memoryview]) -> bytes:
    """Copy the parts into shared memory. If they do not fit, return them joined, to be sent as the payload."""
    if sum(map(len, parts)) > len(room):
        return b"".join(parts)
    for part in parts:
        room[: len(part)] = part
        room = room[len(part) :]
    return b""


def resident_bytes() -> int | None:
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().rss)
    return _status("VmRSS") if sys.platform == "linux" else peak_bytes()


def peak_bytes() -> int | None:
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux `ru_maxrss` starts at the parent's size.
    return _status("VmHWM") if sys.platform == "linux" else None


def cpu_seconds() -> float:
    """Return the processor time of this process and its sandboxes."""
    own = time.process_time()
    if sys.platform == "linux":
        stats = (text.rpartition(b")")[2].split() for text in _proc_files("stat", sandbox_pids()))
        own += sum(int(fields[11]) + int(fields[12]) for fields in stats) / os.sysconf("SC_CLK_TCK")
    return own


def _status(key: str) -> int | None:
    """Return a size that /proc gives, summed over this process and its sandboxes."""
    text = b"".join(_proc_files("status", ["self", *sandbox_pids()]))
    return sum(map(int, re.findall(rf"^{key}:\s*(\d+) kB".encode(), text, re.MULTILINE))) * 1024 or None


def _proc_files(name: str, pids: Sequence[int | str]) -> Iterator[bytes]:
    for pid in pids:
        with suppress(OSError):
            yield Path(f"/proc/{pid}/{name}").read_bytes()


class LoadedVariant:
    """One variant of a release, loaded and warmed up, with a method for each kind of request."""

    def __init__(self, request: Load) -> None:
        self._release = BundleFolder(Path(request.release))
        self._manifest = self._release.manifest()
        names = [variant.name for variant in self._manifest.variants]
        if request.variant not in names:
            raise NotFound(f'{self._manifest.name} has no variant "{request.variant}"{suggest(request.variant, names)}')
        self._variant = self._manifest.variant(request.variant)
        cache = Path(request.cache)
        cache.mkdir(parents=True, exist_ok=True)
        kind = request.runtime or self._variant.runtime
        task = self._manifest.task
        code = CustomCode(self._release.file(""), task) if task and task.code else None

        def load(name: str, threads: int | None) -> Runtime:
            runtime = (
                ConfinedRuntime(name) if name in CODE_RUNTIMES and not request.unconfined else find_runtime(name)()
            )
            runtime.load(self._variant, self._release, cache=cache, threads=threads)
            return runtime

        self._runtime = load(kind, request.threads)
        self._workload, before = Workload(self._runtime.run, self._variant.inputs, task, code), resident_bytes()
        try:
            self._warm_up()
        except EdgewardError as error:
            raise EdgewardError(f"the warm-up on the proof's inputs failed: {error}") from None
        self._accelerator_share = self._runtime.placement()

        threads, replica = request.threads or usable_cores(), (request.frame_runtime or kind, 1)
        has_replica = replica != (kind, threads) and has_room_for_replica(self._manifest, self._variant)
        load_replica = (lambda: self._proven(load(*replica))) if has_replica else None
        memory = frame_memory(self._manifest, before, resident_bytes())
        self._pool = ModelPool(self._variant, task, self._runtime, load_replica, memory)
        self._workload = dataclasses.replace(self._workload, run=self._pool.run)
        has_own_cores = self._pool.uses_each_core and (has_replica or threads == 1)
        self._overlaps_frames = has_own_cores if self._variant.provider == "cpu" else self._runtime.is_reentrant

    @property
    def concurrency(self) -> int:
        return self._pool.concurrency

    @property
    def overlap_bytes(self) -> int:
        return self._pool.overlap_bytes

    def describe(self) -> ServedModel:
        """Say what the pipeline may do in this worker's place. Lines of text are as wide as their model allows."""
        task, code = self._manifest.task, self._workload.code
        takes_scaled = task and not (task.camera_names or task.resize == "fit-height" or (code and code.has_preprocess))
        return ServedModel(
            concurrency=self.concurrency,
            scaling=replace(task, labels=()) if task and takes_scaled else None,
            is_repeatable=task is not None and not (code or task.state),
        )

    def infer(self, call: Infer, payload: bytes) -> tuple[Inferred, bytes]:
        inferred, parts = self._infer(call, _decode_input(call, payload))
        return inferred, b"".join(parts)

    def infer_in_block(self, request: InferInBlock) -> tuple[Inferred, bytes]:
        block, size = open_block(request.path), sum(tensor.size for tensor in request.call.tensors)
        inferred, parts = self._infer(request.call, unpack(request.call.tensors, block[:size]))
        return inferred, write_to_block(block[size:], parts)

    def _infer(self, call: Infer, given: Input) -> tuple[Inferred, list[bytes | memoryview]]:
        answer, latency_ms = timed_answer(self._workload, given, Context(stream=call.stream and f"call/{call.stream}"))
        tensors, parts = pack_parts(answer.public_outputs if call.outputs else {})
        version, variant = self._manifest.version, self._variant.name
        return Inferred(
            version=version, variant=variant, latency_ms=latency_ms, results=answer.results, tensors=tensors
        ), parts

    def infer_frame(self, look: Look, picture: bytes) -> Inferred:
        answer, latency_ms = self._timed_frame(look, "frames", picture)
        if look.outputs:
            Path(look.outputs).write_bytes(npz_bytes(answer.public_outputs))
        version, variant = self._manifest.version, self._variant.name
        return Inferred(version=version, variant=variant, latency_ms=latency_ms, results=answer.results)

    def shadow(self, request: Shadow, payload: bytes) -> Shadowed:
        split = max(0, len(payload) - sum(tensor.size for tensor in request.served.tensors))
        served = Answer(unpack(request.served.tensors, payload[split:]), request.served.results)
        if isinstance(request.call, Look):
            own, latency_ms = self._timed_frame(request.call, "shadow")
        else:
            context = Context(stream=request.call.stream and f"shadow/{request.call.stream}")
            own, latency_ms = timed_answer(self._workload, _decode_input(request.call, payload[:split]), context)
        return compare_shadow(self._manifest.proof, self._manifest.task, self._variant.name, served, own, latency_ms)

    def time(self, seconds: float, *, at_least: int = 3, at_most: int = 1_000_000) -> Timed:
        inputs = list(islice(self._inputs(), _TIMED_INPUTS))
        if not inputs:
            raise EdgewardError(f"{self._manifest.name} cannot be timed: its proof has no input")
        return time_runs(self._workload, inputs, seconds=seconds, at_least=at_least, at_most=at_most)

    def prove(self) -> ProofReport:
        if checks := tuple(self._runtime.own_checks()):
            why = failure_reason(checks)
            return ProofReport(variant=self._variant.name, passed=not why, reason=why, checks=checks)
        try:
            manifest = self._manifest
            report = evaluate_proof(manifest.proof, manifest.task, self._variant.name, self._gather_evidence())
            return replace(report, overlaps_frames=self._overlaps_frames)
        except EdgewardError as error:
            check = Check(name="run", passed=False, detail=f"an input of the proof failed: {error}")
            return ProofReport(variant=self._variant.name, passed=False, reason=check.detail, checks=(check,))

    def _timed_frame(self, look: Look, purpose: str, picture: bytes = b"") -> tuple[Answer, float]:
        """Run a frame. Each purpose has states of its own, so that a shadow leaves no trace in what then serves."""
        if look.stream:
            look = replace(look, stream=f"{purpose}/{look.stream}")
            if look.restart:
                self._workload.state.forget(look.stream)
        if look.tensors:
            context = Context(look.source, look.time, look.stream, look.threshold)
            return timed_answer(self._workload, read_tensors(Path(look.tensors)), context)
        # Only a worker that is fed by a source pays for FFmpeg.
        from edgeward_inference.serving.frame_inference import run_on_frame

        if self._manifest.task is None and (look.frame or not look.inputs):
            raise BadInput("this workload has no task, so it takes no frames: deploy it with --task")
        start = time.perf_counter()
        with self._pool.for_frame(for_throughput=look.for_throughput) as run:
            answer = run_on_frame(look, picture, dataclasses.replace(self._workload, run=run))
        return answer, (time.perf_counter() - start) * 1000

    def _proven(self, replica: Runtime) -> Runtime:
        """Return a second copy of the model if it gives the proof's answers, and otherwise raise why not."""
        trials, _ = self._run_cases(replica.run)
        manifest = self._manifest
        report = evaluate_proof(manifest.proof, manifest.task, self._variant.name, ProofMeasurements(trials=trials))
        if not report.passed:
            raise EdgewardError(f"it fails the proof: {report.reason}")
        return replica

    def _run_cases(self, run: Run) -> tuple[list[Trial], list[float]]:
        """Run the proof's inputs from a fresh state. Return the trials, and each input's milliseconds."""
        workload, trials, latencies = dataclasses.replace(self._workload, run=run, state=ModelState()), [], []
        for case, given in zip(self._manifest.proof.cases, self._inputs(), strict=True):
            answer, latency_ms = timed_answer(workload, given, PROOF_CONTEXT)
            latencies.append(latency_ms)
            if case.expected:
                expected = decode_summary(self._release.file(case.expected).read_bytes())
                trials.append(Trial(expected, summarise_outputs(answer), is_sample=case.sample is not None))
        return trials, latencies

    def _gather_evidence(self) -> ProofMeasurements:
        proof, runs = self._manifest.proof, TimedRuns(self._workload.run)
        trials, latencies = self._run_cases(runs)
        if proof.max_p99_ms is not None and latencies:
            timed: Timed | None = self.time(_LATENCY_SECONDS, at_least=10, at_most=300)
        else:
            timed = summarise_latencies(latencies) if latencies else None
        return ProofMeasurements(
            trials=trials,
            timed=timed,
            memory_bytes=peak_bytes(),
            accelerator_share=self._accelerator_share,
            runtime_share=round(runs.total_ms / sum(latencies), 3) if any(latencies) else None,
        )

    def _inputs(self) -> Iterator[Input]:
        """Yield the proof's inputs one at a time: a hundred decoded photographs would not fit a small board."""
        if self._variant.registers:
            yield {}
        for case in self._manifest.proof.cases:
            given = read_case(case, self._release.file)
            # A compiler may rename an input; a lone one is still known.
            yield {"": next(iter(given.values()))} if isinstance(given, dict) and len(given) == 1 else given

    def _warm_up(self) -> None:
        """Run each input shape. An accelerator compiles in its first run, and the second shows placement."""
        is_accelerated = self._variant.provider != "cpu"
        seen = set()
        # Reading a register can change it, so an overlay alone gets no warm-up.
        for given in () if self._variant.registers else self._inputs():
            shapes = tuple(getattr(each, "shape", ()) for each in given.values()) if isinstance(given, dict) else ()
            if shapes not in seen:
                seen.add(shapes)
                for _ in range(2 if is_accelerated else 1):
                    self._workload.answer(given)
            if not is_accelerated:
                break


def _decode_input(call: Infer, payload: bytes) -> Input:
    return decode_picture(payload) if call.picture else unpack(call.tensors, payload)


class RequestHandler:
    """Dispatches requests to the loaded variant. Frames run on a thread pool, and all else inline."""

    def __init__(self) -> None:
        self._loaded: LoadedVariant | None = None
        self._link: LinkServer | None = None
        self._executor = ThreadPoolExecutor(MAX_CONCURRENCY, thread_name_prefix="inference")

    @property
    def is_loaded(self) -> bool:
        return self._loaded is not None

    def handle(self, header: bytes, payload: bytes) -> bytes | Future[bytes]:
        try:
            request = decode(header, worker.WorkerRequest, "the request")
        except EdgewardError as error:
            return _failed(error)
        if isinstance(request, worker.Look):
            return self._executor.submit(self._handle_or_fail, request, payload)
        with self._link.excusing_frames() if self._link else nullcontext():
            return self._handle_or_fail(request, payload)

    def _handle_or_fail(self, request: worker.WorkerRequest, payload: bytes) -> bytes:
        try:
            return self._dispatch(request, payload)
        except Exception as error:  # a vendor's library may raise anything
            return _failed(error)

    def _measure(self) -> worker.Measured:
        latency, errors, busy_s = self._link.take_statistics() if self._link else (Histogram(), 0, 0.0)
        return worker.Measured(
            cpu_seconds=cpu_seconds(),
            memory_bytes=resident_bytes(),
            overlap_bytes=self._loaded.overlap_bytes if self._loaded else 0,
            link_latency=latency,
            link_errors=errors,
            link_busy_s=busy_s,
        )

    def _dispatch(self, request: worker.WorkerRequest, payload: bytes) -> bytes:
        match request, self._loaded:
            case worker.Measure(), _:
                return pack_frame(self._measure())
            case worker.OpenLink(), LoadedVariant() as loaded:
                self._link = self._link or LinkServer(loaded)
                return pack_frame(self._link.open())
            case worker.CloseLink(), _:
                if self._link:
                    self._link.close()
                return pack_frame(self._measure())
            case worker.Load() as load, None:
                self._loaded = LoadedVariant(load)
                return pack_frame(worker.Loaded())
            case Infer() as call, LoadedVariant() as loaded:
                return pack_frame(*loaded.infer(call, payload))
            case worker.InferInBlock() as shared, LoadedVariant() as loaded:
                return pack_frame(*loaded.infer_in_block(shared))
            case worker.Look() as look, LoadedVariant() as loaded:
                return pack_frame(loaded.infer_frame(look, payload))
            case worker.Prove(), LoadedVariant() as loaded:
                return pack_frame(worker.Proved(report=loaded.prove()))
            case worker.Time(seconds=seconds), LoadedVariant() as loaded:
                return pack_frame(loaded.time(seconds))
            case worker.Shadow() as shadow, LoadedVariant() as loaded:
                return pack_frame(loaded.shadow(shadow, payload))
        raise Conflict("this worker has loaded a variant already" if self._loaded else "this worker has loaded nothing")


def _failed(error: Exception) -> bytes:
    return pack_frame(worker.Failed(failure=as_failure(error)))
