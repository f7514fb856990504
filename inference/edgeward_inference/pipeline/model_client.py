"""Gets a workload's answers to frames: over its worker's frame link where it can, and otherwise through the agent."""

import logging
import math
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import av
from msgspec.structs import replace

from edgeward_inference.pipeline.fair_share import FairShare
from edgeward_inference.pipeline.ring_buffer import Pixels
from edgeward_inference.serving.frame_link import LinkBroken, LinkClient
from edgeward_inference.serving.model_pool import inference_threads
from edgeward_inference.sources.frames import Frame
from edgeward_inference.sources.model_input import Region, plan_scaling, scaled_planes, whole_pixels
from edgeward_inference.tensors import Array
from edgeward_protocol.errors import EdgewardError
from edgeward_protocol.serving.calls import Inferred
from edgeward_protocol.serving.pipeline import FrameReply, FrameRequest, LinkReply, LinkRequest
from edgeward_protocol.serving.worker import Look, RingFrame, Shadow
from edgeward_system.pipe_rpc import PipeRpc

log = logging.getLogger(__name__)

SPARE_SLOTS = 1
"""Beyond what keeps the worker busy, so that a frame is scaled and sent while the others run."""
RELINK_S, RECONNECT_S = 1.0, 30.0
"""After the agent had no link to give, and after one that it gave did not work."""


@dataclass(frozen=True)
class Answer:
    """A model's answer to a frame, or to a part of one."""

    inferred: Inferred
    shadow: Shadow | None = None
    """The request with which a candidate would see the same."""
    is_reused: bool = False
    """The model did not run."""


@dataclass(frozen=True)
class ModelFrames:
    """A frame for a model, with those of any further cameras, by their names."""

    frame: Frame
    share: Callable[[str, Pixels], RingFrame]
    """Puts a camera's frame in shared memory until the model is done with it. The first camera's name is empty."""
    companions: Mapping[str, Frame] = field(default_factory=dict)

    def in_shared_memory(self, look: Look) -> Look:
        """Return a request that names the frames."""
        inputs: dict[str, RingFrame | str] = {
            name: self.share(name, one.pixels) for name, one in self.companions.items()
        }
        return replace(look, frame=self.share("", self.frame.pixels), inputs=inputs)


class ScaledInput(NamedTuple):
    """A part of a frame as a model gets it."""

    planes: Array
    part: Region
    model: Hashable
    """The same planes give the same answer for as long as this stays the same."""


class ModelClient:
    """The pipeline's access to one workload's worker, which all its sources share."""

    def __init__(self, workload: str, agent: PipeRpc) -> None:
        self._workload, self._agent = workload, agent
        self.fair_share = FairShare(inference_threads())
        self._lock = threading.Lock()
        self._link: LinkClient | None = None
        self._is_simulated = False
        self._link_at_s = -math.inf
        """When to ask for a link again. After a failure, the agent must first see a frame succeed."""

    def infer(self, frames: ModelFrames, look: Look) -> Answer:
        """Run the model on `look.region` of the frames. Raises EdgewardError if it gives no answer."""
        if link := self._open_link():
            try:
                if scaled := _scale(link, frames.frame, look):
                    inferred = link.infer(replace(look, scaled_from=frames.frame.size), scaled.planes.tobytes())
                else:
                    inferred = link.infer(frames.in_shared_memory(look))
                self.fair_share.slots = link.concurrency + SPARE_SLOTS
                return Answer(replace(inferred, simulated=self._is_simulated))
            except LinkBroken as error:
                log.debug("the frame link to %s broke: %s", self._workload, error)
                self._link_at_s = math.inf
            except EdgewardError:
                self._link_at_s = math.inf
                raise
        look = frames.in_shared_memory(look)
        reply = self._agent.ask(FrameRequest(workload=self._workload, request=look), FrameReply)[0]
        if reply.shadowed or self._link_at_s == math.inf:
            self._link_at_s = math.inf if reply.shadowed else -math.inf
        return Answer(reply.answer, Shadow(call=look, served=reply.answer) if reply.shadowed else None)

    def repeatable_input(self, frame: Frame, look: Look) -> ScaledInput | None:
        """Return what the model would get, if nothing else decides its answer and no shadow waits for frames."""
        link = self._open_link()
        return _scale(link, frame, look) if link and link.model.is_repeatable else None

    def close(self) -> None:
        if link := self._link:
            link.close()

    def _open_link(self) -> LinkClient | None:
        with self._lock:
            if self._link and not self._link.is_open:
                self._link = None
            if self._link is None and time.monotonic() >= self._link_at_s:
                reply = self._agent.ask(LinkRequest(workload=self._workload), LinkReply)[0]
                try:
                    self._link = LinkClient(reply.link, reply.timeout_s) if reply.link else None
                except LinkBroken as error:
                    log.warning("frames of %s go through the agent: %s", self._workload, error)
                if self._link:
                    self.fair_share.slots, self._is_simulated = self._link.concurrency, reply.simulated
                else:
                    self._link_at_s = time.monotonic() + (RECONNECT_S if reply.link else RELINK_S)
            return self._link


def _scale(link: LinkClient, frame: Frame, look: Look) -> ScaledInput | None:
    pixels = frame.pixels
    if link.model.scaling is None or not isinstance(pixels, av.VideoFrame):
        return None
    plan = plan_scaling(whole_pixels(look.region, frame.size), link.model.scaling)
    try:
        return ScaledInput(frame.cache.get(plan, lambda: scaled_planes(pixels, *plan)), plan[0], link)
    except av.error.FFmpegError:
        # In the worker it fails one frame, and here it would end all the cameras.
        return None
