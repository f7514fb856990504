"""Runs the pipeline process while the device has sources, and routes its frames and results."""

import logging
import os
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from edgeward_agent.cameras.local_stream import LocalStreamServer
from edgeward_agent.cameras.outbox import Origin, Outbox
from edgeward_agent.cameras.scene_outbox import SceneOutbox
from edgeward_agent.cameras.source_status import SourceStatusTracker
from edgeward_agent.context import DeviceContext
from edgeward_agent.logs.handler import lines_of, log_child_output
from edgeward_agent.probes.video_decoding import VideoDecoding, find_video_decoding
from edgeward_agent.probes.worker_command import worker_command
from edgeward_agent.probes.worker_environment import worker_environment, worker_python
from edgeward_agent.supervision.server import WorkloadServer
from edgeward_agent.uplink.mqtt_client import DeviceMqttClient
from edgeward_bundles.task import DEFAULT_MAX_SKEW_MS, Task
from edgeward_protocol.errors import BadInput, EdgewardError, Unreachable, suggest
from edgeward_protocol.mqtt.pictures import (
    Collect,
    Collected,
    FetchedEvidence,
    FetchEvidence,
    PictureAnswer,
    PictureRequest,
    Snapped,
    Snapshot,
)
from edgeward_protocol.mqtt.sources import CountingLine, MaskArea, SourceReport, SourceSettings, SourceState, Zone
from edgeward_protocol.serving.pipeline import (
    MAX_REASON_CHARACTERS,
    PIPELINE_MODULE,
    Configure,
    FetchPictures,
    Flush,
    Flushed,
    FrameProcessed,
    FrameReply,
    FrameRequest,
    LinkReply,
    LinkRequest,
    ModelInputs,
    PipelineMessage,
    PipelineStatus,
    SceneRecorded,
    ShadowReply,
    Stop,
)
from edgeward_protocol.serving.worker import Look
from edgeward_protocol.wire import decode, encode
from edgeward_system.backoff import backoff_s
from edgeward_system.deadline import kill, last_lines
from edgeward_system.pipe_rpc import PipeRpc
from edgeward_system.redaction import redact

MAX_GPU_FAILURES = 2
SILENCE_S = 60.0
EXIT_GRACE_S = 4.0

log = logging.getLogger(__name__)

CHECK_EVERY_S = 1.0
STEADY_S = 60.0
FETCH_S = 30.0

_ALLOCATOR = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "4000000", "MALLOC_TRIM_THRESHOLD_": "64000000"}
"""For glibc (mallopt(3)). Left alone, it keeps each thread's heap at its peak, which doubles a camera's memory."""

_ANSWERS: dict[type, type[PictureAnswer]] = {Snapshot: Snapped, Collect: Collected, FetchEvidence: FetchedEvidence}


class PipelineProcess:
    """The child process that decodes all sources, and the pipes to it."""

    def __init__(
        self,
        host: DeviceContext,
        video: VideoDecoding,
        on_notification: Callable[[PipelineMessage, bytes], None],
        answer: Callable[[PipelineMessage], tuple[PipelineMessage, bytes]],
    ) -> None:
        python, pipe, self.gpu = video.python, subprocess.PIPE, video.device
        try:
            self._process = subprocess.Popen(
                [*worker_command(python, PIPELINE_MODULE), host.folder.pipeline],
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                env=_ALLOCATOR | worker_environment(host.root, os.environ),
            )
        except OSError as error:
            raise EdgewardError(f"cannot start the pipeline with {python}: {error.strerror}") from None
        assert self._process.stdin is not None
        self._on_notification = on_notification
        self.rpc = PipeRpc(self._process.stdin, self._receive, answer)
        self._received_s = time.monotonic()
        self._is_configured = False
        self._stderr_tail: deque[bytes] = deque(maxlen=5)
        self._readers = [threading.Thread(target=job, daemon=True) for job in (self._read_stdout, self._read_stderr)]
        for reader in self._readers:
            reader.start()

    @property
    def is_hung(self) -> bool:
        return time.monotonic() > self._received_s + SILENCE_S

    def failure(self) -> str | None:
        """Return why the process no longer works, or None if it does."""
        if self._readers[0].is_alive():
            return None
        if self.is_hung:
            return f"the pipeline hung for {SILENCE_S:g} s"
        self.stop()
        said = last_lines(b"".join(self._stderr_tail.copy()), 1)
        if "No module named 'av'" in said:
            return "the workers' Python has no PyAV, which reads video: install the package `av` there"
        return f"the pipeline ended with status {self._process.returncode}{said and ': '}{said}"

    def configure(self, wanted: Configure, checkpoints: Mapping[str, bytes]) -> None:
        """Set the sources. A process that has just started also gets their checkpoints from the spool of events."""
        texts = {source: text.decode(errors="replace") for source, text in checkpoints.items()}
        self.rpc.notify(wanted, b"" if self._is_configured else encode(texts))
        self._is_configured = True

    def stop(self) -> None:
        """Stop the process. It saves its positions and counts first, and its last results are still received."""
        assert self._process.stdin is not None
        self.rpc.notify(Stop())
        with suppress(OSError):
            self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_GRACE_S)
        self.kill()
        for reader in self._readers:
            reader.join(1)

    def kill(self) -> None:
        kill(self._process)

    def _receive(self, message: PipelineMessage, payload: bytes) -> None:
        self._received_s = time.monotonic()
        self._on_notification(message, payload)

    def _read_stdout(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as pipe:
            self.rpc.listen(pipe)

    def _read_stderr(self) -> None:
        assert self._process.stderr is not None
        with self._process.stderr as pipe:
            for line in lines_of(pipe):
                self._stderr_tail.append(line)
                log_child_output("pipeline", None, line)


def unknown_label(settings: SourceSettings, known: Sequence[str]) -> str:
    """Return a warning if the settings name a label that the model lacks, which would silently count nothing.

    A class without a label is called by its number.
    """
    shapes: tuple[Zone | CountingLine | MaskArea, ...] = (*settings.zones, *settings.lines, *settings.masks)
    wanted = [*settings.labels, *settings.blur, *(label for shape in shapes for label in shape.labels)]
    label = next((each for each in wanted if each not in known and not each.isdigit()), None)
    if label is None:
        return ""
    hint = suggest(label, known) if known else ": it has only class numbers, so deploy it with --labels FILE"
    return f'the model has no label "{label}"{hint}'[:300]


def check_locates(workload: str, task: Task | None, labels: Sequence[str]) -> None:
    """Raise `BadInput` unless a model gives boxes with each of these labels."""
    if task is None or not task.may_find_boxes:
        raise BadInput(f'"{workload}" finds no boxes: set --blur on the source of a detector')
    for label in labels:
        if label not in task.labels and not (label.isdecimal() and int(label) >= len(task.labels)):
            raise BadInput(f'"{workload}" has no label "{label}"{suggest(label, task.labels)}')


class PipelineSupervisor:
    """Keeps a pipeline running while the device has sources, and connects it to the workers."""

    def __init__(
        self, host: DeviceContext, peer: DeviceMqttClient, server_of: Callable[[str], WorkloadServer | None]
    ) -> None:
        self._host, self._server_of = host, server_of
        self.source_status = SourceStatusTracker(host)
        self.outbox = Outbox(host, peer)
        peer.on_results_stored = self.outbox.confirm
        self.scenes = SceneOutbox(host, peer)
        peer.on_scenes_stored = self.scenes.confirm
        self._followers = LocalStreamServer(host.folder.watch)
        self._process: PipelineProcess | None = None
        self._gpu_failures = 0
        self._is_ending = False
        peer.has_unsent_results = lambda: (
            self._process is not None or self._is_ending or self.outbox.has_unsent or not self.scenes.spool.is_empty
        )
        self._configured: Configure | None = None
        self._changed = threading.Condition()
        self._wake, self._stop = threading.Event(), threading.Event()
        self._needed_until_s = 0.0
        self._tasks: dict[str, Task | None] = {}
        """Of the serving manifests, by digest."""
        self._events_only: set[Origin] = set()
        """A source that is removed stays in it, since its last frames are still on their way."""
        self._last_frames: dict[Origin, tuple[str, int]] = {}
        """Of each file that plays once: the playback and number of the last frame that was passed on."""
        self._thread = threading.Thread(target=self._supervise, name="cameras", daemon=True)
        self._thread.start()

    def reconcile(self) -> None:
        """Wake the supervising thread without waiting. Kill a hung pipeline, which frees whoever waits for it."""
        self._wake.set()
        if (process := self._process) and process.is_hung:
            threading.Thread(target=process.kill, daemon=True).start()

    def fetch(self, workload: str, header: bytes) -> tuple[PictureAnswer, bytes]:
        """Get a snapshot, kept frames or evidence. Those outlive their source, so this may start a pipeline."""

        def is_up_to_date() -> bool:
            """Whether the pipeline has been told of every mask that the agent knows."""
            return self._configured is not None and self._configured.sources == self._host.state.now.sources

        request = decode(header, PictureRequest, "the call")
        self._needed_until_s = time.monotonic() + FETCH_S
        self._wake.set()
        with self._changed:
            self._changed.wait_for(
                lambda: is_up_to_date() or (not self._configured and self.source_status.last_error), FETCH_S
            )
            process = self._process if is_up_to_date() else None
        if process is None:
            raise Unreachable(self.source_status.last_error or "the pipeline has not started")
        kind = _ANSWERS[type(request)]
        return process.rpc.ask(FetchPictures(workload=workload, request=request), kind, seconds=FETCH_S)

    def stop(self) -> None:
        self._stop.set()
        self._wake.set()
        self._thread.join(10)
        self._followers.close()
        self.outbox.close()
        self.scenes.close()

    def _supervise(self) -> None:
        failures, failed_s = 0, 0.0
        while not self._stop.is_set():
            self._wake.clear()
            try:
                self._ensure_pipeline()
                self._wake.wait(CHECK_EVERY_S)
            except Exception as error:
                self._recover(error)
                failures = 0 if time.monotonic() > failed_s + 2 * STEADY_S else failures + 1
                failed_s = time.monotonic()
                self._stop.wait(backoff_s(failures, first_s=0.25, longest_s=STEADY_S))
        self._stop_pipeline()

    def _recover(self, error: Exception) -> None:
        """Report the sources as down and end the pipeline. Nothing may escape, or no other would ever be started."""
        cause = str(error)
        if not isinstance(error, EdgewardError):
            log.error("could not supervise the pipeline", exc_info=error)
            cause = f"the agent could not supervise the pipeline: {type(error).__name__}: {redact(cause)}"
        for step in (self._stop_pipeline, partial(self.source_status.mark_all_down, cause)):
            try:
                step()
            except Exception:
                log.exception("could not clear up after the pipeline")

    def _ensure_pipeline(self) -> None:
        self._followers.open()
        if self._process and (cause := self._process.failure()):
            self._gpu_failures += self._process.gpu is not None
            raise EdgewardError(cause)
        state = self._host.state.now
        is_needed = state.sources or time.monotonic() < self._needed_until_s
        if is_needed and self._process is None:
            self._process = PipelineProcess(self._host, self._video_decoding(), self._on_notification, self._on_request)
        if self._process:
            serving = frozenset(name for name, record in state.workloads.items() if record.serving)
            node, models = self._process.gpu, self._model_inputs()
            wanted = Configure(sources=state.sources, serving=serving, render_node=node, models=models)
            if wanted != self._configured:
                flags = {(one.workload, one.name): one.settings.events_only for one in state.sources}
                self._events_only = {one for one in self._events_only | flags.keys() if flags.get(one, True)}
                self.scenes.spool.keep_checkpoints_of({f"{one.workload}+{one.name}" for one in state.sources})
                self._process.configure(wanted, self.scenes.spool.checkpoints())
                with self._changed:
                    self._configured = wanted
                    self._changed.notify_all()
        if not is_needed:
            self._stop_pipeline()

    def _video_decoding(self) -> VideoDecoding:
        """Choose how a new pipeline decodes. A driver that keeps crashing or hanging it is given up."""
        root = self._host.root
        if self._gpu_failures >= MAX_GPU_FAILURES:
            log.warning("video is decoded on the CPU: the pipeline failed %d times with the GPU", self._gpu_failures)
            return VideoDecoding(worker_python(root))
        video = find_video_decoding(root, worker_environment(root, os.environ))
        if video.probe and not video.device:
            log.warning("video is decoded on the CPU (see `edgeward-agent doctor`): %s", video.probe.reason)
        return video

    def _model_inputs(self) -> dict[str, ModelInputs]:
        """Describe each serving model that takes several cameras, or has state."""
        records = self._host.state.now.workloads.items()
        serving = {name: record.serving.manifest for name, record in records if record.serving}
        self._tasks = {digest: task for digest, task in self._tasks.items() if digest in serving.values()}
        for digest in {*serving.values()} - self._tasks.keys():
            with suppress(EdgewardError):
                self._tasks[digest] = self._host.releases.manifest(digest).task
        return {
            name: ModelInputs(
                cameras=task.camera_names,
                max_skew_s=(task.max_skew_ms or DEFAULT_MAX_SKEW_MS) / 1000,
                has_state=bool(task.state),
            )
            for name, digest in serving.items()
            if (task := self._tasks.get(digest)) and (task.camera_names or task.state)
        }

    def _stop_pipeline(self) -> None:
        self._is_ending = True
        with self._changed:
            process, self._process, self._configured = self._process, None, None
            self._changed.notify_all()
        try:
            if process:
                process.stop()
        finally:
            self._is_ending = False

    def _on_notification(self, message: PipelineMessage, payload: bytes) -> None:
        if isinstance(message, FrameProcessed):
            origin = message.workload, message.source
            if message.playback:
                # A pipeline that starts again goes back to the place that it last saved.
                playback, last = self._last_frames.get(origin, ("", 0))
                if playback == message.playback and message.frame <= last:
                    return
                self._last_frames[origin] = message.playback, message.frame
            if origin not in self._events_only:
                self.outbox.add(origin, payload)
            self._followers.broadcast(message.workload, payload)
        elif isinstance(message, SceneRecorded):
            self.scenes.add(message, payload)
        elif isinstance(message, PipelineStatus):
            self.source_status.update(replace(message, reports=tuple(map(self._with_hint, message.reports))))

    def _with_hint(self, report: SourceReport) -> SourceReport:
        server, key = self._server_of(report.workload), (report.workload, report.name)
        source = next((each for each in self._host.state.now.sources if (each.workload, each.name) == key), None)
        running = server.running if server else None
        task = running.candidate.manifest.task if running else None
        if source is None or task is None or task.kind in ("custom", "text", "tensor"):
            return report
        if report.reason and report.state not in (SourceState.RUNNING, SourceState.DEGRADED):
            return report
        reasons = unknown_label(source.settings, task.labels), report.reason
        return replace(report, reason="; ".join(filter(None, reasons))[:MAX_REASON_CHARACTERS])

    def _on_request(self, show: PipelineMessage) -> tuple[PipelineMessage, bytes]:
        if isinstance(show, Flush):
            self.outbox.flush(show.ended)
            if not self.scenes.spool.sync():
                raise Unreachable("scene events wait in memory, since the disk is full")
            return Flushed(), b""
        assert isinstance(show, FrameRequest | LinkRequest)
        server = self._server_of(show.workload)
        if isinstance(show, LinkRequest):
            return server.open_link() if server else LinkReply(), b""
        if server is None:
            raise Unreachable(f'"{show.workload}" is not serving now')
        if isinstance(show.request, Look):
            answer = replace(server.look(show.request), simulated=self._host.capabilities.simulated)
            if show.must_locate:
                running = server.running
                check_locates(show.workload, running.candidate.manifest.task if running else None, show.must_locate)
            return FrameReply(answer=answer, shadowed=server.compare_frame is not None), b""
        judge = server.compare_frame
        return ShadowReply(agrees=judge(show.request) if judge else None), b""
