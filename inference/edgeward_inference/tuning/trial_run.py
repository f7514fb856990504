"""Counts footage under some settings, with the pipeline's own rate cap, gates, detector and tracker."""

import statistics
import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from edgeward_inference.pipeline.detector import Detector, Model
from edgeward_inference.pipeline.model_client import Answer, ModelFrames, ScaledInput
from edgeward_inference.pipeline.motion_gate import MotionGate
from edgeward_inference.pipeline.rate_cap import RateCap
from edgeward_inference.pipeline.ring_buffer import RingBuffer, shared_memory
from edgeward_inference.scenes import Scene
from edgeward_inference.scenes.prediction import Predictor
from edgeward_inference.sources.frames import Frame
from edgeward_inference.tuning.event_matching import TimedEvent
from edgeward_inference.tuning.footage import Footage
from edgeward_protocol.errors import BadInput
from edgeward_protocol.mqtt.sources import Source
from edgeward_protocol.serving.tuning import Shortcuts
from edgeward_protocol.serving.worker import Look


class CachedModel:
    """Asks a model once for each part of each frame of one footage, however many runs want the answer."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._answers: dict[object, Answer] = {}
        self._times_s: list[float] = []
        self.asked = 0
        self.thread_s = 0.0
        """This thread's processor time within the real inferences, which `inference_s` covers."""

    @property
    def inference_s(self) -> float:
        """The time of one inference with its scaling. It is a quick one, since other work on the device slows many."""
        return statistics.quantiles(self._times_s * 2, n=10)[0]

    def infer(self, frames: ModelFrames, look: Look) -> Answer:
        self.asked += 1
        if (key := (frames.frame.stream_time_s, look.region)) not in self._answers:
            started_s, thread_s = time.perf_counter(), time.thread_time()
            self._answers[key] = self._model.infer(frames, look)
            self._times_s.append(time.perf_counter() - started_s)
            self.thread_s += time.thread_time() - thread_s
        return self._answers[key]

    def repeatable_input(self, frame: Frame, look: Look) -> ScaledInput | None:
        return self._model.repeatable_input(frame, look)


class TrialRun:
    """One source on a device that keeps up with it. It is also the `MotionWatcher` of its footage."""

    def __init__(self, source: Source, shortcuts: Shortcuts, model: CachedModel, phase: float = 0.0) -> None:
        """`phase` is the share of the time between two frames by which the run starts late."""
        self.shortcuts, self._model = shortcuts, model
        self._settings = replace(
            source.settings, max_fps=shortcuts.max_fps, motion=shortcuts.motion, detect_every=shortcuts.detect_every
        )
        self._source = replace(source, settings=self._settings)
        self._delay_s, self._first_s = phase / shortcuts.max_fps if shortcuts.max_fps else 0.0, 0.0
        self._cap, self._gate, self._detector = RateCap(), MotionGate(), Detector(model)
        self._scene, self._predictor = Scene(self._settings), Predictor()
        self._events: list[TimedEvent] = []
        self.frames = self.still_frames = self.inferences = 0
        self.warning = ""

    @property
    def events(self) -> list[TimedEvent]:
        """Those so far, and the exits that are not yet confirmed, which a run with more frames may have."""
        return self._events + [
            TimedEvent(visit.seen, (zone, ""), visit.label, is_exit=True)
            for track in self._scene.state.tracks
            for zone, visit in track.visits.items()
            if visit.label is not None and (track.missed_after_s is not None or visit.out_since is not None)
        ]

    def take(self, frames: ModelFrames, time_s: float) -> None:
        """Take the next frame that was decoded."""
        frame, settings, scene = frames.frame, self._settings, self._scene
        self._first_s = self._first_s if self.frames else time_s
        self.frames, self.still_frames = self.frames + 1, self.still_frames + (self.still_share() > 0)
        if (
            time_s < self._first_s + self._delay_s
            or not self._cap.admits(settings.max_fps, time_s, frame.pause_s)
            or not self._gate.passes(frame, settings, time_s, scene.activity)
            or self._predictor.predict(scene.state, settings, frame.size, time_s)
        ):
            return
        asked = self._model.asked
        answer = self._detector.detect(self._source, frames, time_s, restart=False, may_reuse=bool(settings.motion))
        self.inferences += self._model.asked - asked
        before = {track.number: track for track in scene.state.tracks}
        seen = scene.observe(answer.inferred.results, frame.size, time_s)
        self._predictor.note(seen, settings, frame.size, time_s)
        for one in seen.events:
            what, is_exit = (one.line or one.zone or "", one.direction or ""), one.kind == "left"
            visit = before[one.track].visits.get(what[0]) if is_exit and one.track in before else None
            self._events.append(TimedEvent(visit.seen if visit else time_s, what, one.label, is_exit))
        self.warning = self.warning or scene.count_warning

    def still_share(self) -> float:
        return self._gate.still_share(self._settings, self._scene.activity)

    def has_changed(self, frame: Frame) -> bool:
        return self._gate.has_changed(frame, self._settings, self._scene.activity)

    def changes(self) -> int:
        return self._gate.changes

    def count_still(self, frames: int) -> None:
        """Do nothing, since the saving shows in the time that the run takes."""


def play(
    footage: Footage, runs: Sequence[TrialRun], ring: RingBuffer, on_frame: Callable[[float], None]
) -> tuple[tuple[float, float], float]:
    """Decode footage once for all runs. A lone run also decides which packets are decoded, as a lone source does.

    Returns:
        The times of the first and the last frame, and the processor time that decoding took.
    """
    span, decoding_s, resumed_s = None, 0.0, time.thread_time()
    for time_s, frame in footage.frames(runs[0] if len(runs) == 1 else None):
        decoding_s += time.thread_time() - resumed_s
        span = (span[0] if span else time_s), time_s
        with shared_memory({"": ring}) as share:
            for run in runs:
                run.take(ModelFrames(frame, share), time_s)
        on_frame(time_s - span[0])
        resumed_s = time.thread_time()
    if span is None or span[0] >= span[1]:
        raise BadInput("the footage holds no two frames that can be read")
    return span, decoding_s
