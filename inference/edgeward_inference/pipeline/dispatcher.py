"""Takes a source's decoded frames to its models, several at a time, and records their results in order."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

from edgeward_inference.pipeline.background_jobs import BackgroundJobs, ProcessedFrame
from edgeward_inference.pipeline.chains import Chain, activity_of, chain_failure, counts_in_crops, crops_for, details_of
from edgeward_inference.pipeline.companions import Companion, LiveCompanion
from edgeward_inference.pipeline.detector import Detector
from edgeward_inference.pipeline.fair_share import Usage
from edgeward_inference.pipeline.frame_queue import FrameQueue
from edgeward_inference.pipeline.model_client import Answer, ModelClient, ModelFrames
from edgeward_inference.pipeline.motion_gate import MotionGate
from edgeward_inference.pipeline.overload import OverloadMeter, frames_due
from edgeward_inference.pipeline.rate_cap import RateCap
from edgeward_inference.pipeline.ring_buffer import RingBuffer, shared_memory
from edgeward_inference.pipeline.source_session import NumberedFrame, SourceSession
from edgeward_inference.scenes.scene import Activity
from edgeward_inference.sources.frames import Frame
from edgeward_inference.sources.main_stream import MainStream
from edgeward_protocol.errors import BadInput, EdgewardError, Unreachable
from edgeward_protocol.serving.pipeline import ModelInputs
from edgeward_protocol.source_urls import SourceKind, kind_of

T = TypeVar("T")

RING_SLOTS = 3
RETRY_S = 0.5
TRIES = 3
"""Of a file's frame on which the model or its worker fails."""
UNPAIRED_FRAMES = 10
"""After this many in a row for which another camera had no frame, the source is down."""
CATCH_UP_SPEED = 2
"""Frames that are decoded late wait for the model, but go by at least this many times as fast as they came."""


@dataclass(eq=False)
class _Job:
    """One frame on its way through a chain."""

    ticket: int
    item: NumberedFrame
    chain: Chain
    free_slot: Callable[[], None]
    """Lets another source's frame reach the first model."""
    others: dict[SourceSession, Frame] | None = None
    """The frames of the further cameras, or None if the model is not to see this frame."""
    answers: dict[SourceSession, Answer] = field(default_factory=dict)
    failures: dict[SourceSession, str] = field(default_factory=dict)


class FrameDispatcher:
    """Sends a source's frames to its model, and their crops to chained models, on several threads."""

    def __init__(
        self,
        chain: Chain,
        client_of: Callable[[str], ModelClient],
        background: BackgroundJobs,
        rings: Path,
        *,
        is_companion: bool = False,
    ) -> None:
        self.chain, self._client_of, self._background = chain, client_of, background
        self._is_file = kind_of(self.root.source.url) is SourceKind.PATH
        self.queue, self.gate, self.overload = FrameQueue(), MotionGate(), OverloadMeter()
        self._file_cap, self._usage, self._totals = RateCap(), Usage(), Counter[str]()
        self._held, self._due_while_held = 0, 0.0
        """At the last check: how many packets had been left undecoded, and how many frames were due among them."""
        new_ring = partial(RingBuffer, RING_SLOTS, rings)
        self._rings = defaultdict(new_ring, {"": new_ring()})
        """By the name of a further camera. The first has no name."""
        self._detectors: dict[SourceSession, Detector] = {}
        self._take_lock = threading.Lock()
        self._queued_s = 0.0, 0.0
        """Of the last frame that a camera queued: its own time, and when that was."""
        self.models: Mapping[str, ModelInputs] = {}
        self.companions: Mapping[SourceSession, Companion] = {}
        """The further cameras of the first model."""
        self.history = LiveCompanion() if is_companion else None
        """Takes the frames in place of the queue, if the source is itself a further camera."""
        self.main_stream: MainStream | None = None
        """Gives the evidence, if the frames are of a sub-stream."""
        self._unpaired = 0
        self._connection = 0
        self._state_connection: int | None = None
        """That of the frames which made the model's state. They may still be under way when the next one begins."""
        self._threads, self._in_hand = 0, list[_Job]()
        if not is_companion:
            self._add_thread()

    @property
    def root(self) -> SourceSession:
        return next(iter(self.chain))

    @property
    def activity(self) -> Activity:
        """What the tracks of the whole chain tell the motion gate."""
        return activity_of(self.chain)

    @property
    def lacks_companion(self) -> bool:
        """Whether the source is down because a further camera has had no frame to go with its own."""
        return self._unpaired >= UNPAIRED_FRAMES

    @property
    def still_share(self) -> float:
        """The least share of the picture whose change matters while nothing moves, and otherwise 0.

        Cameras that go into one model together need all their frames, in time, to be paired.
        """
        if self.history or self.companions:
            return 0
        return self.gate.still_share(self.root.source.settings, self.activity)

    def put(self, item: NumberedFrame, *, is_due: bool = True) -> None:
        """Take a decoded frame. A camera's meets the motion gate here, and a file's in `_take`.

        Args:
            item: The frame.
            is_due: Whether a camera's `max_fps` allows it.
        """
        frame = self.main_stream.attach(item.frame) if self.main_stream else item.frame
        item = NumberedFrame(frame, item.number, item.place, self._connection)
        if self.history:
            self.history.put(item)
        elif self._is_file:
            self.queue.put(item)
        elif is_due:
            self._offer(item)
        else:
            if not frame.late_s:
                self.queue.refresh(item)
            self.count("skipped")

    def restart_state(self) -> None:
        """Say that the next frame does not follow on from the last."""
        self._connection += 1

    def count(self, what: str, amount: int = 1) -> None:
        self._totals[what] += amount
        for session in self.chain:
            session.count(what, amount)

    def check_load(self, now_s: float, stream_fps: float | None) -> None:
        """Bring `overload` up to date. A frame that the motion gate spared the model was dealt with too."""
        totals, settings = self._totals, self.root.source.settings
        held = 0 if self._is_file else totals["still"] - totals["gated"]
        self._due_while_held += frames_due(held - self._held, stream_fps, settings)
        self._held = held
        self.overload.update(
            now_s, totals["served"] + totals["gated"] + self._due_while_held, totals["dropped"], settings
        )

    def note_blindness(self) -> None:
        """Say that the camera has just failed, so that the time up to its next frame does not count as watched."""
        for session in self.chain:
            session.note_blindness()

    def drain(self) -> None:
        """Wait for the frames in progress, and release their shared memory."""
        self.queue.wait_until_done()
        self._release_rings()

    def close(self) -> None:
        self.queue.close()

    def _offer(self, item: NumberedFrame) -> None:
        if item.frame.late_s:
            # These come all at once, and what the model finds in one decides whether the gate passes the next.
            time_s, queued_s = self._queued_s
            self.queue.wait_until_done(queued_s + (item.time_s - time_s) / CATCH_UP_SPEED - time.monotonic())
        if not self._has_moved(item):
            self._totals["gated"] += 1
            self.count("still")
            return
        self._queued_s = item.time_s, time.monotonic()
        if self.queue.put(item):
            self.count("dropped")

    def _has_moved(self, item: NumberedFrame) -> bool:
        return self.gate.passes(item.frame, self.root.source.settings, item.time_s, self.activity)

    def _release_rings(self) -> None:
        for ring in self._rings.copy().values():
            ring.release()

    def _add_thread(self) -> None:
        """Start another thread if all are busy. A camera that its model keeps up with needs only two.

        A file may have one more than the model has slots, so that no slot idles while results are recorded.
        """
        most = self._client_of(self.root.source.workload).fair_share.slots + self._is_file
        if self._threads <= len(self._in_hand) and self._threads < most:
            self._threads += 1
            threading.Thread(target=self._process_frames, name="inference", daemon=True).start()

    def _process_frames(self) -> None:
        while job := self._take():
            if job.others is not None:
                self._retry(job, self.root, partial(self._infer_chain, job))
            job.free_slot()
            with self.queue.in_order(job.ticket):
                self._totals["served"] += 1
                if self.root.health.fault:
                    self.note_blindness()
                for session in () if self.queue.closed.is_set() else job.chain:
                    self._record(job, session)
                self._in_hand.remove(job)
            del job
        self._release_rings()

    def _take(self) -> _Job | None:
        """Wait for a frame and for a free slot of the model, and only then take the newest. None once closed."""
        with self._take_lock:
            while self._is_file and (left_s := self._file_cap.wait_s(self._max_fps, time.monotonic())):
                if self.queue.closed.wait(min(left_s, RETRY_S)):
                    break
            source = self.root.source
            has_state = self.models.get(source.workload, ModelInputs()).has_state
            may_predict = (source.settings.detect_every or 1) > 1
            self.queue.wait_for_frame(is_serial=has_state or may_predict)
            free_slot = self._client_of(source.workload).fair_share.acquire(self._usage)
            if (taken := self.queue.take()) is None:
                free_slot()
                return None
            self._in_hand.append(job := _Job(*taken, self.chain, free_slot))
            self._add_thread()
            if self._is_file:
                self._file_cap.take(self._max_fps, time.monotonic())
            if self._is_file and not self._has_moved(job.item):
                self.count("still")
            elif not (may_predict and self._predict(job)):
                self._pair(job)
            return job

    @property
    def _max_fps(self) -> float | None:
        return self.root.source.settings.max_fps

    def _predict(self, job: _Job) -> bool:
        """Publish the tracker's prediction in place of a detection if it can stand in, and return whether it could."""
        root, *later = job.chain
        if job.item.connection != self._state_connection or counts_in_crops(job.chain):
            return False
        if not root.record_prediction(job.item):
            return False
        for session in later:
            session.count("skipped")
        return True

    def _pair(self, job: _Job) -> None:
        """Give a job each further camera's frame for its moment, or else the reason why one is missing."""
        others, model = {}, self.models.get(self.root.source.workload, ModelInputs())
        for session, companion in self.companions.items():
            fault = f'source "{session.source.name}" has no frame within {model.max_skew_s * 1000:g} ms'
            try:
                if frame := companion.frame_at(job.item.time_s, model.max_skew_s):
                    others[session] = frame
                    continue
            except (EdgewardError, OSError) as error:
                fault = f'source "{session.source.name}": {error}'
            self._unpaired += 1
            if self.lacks_companion:
                self.root.last_error = fault
            job.failures[self.root] = fault
            for each in job.chain:
                each.count("dropped")
            return
        self._unpaired, job.others = 0, others

    def _infer_chain(self, job: _Job) -> None:
        item, may_reuse = job.item, bool(self.root.source.settings.motion)
        companions = {session.source.name: frame for session, frame in (job.others or {}).items()}
        with shared_memory(self._rings) as share:
            for session, parent in job.chain.items():
                source, detector = session.source, self._detector_of(session)
                if parent is None:
                    frames = ModelFrames(item.frame, share, companions)
                    restart = item.connection != self._state_connection or item.place == 0
                    answer = detector.detect(source, frames, item.time_s, restart=restart, may_reuse=may_reuse)
                    job.answers[session], self._state_connection = answer, item.connection
                    job.free_slot()
                elif parent in job.answers and (
                    crops := crops_for(session, parent, job.answers[parent].inferred.results)
                ):
                    frames = ModelFrames(item.frame, share)
                    detect = partial(detector.detect_in, source, frames, item.time_s, crops, may_reuse=may_reuse)
                    if found := self._retry(job, session, detect):
                        job.answers[session] = found

    def _detector_of(self, session: SourceSession) -> Detector:
        """Return a session's detector. Making a new one drops those of sessions that have left the chain."""
        if (detector := self._detectors.get(session)) is None:
            detector = Detector(self._client_of(session.source.workload))
            kept = {one: its for one, its in self._detectors.items() if one in self.chain}
            self._detectors = {**kept, session: detector}
        return detector

    def _retry(self, job: _Job, session: SourceSession, step: Callable[[], T]) -> T | None:
        """Return what `step` does, or else note in the job why the session is left without an answer.

        A camera has a newer frame to offer. A file waits out whatever is not this frame's fault, and goes on after a
        frame on which the model fails.
        """
        tries, is_live = 0, job.item.place is None
        while tries < TRIES:
            try:
                done, session.last_error = step(), ""
                job.failures.pop(session, None)
                return done
            except EdgewardError as error:
                session.last_error = job.failures[session] = str(error)
                tries += not isinstance(error, BadInput | Unreachable)
            job.free_slot()
            if is_live and session is not self.root:
                break
            if self.queue.closed.wait(RETRY_S) or is_live:
                break
        session.count("errors")
        return None

    def _record(self, job: _Job, session: SourceSession) -> None:
        answer, failure = job.answers.get(session), chain_failure(job.chain, job.failures, session)
        if answer is None and not failure and (whole := job.answers.get(next(iter(job.chain)))):
            session.record_no_crops(job.item, whole.inferred)
            return
        if failure:
            session.note_blindness()
        details = details_of(job.chain, job.answers, session)
        results = session.record(job.item, answer, job.failures.get(session, ""), details)
        if results and answer:
            others = job.others if job.others and session is self.root else {}
            for companion, frame in others.items():
                companion.record_companion(frame, results)
            frames = {"": job.item.frame} | {one.source.name: frame for one, frame in others.items()}
            self._background.submit(ProcessedFrame(session, results, frames, self._rings), answer.shadow)
