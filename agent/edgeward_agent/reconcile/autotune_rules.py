"""Pure rules for autotuning: which runtimes and thread counts to try, and which of them wins."""

import statistics
from collections.abc import Sequence

from edgeward_agent.fpga.conflicts import uses_fabric
from edgeward_agent.store.state import RunChoice
from edgeward_bundles.manifest import Variant
from edgeward_protocol.capabilities import Capabilities
from edgeward_protocol.mqtt.reported import Trial

CLOSE = 1.5
"""Trials within this factor of the best are timed again, turn about, since one timing alone can mislead."""
MIN_ROUNDS, MAX_ROUNDS = 5, 30
NEGLIGIBLE_MS = 0.02
WORTH_A_SECOND_RUNTIME = 1.05


def remaining_contenders(rounds: Sequence[Sequence[float]]) -> list[int]:
    """Return the indexes of those that may yet be the fastest, the leader first.

    A round holds one latency for each. Comparing with the leader round by round cancels a machine's slow spells.
    """
    typical = [
        statistics.median(one[place] / (statistics.fmean(one) or 1) for one in rounds)
        for place in range(len(rounds[0]))
    ]
    leader, *others = sorted(range(len(typical)), key=typical.__getitem__)
    if len(rounds) < MIN_ROUNDS:
        return [leader, *others]

    def is_beaten(place: int) -> bool:
        gaps = [one[place] - one[leader] for one in rounds]
        # A sign test at about two standard deviations.
        losses = sum(gap > 0 for gap in gaps)
        return 2 * losses - len(gaps) > 2 * len(gaps) ** 0.5 or statistics.median(map(abs, gaps)) < NEGLIGIBLE_MS

    return [leader] if len(rounds) >= MAX_ROUNDS else [leader, *(place for place in others if not is_beaten(place))]


def cheaper_for_frames(own_ms: Sequence[float], other_ms: Sequence[float]) -> bool:
    """Whether another runtime, which takes memory too, clearly costs less processor time than the one for calls."""
    return statistics.median(own_ms) > WORTH_A_SECOND_RUNTIME * statistics.median(other_ms) + NEGLIGIBLE_MS


def choices_for(variant: Variant, capabilities: Capabilities, *, autotune: bool, usable_cores: int) -> list[RunChoice]:
    """List the runtimes and thread counts to try. The first is the one to take without timing."""
    if not autotune or variant.provider != "cpu" or uses_fabric(variant):
        return [RunChoice(variant=variant.name, runtime=variant.runtime)]
    cores = min(capabilities.cpu.cores or 1, usable_cores)
    counts = sorted({cores, max(1, cores // 2), max(1, cores // 4), 1}, reverse=True)
    # OpenVINO reads the same files.
    also = [one.name for one in capabilities.runtimes if (variant.runtime, one.name) == ("onnxruntime", "openvino")]
    return [
        RunChoice(variant=variant.name, runtime=runtime, threads=n)
        for runtime in (variant.runtime, *also)
        for n in counts
    ]


def costs(trials: Sequence[Trial], prefer: str) -> list[float]:
    """Milliseconds for an input; or millijoules, if the bundle asks for that and the device meters every trial."""
    by_energy = prefer == "energy" and all(trial.power_w for trial in trials)
    return [(trial.p50_ms or 0) * ((trial.power_w or 0) if by_energy else 1) for trial in trials]


def contenders(trials: Sequence[Trial], prefer: str) -> list[int]:
    """Return the indexes of the best of these passed trials and of those close to it, the best first."""
    cost = costs(trials, prefer)
    return [place for place in sorted(range(len(trials)), key=cost.__getitem__) if cost[place] <= CLOSE * min(cost)]
