"""Pure functions: what a model costs, by its proof, and whether a device can carry its cameras.

Each cost is a range, and one that was never measured has no upper end. A device fits if the upper end of its load does,
and is overloaded if the lower end does not. So a figure that is missing can never make a device fit.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from edgeward_protocol.api.capacity import PROCESSOR, Capacity, ResourceLoad
from edgeward_protocol.camera_views import views_of
from edgeward_protocol.mqtt.reported import Trial
from edgeward_protocol.mqtt.sources import COUNTING_FPS, SourceSettings
from edgeward_protocol.quantities import counted
from edgeward_protocol.serving.proofs import ProofReport

USABLE_SHARE = 0.8
"""The rest is for receiving, scaling and tracking, for the agent, and for the queues that form near a full load."""


class Cost(NamedTuple):
    """A time that lies between two bounds, and what keeps them apart."""

    least: float
    most: float
    doubt: str = ""


class ModelCost(NamedTuple):
    """The milliseconds that one inference takes, of one core and of an accelerator."""

    processor: Cost
    accelerator: Cost | None = None
    provider: str = PROCESSOR
    assumption: str = ""


class StreamCost(NamedTuple):
    """A stream's frames a second, and the milliseconds of one core that decoding them all takes in each second."""

    fps: float | None
    decoding: Cost
    assumption: str = ""


class Feed(NamedTuple):
    """One source of a live camera."""

    url: str
    """Feeds of one stream have the same, and share its decoding."""
    stream: StreamCost
    settings: SourceSettings
    model: ModelCost | None
    """None for a further camera of a model that takes several at once."""
    can_have_sub_stream: bool = False
    parent_max_fps: float | None = None
    """For crops, that of the source which finds them."""


def unmeasured(doubt: str) -> Cost:
    return Cost(0, math.inf, doubt)


def is_measured(figure: float | None) -> bool:
    """Whether a figure from a device can be used."""
    return figure is not None and 0 < figure < 1e9


def model_cost(
    proof: ProofReport, trials: Sequence[Trial], provider: str, *, cores: int, accelerator_cores: int = 1
) -> ModelCost | None:
    """Return what an inference costs, or None if it was not timed.

    Args:
        trials: Those of the proof's variant.
        accelerator_cores: How many inferences the accelerator may run side by side.
    """
    timed = [(one.p50_ms or 0, one) for one in trials if one.passed and is_measured(one.p50_ms)]
    latency_ms, threads = next(((ms, one.threads) for ms, one in timed if one.chosen), (proof.p50_ms or 0, None))
    if not is_measured(latency_ms):
        return None
    if provider != PROCESSOR:
        return _accelerated_cost(proof, latency_ms, provider, accelerator_cores)
    alone = [ms for ms, one in timed if one.threads == 1]
    if not proof.overlaps_frames:
        # While one frame runs, the cores that it leaves idle may be of no use to the others.
        doubt = f'variant "{proof.variant}" may run one frame at a time'
        most_ms = latency_ms * cores
        return ModelCost(Cost(min(min(alone, default=latency_ms), most_ms), most_ms, doubt))
    # Each frame runs on one thread, in the runtime that is fastest at that.
    if alone:
        return ModelCost(Cost(min(alone), min(alone)))
    doubt = f'variant "{proof.variant}" was not timed on one core, which `deploy --autotune` does'
    return ModelCost(Cost(latency_ms, latency_ms * (threads or cores), doubt))


def _accelerated_cost(proof: ProofReport, latency_ms: float, provider: str, accelerator_cores: int) -> ModelCost:
    """Split a latency between the processor and an accelerator. A share that the proof lacks may be anything."""
    shares = [one for one in (proof.runtime_share, proof.accelerator_share) if one is not None and 0 <= one <= 1]
    own_ms = latency_ms * math.prod(shares)
    rest_ms = latency_ms - own_ms
    if len(shares) < 2:
        doubt = f'the proof of variant "{proof.variant}" does not say how much of its time is on the {provider}'
        return ModelCost(Cost(rest_ms, latency_ms, doubt), Cost(0, latency_ms, doubt), provider)
    held_ms, doubt = own_ms, f"the {accelerator_cores} cores of the {provider} were not timed together"
    if not proof.overlaps_frames:
        held_ms, doubt = latency_ms * shares[0], f'the {provider} waits while a part of "{proof.variant}" is on the CPU'
    return ModelCost(Cost(rest_ms, rest_ms), Cost(own_ms / accelerator_cores, held_ms, doubt), provider)


class _Budget:
    """The sums for one resource, in milliseconds for each second."""

    def __init__(self) -> None:
        self.least = self.most = self.decoding = 0.0
        self.each_frame = 0.0
        """The most that one more frame a second from every camera takes."""
        self.doubts: dict[str, None] = {}

    def add(self, cost: Cost, least_times: float, most_times: float) -> None:
        self.least += cost.least * least_times
        self.most += cost.most * most_times
        if cost.most > cost.least:
            self.doubts[cost.doubt] = None


def estimate_capacity(device: str, cores: int | None, feeds: Sequence[Feed], *, simulated: bool = False) -> Capacity:
    """Judge whether a device with so many cores can carry these feeds, of which there is at least one."""
    streams = {one.url: one.stream for one in feeds}
    if not cores:
        reason = "it has not reported its processor yet"
        return Capacity(device=device, verdict="unknown", reason=reason, cameras=len(streams), simulated=simulated)
    budgets = _budgets(streams.values(), feeds)
    limits = {name: 1000 * USABLE_SHARE * (cores if name == PROCESSOR else 1) for name in budgets}
    verdict: Literal["fits", "overloaded", "unknown"] = "fits"
    if any(one.least > limits[name] for name, one in budgets.items()):
        verdict = "overloaded"
    elif any(one.most > limits[name] for name, one in budgets.items()):
        verdict = "unknown"
    loads = tuple(
        ResourceLoad(
            resource=name,
            least=round(one.least / 1000, 3),
            most=round(one.most / 1000, 3) if one.most < math.inf else None,
            available=round(limits[name] / 1000, 3),
        )
        for name, one in budgets.items()
    )
    doubts = [doubt for name, one in budgets.items() if one.most > limits[name] for doubt in one.doubts]
    worst_case = any(one.settings.motion is not None or one.settings.crops for one in feeds)
    return Capacity(
        device=device,
        verdict=verdict,
        reason=_reason(len(streams), loads, doubts if verdict == "unknown" else (), worst_case=worst_case),
        cameras=len(streams),
        loads=loads,
        worst_case=worst_case,
        assumptions=_assumptions(feeds),
        advice=_advice(feeds, budgets, limits) if verdict == "overloaded" else (),
        simulated=simulated,
    )


def _budgets(streams: Iterable[StreamCost], feeds: Sequence[Feed]) -> dict[str, _Budget]:
    budgets = defaultdict[str, _Budget](_Budget)
    for stream in streams:
        budgets[PROCESSOR].add(stream.decoding, 1, 1)
    budgets[PROCESSOR].decoding = budgets[PROCESSOR].most
    for feed in feeds:
        if feed.model is None:
            continue
        fps, views = _wanted_fps(feed), _inferences_per_frame(feed.settings)
        every = 1 if feed.settings.crops else feed.settings.detect_every or 1
        for name, cost in ((PROCESSOR, feed.model.processor), (feed.model.provider, feed.model.accelerator)):
            if cost:
                budget = budgets[name]
                budget.add(cost, fps * views / every, fps * views)
                budget.each_frame += cost.most * views
                if every > 1:
                    budget.doubts["--detect-every saves less while objects are near a line or zone"] = None
    return budgets


def _wanted_fps(feed: Feed) -> float:
    caps = [cap for cap in (feed.settings.max_fps, feed.parent_max_fps) if cap]
    return min(min(caps, default=COUNTING_FPS), feed.stream.fps or math.inf)


def _inferences_per_frame(settings: SourceSettings) -> int:
    if settings.crops:
        return settings.crops.limit
    return len(views_of(settings)) if settings.tiles else 1


def _reason(cameras: int, loads: Sequence[ResourceLoad], doubts: Sequence[str], *, worst_case: bool) -> str:
    figures = " and ".join(_in_words(one) for one in loads if one.least >= 0.005 or one.most)
    needs = f"{counted(cameras, 'camera')} need{'s' * (cameras == 1)} {figures}{' at worst' * worst_case}"
    return "; ".join([*([needs] if figures else ()), *dict.fromkeys(doubts)])


def _in_words(load: ResourceLoad) -> str:
    is_processor = load.resource == PROCESSOR

    def number(value: float) -> str:
        return f"{value:.{1 if value >= 1 else 2}f}" if is_processor else f"{value:.0%}"

    least = number(load.least)
    amount = f"at least {least}" if load.most is None else " to ".join(dict.fromkeys((least, number(load.most))))
    return f"{amount} {'cores' if is_processor else f'of the {load.resource}'} ({number(load.available)} usable)"


def _assumptions(feeds: Sequence[Feed]) -> tuple[str, ...]:
    found = []
    for feed in feeds:
        settings = feed.settings
        found += [feed.stream.assumption, feed.model.assumption if feed.model else ""]
        if not (settings.max_fps or feed.parent_max_fps):
            found.append(f"a camera with no --max-fps needs {COUNTING_FPS:g} frames a second")
        if settings.motion is not None:
            found.append("something always moves, so --motion saves nothing")
        if settings.crops:
            found.append(f"every frame has {counted(settings.crops.limit, 'crop')}")
    return tuple(filter(None, dict.fromkeys(found)))


def _advice(feeds: Sequence[Feed], budgets: dict[str, _Budget], limits: dict[str, float]) -> tuple[str, ...]:
    """List the ways out. A frame rate is named only if it is sure to fit, and none helps if decoding is too much."""
    rates = [(limits[name] - one.decoding) / one.each_frame for name, one in budgets.items() if one.each_frame]
    ways = []
    if any(one.most == math.inf for one in budgets.values()):
        ways.append("lower --max-fps")
    elif (fps := min(rates, default=0)) >= 0.1:
        rounded = math.floor(fps) if fps >= 2 else math.floor(10 * fps) / 10
        ways.append(f"lower --max-fps to {rounded:g}" + ", which may lose counts" * (rounded < COUNTING_FPS))
    if any(one.settings.tiles for one in feeds):
        ways.append("use fewer --tiles")
    if any(one.settings.motion is None and not one.settings.crops for one in feeds):
        ways.append("skip still frames with --motion 1%")
    if budgets[PROCESSOR].least > limits[PROCESSOR] and any(one.can_have_sub_stream for one in feeds):
        ways.append("decode less with --sub-stream")
    return (*ways, "let `edgeward source tune` find cheaper settings", "use a faster variant or another device")
