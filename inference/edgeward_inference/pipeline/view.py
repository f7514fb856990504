"""One source as its workload sees it: the scene, the counts, and what outlasts a restart."""

import hashlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from edgeward_inference.scenes import Scene, SceneState
from edgeward_inference.sources.frames import Frame
from edgeward_protocol.errors import BadInput
from edgeward_protocol.histogram import Histogram, bucket_of
from edgeward_protocol.mqtt.results import MAX_FRAME_RESULTS_BYTES, FrameResults, Sighting
from edgeward_protocol.mqtt.sources import SAMPLED_CLASSES, Source, SourceSample
from edgeward_protocol.serving.calls import Inferred
from edgeward_protocol.source_urls import shown
from edgeward_protocol.wire import decode, encode
from edgeward_system.durable import write_durably

log = logging.getLogger(__name__)

_LABEL_CHARACTERS = 256

SAVE_EVERY_S = 10.0
PICTURE_S = 0.1
"""To the tracker, a folder is a video with this time between its pictures."""


@dataclass(frozen=True)
class Numbered:
    frame: Frame
    number: int
    place: int | None = None
    """In a file or folder, which unlike `number` starts again with each loop."""


class _Saved(Struct, frozen=True, kw_only=True):
    url: str = ""
    """Its digest."""
    place: int = 0
    ended: bool = False
    scene: SceneState = SceneState()


class View:
    def __init__(self, source: Source, path: Path, publish: Callable[[str, bytes], None]) -> None:
        self.source, self.path, self._publish = source, path, publish
        self.lock = threading.RLock()
        self._saved, self._saved_s = _Saved(), time.monotonic()
        with suppress(OSError, BadInput):
            self._saved = decode(path.read_bytes(), _Saved, str(path))
        self._url = hashlib.sha256(shown(source.url).encode()).hexdigest()
        is_same = self._saved.url == self._url
        self.place = self._saved.place if is_same else 0
        """Of the next frame in a file or folder."""
        self.ended = self._saved.ended and is_same
        self._scene = Scene(source.settings, self._saved.scene)
        self.latest: tuple[Frame, FrameResults] | None = None
        self.trouble = ""
        """Why the model gave no answer to the last frame."""
        self.kept_s = -float("inf")
        self._counts: Counter[str] = Counter()
        self._latencies: Counter[int] = Counter()
        self._classes: Counter[str] = Counter()
        self._tenths: Counter[int] = Counter()

    def count(self, what: str) -> None:
        """`what` is a field of `SourceSample`."""
        with self.lock:
            self._counts[what] += 1

    def drain(self) -> SourceSample:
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

    def see(self, item: Numbered, answer: Inferred | None) -> FrameResults | None:
        """Frames come in order. One that a file gives again, for the sake of another view, is passed over."""
        with self.lock:
            if item.place is not None:
                if item.place < self.place:
                    return None
                self.place = item.place + 1
            if answer is None:
                return None
            results = self._observe(item, answer)
            self.latest = item.frame, results
            self._counts["frames"] += 1
            self._latencies[bucket_of(results.latency_ms)] += 1
            for each in verdicts(results.results):
                self._classes[each.label[:_LABEL_CHARACTERS]] += 1
                self._tenths[min(9, max(0, int(each.score * 10)))] += 1
            sent = results
            while len(text := encode(sent)) > MAX_FRAME_RESULTS_BYTES:
                sent = replace(sent, results=sent.results[: len(sent.results) // 2])
            self._publish(self.source.workload, text)
            return results

    def save(self, *, now: bool = False) -> None:
        """Tracks alone are not worth a write to flash."""
        with self.lock:
            last = self._saved
            saved = _Saved(url=self._url, place=self.place, ended=self.ended, scene=self._scene.state)
        has_moved = saved.place != last.place and not self.source.settings.loop
        is_news = has_moved or saved.scene.lines != last.scene.lines
        is_due = is_news and time.monotonic() >= self._saved_s + SAVE_EVERY_S
        if saved != last and (now or is_due or saved.ended != last.ended):
            self._saved, self._saved_s = saved, time.monotonic()
            try:
                write_durably(self.path, encode(saved))
            except OSError as error:
                log.warning("cannot save %s: %s", self.path, error.strerror)

    def _observe(self, item: Numbered, answer: Inferred) -> FrameResults:
        frame, self._scene.settings = item.frame, self.source.settings
        moment = frame.time if item.place is None else item.place * PICTURE_S
        seen = self._scene.observe(answer.results, frame.size, moment if frame.position_s is None else frame.position_s)
        return FrameResults(
            workload=self.source.workload,
            source=self.source.name,
            frame=item.number,
            time=round(frame.time, 3),
            position_s=None if frame.position_s is None else round(frame.position_s, 3),
            file=frame.file,
            damaged=frame.is_patched,
            size=frame.size,
            version=answer.version,
            variant=answer.variant,
            latency_ms=round((time.monotonic() - frame.uptime_s) * 1000, 2),
            simulated=answer.simulated,
            results=seen.results,
            zones=seen.zones,
            lines=seen.lines,
        )


def verdicts(results: Sequence[Sighting]) -> list[Sighting]:
    """Every object, and of a classifier's guesses the best for the frame or for each crop."""
    best = {each.within: each for each in reversed(results) if each.box is None}
    return [*(each for each in results if each.box), *best.values()]
