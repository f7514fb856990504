"""Finds a source's objects in a frame: runs its model on the region, the tiles or the crops that have changed."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import structs

from edgeward_inference.pipeline.known_answers import KnownAnswers, thumbnail
from edgeward_inference.pipeline.model_client import Answer, ModelFrames, ScaledInput
from edgeward_inference.pipeline.tiling import merge_tiles
from edgeward_inference.scenes.masks import outside_masks
from edgeward_inference.sources.frames import Frame
from edgeward_inference.tensors import Array
from edgeward_protocol.camera_views import in_pixels, views_of
from edgeward_protocol.mqtt.results import Sighting
from edgeward_protocol.mqtt.sources import Source
from edgeward_protocol.serving.calls import Result
from edgeward_protocol.serving.worker import Look


class Model(Protocol):
    """What a detector needs of a `ModelClient`."""

    def infer(self, frames: ModelFrames, look: Look) -> Answer: ...

    def repeatable_input(self, frame: Frame, look: Look) -> ScaledInput | None: ...


class Detector:
    """Runs one source's model. With `may_reuse`, a part of the frame that has not changed keeps its last answer."""

    def __init__(self, model: Model) -> None:
        self._model, self._known = model, KnownAnswers()

    def detect(self, source: Source, frames: ModelFrames, time_s: float, *, restart: bool, may_reuse: bool) -> Answer:
        """Run the model on a frame's region of interest, and on its tiles. Each of them has a state of its own."""
        size, look = frames.frame.size, structs.replace(_request(source, frames.frame), restart=restart)
        views, parts = [in_pixels(view, size) for view in views_of(source.settings)], []
        for number, view in enumerate(views):
            own = structs.replace(look, region=view, stream=f"{source.name}/{number}")
            parts.append(self._infer_or_reuse(source, frames, own, time_s, may_reuse=may_reuse))
        results = parts[0].inferred.results
        if len(parts) > 1:
            pairs = zip(views, parts, strict=True)
            results = merge_tiles([(view or (0, 0, *size), part.inferred.results) for view, part in pairs])
        return _joined(parts, outside_masks(results, source.settings.masks, size))

    def detect_in(
        self, source: Source, frames: ModelFrames, time_s: float, crops: Sequence[Result], *, may_reuse: bool
    ) -> Answer:
        """Run the model on what another has found in a frame."""
        look, parts, results = _request(source, frames.frame), [], []
        for crop in crops:
            own = structs.replace(look, region=crop.box)
            parts.append(part := self._infer_or_reuse(source, frames, own, time_s, may_reuse=may_reuse))
            within = Result(label=crop.label, score=crop.score, index=crop.index, box=crop.box)
            found = outside_masks(part.inferred.results, source.settings.masks, frames.frame.size)
            results += [Sighting(**structs.asdict(one), within=within) for one in found]
        return _joined(parts, tuple(results))

    def _infer_or_reuse(
        self, source: Source, frames: ModelFrames, look: Look, time_s: float, *, may_reuse: bool
    ) -> Answer:
        """Return the known answer if it still holds at this time, or else the model's."""
        if not may_reuse:
            return self._model.infer(frames, look)
        seen = None
        if known := self._known.near(look.region):
            as_before = structs.replace(look, region=known.region)
            if (seen := self._thumbnail(source, frames.frame, as_before)) and known.shows_same(*seen):
                if known.is_confirmed and known.is_fresh(time_s):
                    return Answer(known.inferred, is_reused=True)
                look = as_before
        if not known or look.region != known.region:
            seen = self._thumbnail(source, frames.frame, look)
        answer = self._model.infer(frames, look)
        if seen:
            self._known.add(look.region, *seen, answer.inferred, time_s)
        return answer

    def _thumbnail(self, source: Source, frame: Frame, look: Look) -> tuple[Array, object] | None:
        """Return a thumbnail of the model's input and all else that its answer depends on, if that can be known."""
        if (scaled := self._model.repeatable_input(frame, look)) is None:
            return None
        masks = source.settings.masks
        key = "thumbnail", scaled.part, scaled.planes.shape, masks
        blocks = frame.cache.get(key, lambda: thumbnail(scaled, masks, frame.size))
        return blocks, (scaled.model, look.threshold, frame.size, masks)


def _request(source: Source, frame: Frame) -> Look:
    return Look(source=source.name, time=frame.time, threshold=source.settings.threshold, for_throughput=True)


def _joined(parts: Sequence[Answer], results: tuple[Result, ...]) -> Answer:
    inferred = structs.replace(parts[0].inferred, results=results)
    return Answer(inferred, parts[0].shadow, all(part.is_reused for part in parts))
