"""The state of each source: tracks and counts, statistics, and the checkpoint that outlasts a restart."""

import hashlib
import logging
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec import Raw, Struct
from msgspec.structs import replace

from edgeward_bundles.reference_frames.comparison import objects_in
from edgeward_inference.camera_health.monitor import CameraMonitor
from edgeward_inference.pipeline.evidence_store import EvidenceStore
from edgeward_inference.pipeline.model_client import Answer
from edgeward_inference.pipeline.scene_recorder import Details, SceneRecorder
from edgeward_inference.scenes import Observation, Scene, SceneState
from edgeward_inference.scenes.masks import has_map, without_maps
from edgeward_inference.scenes.prediction import Predictor
from edgeward_inference.scenes.scene import Activity
from edgeward_inference.sources.frames import Frame
from edgeward_protocol.errors import BadInput
from edgeward_protocol.histogram import Histogram, bucket_of
from edgeward_protocol.mqtt.results import MAX_FRAME_RESULTS_BYTES, FrameResults
from edgeward_protocol.mqtt.scenes import EvidenceKind, ScenePeriod, SceneRecord
from edgeward_protocol.mqtt.sources import SAMPLED_CLASSES, Source, SourceSample
from edgeward_protocol.serving.calls import Inferred
from edgeward_protocol.serving.pipeline import FrameProcessed, PipelineMessage, SceneRecorded
from edgeward_protocol.source_urls import SourceKind, camera_identity, kind_of
from edgeward_protocol.wire import decode, encode
from edgeward_system.durable import write_durably

log = logging.getLogger(__name__)

_LABEL_CHARACTERS = 256
_OMITTED_LABELS = 64

SAVE_EVERY_S = 10.0
PICTURE_S = 0.1
"""To the tracker, a folder is a video with this time between its pictures."""


class Checkpoint(Struct, frozen=True, kw_only=True):
    """What a source remembers across a restart: its position in a file, and its scene."""

    url: str = ""
    """Its digest."""
    place: int = 0
    ended: bool = False
    scene: SceneState = SceneState()
    playback: str = ""
    failures: int = 0
    """How many frames of a file the model failed on."""
    first_failure: str = ""
    revision: int = 0
    period: ScenePeriod | None = None
    """The minute under way, which the next run sends if this one is killed. Only the agent's copy has it."""


def _read_checkpoint(text: bytes | str) -> Checkpoint:
    """Return an empty checkpoint for one that is missing or damaged."""
    with suppress(BadInput):
        return decode(text, Checkpoint, "a checkpoint")
    return Checkpoint()


@dataclass(frozen=True)
class NumberedFrame:
    """A frame with its sequence number."""

    frame: Frame
    number: int
    place: int | None = None
    """In a file or folder, which unlike `number` starts again with each loop."""
    connection: int = 0
    """Frames with the same number here follow on from each other."""

    @property
    def time_s(self) -> float:
        """The source's own time, by which motion is judged. It does not follow the device's calendar clock."""
        if self.frame.position_s is not None:
            return self.frame.position_s
        return self.frame.uptime_s - self.frame.late_s if self.place is None else self.place * PICTURE_S


class SourceSession:
    """The state of one source of one workload: its scene, its statistics and its checkpoint."""

    def __init__(
        self,
        source: Source,
        path: Path,
        publish: Callable[[PipelineMessage, bytes], None],
        evidence: EvidenceStore,
        spooled: str,
    ) -> None:
        """`spooled` is the checkpoint that the agent stored with the source's last scene records, if any."""
        self.source, self.path, self._publish = source, path, publish
        self.lock = threading.RLock()
        self._url = hashlib.sha256(camera_identity(source.url).encode()).hexdigest()
        saved, recorded = Checkpoint(), _read_checkpoint(spooled)
        with suppress(OSError):
            saved = _read_checkpoint(path.read_bytes())
        self._recorded: Checkpoint | None = None
        """While a file plays part of itself again: up to where its scene records are made, and the scene there."""
        is_same_pass = (recorded.url, recorded.playback) == (self._url, saved.playback) and self.plays_once
        if is_same_pass and recorded.place >= saved.place:
            self._recorded = replace(recorded, period=None)
        elif recorded.revision > saved.revision and not is_same_pass:
            saved = replace(recorded, period=None)
        saved = replace(saved, revision=max(saved.revision, recorded.revision))
        if saved.url != self._url:
            saved = Checkpoint(url=self._url, scene=saved.scene, revision=saved.revision + 1)
            self.playlist_path.unlink(missing_ok=True)
        self.place = saved.place
        """Of the next frame in a file or folder."""
        self.ended = saved.ended
        self._playback = saved.playback or secrets.token_hex(8)
        self._failures, self._first_failure, self._revision = saved.failures, saved.first_failure, saved.revision
        self._scene, self._predictor = Scene(source.settings, saved.scene), Predictor()
        self._saved, self._saved_s = saved, time.monotonic()
        if self.plays_once and not saved.playback:
            self.save(self.checkpoint())
        self.health = CameraMonitor(path.with_suffix(".view"), self._url)
        self.latest: tuple[Frame, FrameResults] | None = None
        self.last_error = ""
        """Why the model gave no answer to the last frame."""
        self.kept_s = -float("inf")
        self._counts: Counter[str] = Counter()
        self._latencies: Counter[int] = Counter()
        self._classes: Counter[str] = Counter()
        self._tenths: Counter[int] = Counter()
        self._recorder = SceneRecorder(source, evidence)
        self.is_masked = True
        """Whether something is to be hidden in this camera's pictures."""
        self.hides_maps = True
        """The same for any camera that feeds the model beside this one."""
        self._has_hidden_maps = False
        self._spool([recorded.period] if recorded.period else [])

    @property
    def plays_once(self) -> bool:
        with suppress(BadInput):
            return kind_of(self.source.url) is SourceKind.PATH and not self.source.settings.loop
        return False

    @property
    def playlist_path(self) -> Path:
        return self.path.with_suffix(".playlist")

    @property
    def activity(self) -> Activity:
        return self._scene.activity

    @property
    def count_warning(self) -> str:
        """Why the counts cannot be trusted, or else nothing."""
        return self._scene.count_warning

    @property
    def evidence(self) -> EvidenceKind | None:
        """What is kept of each event."""
        wanted = self.source.settings.evidence
        return "picture" if wanted == "clip" and self.is_masked else wanted

    @property
    def privacy_warning(self) -> str:
        """What is held back because it cannot be masked, or else nothing."""
        if self._has_hidden_maps:
            return "its maps are sent without their values, since a tensor cannot be masked or blurred"
        if self.evidence != self.source.settings.evidence:
            return "it keeps pictures as evidence, since a clip cannot be masked or blurred"
        return ""

    @property
    def failures(self) -> str:
        """What the model could not answer in a file, or else nothing."""
        more = f" (and on {self._failures - 1} more)" if self._failures > 1 else ""
        return self._first_failure and f"the model failed on {self._first_failure}{more}"

    @property
    def is_end_saved(self) -> bool:
        """Whether a file has ended, with all its results safe."""
        return self.ended and (self._saved.ended, self._saved.place) == (True, self.place)

    def rewind(self) -> None:
        """Start another pass through a file or folder."""
        with self.lock:
            self.place, self.ended, self._playback = 0, False, secrets.token_hex(8)
            self._failures, self._first_failure, self._recorded = 0, "", None

    def note_blindness(self) -> None:
        """Say that the time around now was not watched."""
        self._recorder.blind_at = time.time()

    def close_period(self, *, only_if_over: bool = False) -> None:
        """Publish the minute under way. With `only_if_over`, only once no frame can add to it."""
        with self.lock:
            if not only_if_over or (self.ended and self.plays_once) or self._recorder.is_overdue(time.time()):
                self._spool(self._recorder.periods.close())

    def count(self, what: str, amount: int = 1) -> None:
        """Add to a counter, which is named after a field of `SourceSample`."""
        with self.lock:
            self._counts[what] += amount

    def take_sample(self) -> SourceSample:
        """Return the statistics since the last call, and reset them."""
        with self.lock:
            sample = SourceSample(
                name=self.source.name,
                workload=self.source.workload,
                latency=Histogram.of(self._latencies),
                classes=dict(self._classes.most_common(SAMPLED_CLASSES)),
                confidence=tuple(self._tenths[tenth] for tenth in range(10)) if self._tenths else (),
                **self._counts,
            )
            for counter in (self._counts, self._latencies, self._classes, self._tenths):
                counter.clear()
        return sample

    def record_no_crops(self, item: NumberedFrame, whole: Inferred) -> None:
        """Take a frame in which there was nothing to crop. It has no results, but tracks end and zones empty."""
        with self.lock:
            is_new = item.place is None or item.place >= self.place
            self.record(item, None)
            if is_new and (self.source.settings.lines or self.source.settings.zones):
                version = self.latest[1].version if self.latest else ""
                self._observe(item, Answer(replace(whole, version=version, results=())), {})

    def record_companion(self, frame: Frame, results: FrameResults) -> None:
        """Note a frame that went into the model beside another source's, which has the results."""
        with self.lock:
            self._counts["frames"] += 1
            self.latest = (
                frame,
                replace(results, source=self.source.name, size=frame.size, results=(), zones={}, lines={}),
            )

    def record_prediction(self, item: NumberedFrame) -> bool:
        """Publish the next frame's results as the tracker predicts them, or return False if the model must see it."""
        with self.lock:
            if (
                self.latest is None
                or item.frame.file is not None
                or (item.place is not None and item.place < self.place)
            ):
                return False
            seen = self._predictor.predict(self._scene.state, self.source.settings, item.frame.size, item.time_s)
            if seen is None:
                return False
            last = self.latest[1]
            inferred = Inferred(version=last.version, variant=last.variant, latency_ms=0, simulated=last.simulated)
            self.place = self.place if item.place is None else item.place + 1
            self._publish_results(item, self._complete_frame(item, Answer(inferred, is_reused=True), seen, {}))
            return True

    def record(
        self, item: NumberedFrame, answer: Answer | None, failure: str = "", details: Details | None = None
    ) -> FrameResults | None:
        """Take the model's answer to the next frame, or why it failed on it, and publish the results.

        A frame that a file gives again, for the sake of another session, is passed over.
        """
        with self.lock:
            if item.place is not None:
                if item.place < self.place:
                    return None
                self.place = item.place + 1
                if failure:
                    self._failures += 1
                    name = item.frame.file or f"frame {item.place}"
                    self._first_failure = self._first_failure or f"{name}: {failure[:200]}"
            if answer is None:
                return None
            results = self._observe(item, answer, details or {})
            self._publish_results(item, results)
            return results

    def checkpoint(self) -> Checkpoint:
        with self.lock:
            self._revision += 1
            return Checkpoint(
                url=self._url,
                place=self.place,
                ended=self.ended,
                scene=self._scene.state,
                playback=self._playback,
                failures=self._failures,
                first_failure=self._first_failure,
                revision=self._revision,
            )

    @property
    def is_save_due(self) -> bool:
        """Whether a checkpoint should be written. Tracks alone are not worth a write to flash."""
        last, is_late = self._saved, time.monotonic() >= self._saved_s + SAVE_EVERY_S
        if not self.plays_once:
            return is_late and self._scene.state.lines != last.scene.lines
        if self._playback != last.playback or (self.ended and not self.is_end_saved):
            return True
        return is_late and self.place != last.place

    def save(self, checkpoint: Checkpoint) -> None:
        """Write a checkpoint. For a file that plays once, the results up to its place must be safe already."""
        try:
            write_durably(self.path, encode(checkpoint))
        except OSError as error:
            log.warning("cannot save %s: %s", self.path, error.strerror)
        self._saved, self._saved_s = checkpoint, time.monotonic()

    def _publish_results(self, item: NumberedFrame, results: FrameResults) -> None:
        self.latest = item.frame, results
        self._counts["frames"] += 1
        self._counts["reused"] += results.reused
        self._latencies[bucket_of(results.latency_ms)] += 1
        for each in objects_in(results.results):
            self._classes[each.label[:_LABEL_CHARACTERS]] += 1
            self._tenths[min(9, max(0, int(each.score * 10)))] += 1
        saw = FrameProcessed(
            workload=results.workload, source=results.source, playback=results.playback, frame=results.frame
        )
        self._publish(saw, _encode_within_limit(results))

    def _observe(self, item: NumberedFrame, answer: Answer, details: Details) -> FrameResults:
        """Move the scene on by a frame."""
        if self._recorded and item.place is not None and item.place >= self._recorded.place:
            # The model may have answered differently this time, and the events that follow must fit those before.
            self._scene, self._recorded = Scene(self.source.settings, self._recorded.scene), None
        frame = item.frame
        self._scene.settings = settings = self.source.settings
        seen = self._scene.observe(answer.inferred.results, frame.size, item.time_s, is_video=frame.file is None)
        self._predictor.note(seen, settings, frame.size, item.time_s)
        return self._complete_frame(item, answer, seen, details)

    def _complete_frame(self, item: NumberedFrame, answer: Answer, seen: Observation, details: Details) -> FrameResults:
        """Return a frame's results as they may leave, and publish its scene records unless an earlier run has."""
        source, frame, recorder = self.source, item.frame, self._recorder
        results = self._results_of(item, answer, seen)
        self._has_hidden_maps = self.hides_maps and any(map(has_map, results.results))
        if self._has_hidden_maps:
            results = replace(results, results=without_maps(results.results))
        has_events = bool(source.settings.lines or source.settings.zones)
        if has_events or source.settings.track:
            recorder.remember(source, frame, results, seen, details)
            results = recorder.with_texts(results)
            if has_events and not self._recorded:
                self._spool(recorder.record(source, frame, results, seen, self.evidence))
            recorder.forget_all_but({track.number for track in self._scene.state.tracks})
        return results

    def _spool(self, records: Sequence[SceneRecord]) -> None:
        if records:
            checkpoint = self._recorded or replace(self.checkpoint(), period=self._recorder.periods.so_far())
            encoded = tuple(Raw(encode(one)) for one in records)
            message = SceneRecorded(workload=self.source.workload, source=self.source.name, records=encoded)
            self._publish(message, encode(checkpoint))

    def _results_of(self, item: NumberedFrame, answer: Answer, seen: Observation) -> FrameResults:
        frame = item.frame
        # Frame numbers compare only within one numbering, which a loop that ran before has shifted.
        is_replayable = item.place is not None and not self.source.settings.loop
        playback = f"{self._playback}-{item.number - (item.place or 0)}" if is_replayable else None
        return FrameResults(
            workload=self.source.workload,
            source=self.source.name,
            frame=item.number,
            time=round(frame.time, 3),
            position_s=None if frame.position_s is None else round(frame.position_s, 3),
            file=frame.file,
            damaged=frame.is_patched,
            reused=answer.is_reused,
            size=frame.size,
            version=answer.inferred.version,
            variant=answer.inferred.variant,
            latency_ms=round((time.monotonic() - frame.uptime_s) * 1000, 2),
            simulated=answer.inferred.simulated,
            results=seen.results,
            zones=seen.zones,
            lines=seen.lines,
            playback=playback,
        )


def _encode_within_limit(frame: FrameResults) -> bytes:
    """Return a frame's results as JSON. The weakest that do not fit are only counted, by label."""
    text, kept = encode(frame), len(frame.results)
    while len(text) > MAX_FRAME_RESULTS_BYTES and kept:
        kept = min(kept - 1, int(kept * 0.95 * MAX_FRAME_RESULTS_BYTES / len(text)))
        ranked = sorted(frame.results, key=lambda each: -each.score)
        labels = Counter(each.label[:_LABEL_CHARACTERS] for each in ranked[kept:])
        omitted = Counter(dict(labels.most_common(_OMITTED_LABELS)))
        omitted += Counter({"(other)": labels.total() - omitted.total()})
        text = encode(replace(frame, results=tuple(ranked[:kept]), omitted=dict(omitted)))
    return text
