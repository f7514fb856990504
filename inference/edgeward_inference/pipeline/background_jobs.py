"""Background work on a frame after its results are published: shadow inference and storing the frame."""

import logging
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from edgeward_inference.pipeline.frame_store import FrameStore, jpeg_of
from edgeward_inference.pipeline.model_client import ModelFrames
from edgeward_inference.pipeline.ring_buffer import RingBuffer, shared_memory
from edgeward_inference.pipeline.source_session import SourceSession
from edgeward_inference.sources.frames import Frame
from edgeward_protocol.errors import EdgewardError
from edgeward_protocol.mqtt.results import FrameResults
from edgeward_protocol.serving.pipeline import FrameRequest, ShadowReply
from edgeward_protocol.serving.worker import Look, Shadow
from edgeward_system.pipe_rpc import PipeRpc

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProcessedFrame:
    """A frame with its source and its published results."""

    session: SourceSession
    results: FrameResults
    frames: Mapping[str, Frame]
    """Its own has no name. Those that went into the model beside it have the names of their sources."""
    rings: Mapping[str, RingBuffer]
    """For each of them."""

    @property
    def frame(self) -> Frame:
        return self.frames[""]


class BackgroundJobs:
    """Runs each kind of job on a thread of its own. While one is busy it skips frames, and never delays them."""

    def __init__(self, agent: PipeRpc, store: FrameStore) -> None:
        self._agent, self._store = agent, store
        self._shadow_lock, self._keep_lock, self._reference_lock = threading.Lock(), threading.Lock(), threading.Lock()

    def submit(self, processed: ProcessedFrame, shadow: Shadow | None) -> None:
        keep = processed.session.source.settings.keep
        if processed.frame.is_patched:
            return
        references = self._store.references.of(processed.results.workload, processed.results.source)
        # One camera's frame is of no use as a reference for a model that takes several.
        if not (self._reference_lock.locked() or len(processed.frames) > 1) and references.wants(processed.results):
            _start_unless_busy(
                self._reference_lock, lambda: references.add(processed.results, jpeg_of(processed.frame.picture()))
            )
        if shadow:
            _start_unless_busy(self._shadow_lock, lambda: self._shadow(processed, shadow))
        if (
            keep
            and keep.below
            and any(each.score < keep.below for each in processed.results.results)
            and _is_due(processed)
        ):
            _start_unless_busy(self._keep_lock, lambda: self._keep(processed, "low-confidence"))

    def _shadow(self, processed: ProcessedFrame, shadow: Shadow) -> None:
        assert isinstance(shadow.call, Look)
        companions = {name: frame for name, frame in processed.frames.items() if name}
        with shared_memory(processed.rings) as share:
            call = ModelFrames(processed.frame, share, companions).in_shared_memory(shadow.call)
            request = replace(shadow, call=call)
            judged = self._agent.ask(FrameRequest(workload=processed.results.workload, request=request), ShadowReply)[0]
        keep = processed.session.source.settings.keep
        if judged.agrees is False and keep and keep.disagreements and _is_due(processed):
            self._keep(processed, "disagreement")

    def _keep(self, processed: ProcessedFrame, why: str) -> None:
        if keep := processed.session.source.settings.keep:
            processed.session.kept_s = processed.frame.uptime_s
            self._store.add(processed.frame.picture(), processed.results, why, keep.quota_bytes)


def _is_due(processed: ProcessedFrame) -> bool:
    keep = processed.session.source.settings.keep
    return keep is not None and processed.frame.uptime_s >= processed.session.kept_s + keep.every_s


def _start_unless_busy(lock: threading.Lock, job: Callable[[], None]) -> None:
    def run() -> None:
        try:
            job()
        except (EdgewardError, OSError) as error:
            log.warning("could not shadow or keep a frame: %s", error)
        finally:
            lock.release()

    if lock.acquire(blocking=False):
        threading.Thread(target=run, daemon=True).start()
