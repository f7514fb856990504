"""Latency and throughput of a workload, from a decoded input to its results."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle

from msgspec import structs

from edgeward_inference.tensors import Tensors
from edgeward_inference.workload import NO_CONTEXT, Answer, Context, Input, Workload
from edgeward_protocol.serving.worker import Timed


class TimedRuns:
    """Stands in for the function that runs a model, and sums the milliseconds that it takes."""

    def __init__(self, run: Callable[[Tensors], Tensors], clock: Callable[[], float] = time.perf_counter) -> None:
        self._run, self._clock, self.total_ms = run, clock, 0.0

    def __call__(self, inputs: Tensors) -> Tensors:
        start = self._clock()
        outputs = self._run(inputs)
        self.total_ms += (self._clock() - start) * 1000
        return outputs


def timed_answer(workload: Workload, given: Input, context: Context = NO_CONTEXT) -> tuple[Answer, float]:
    """Run one input, and return the answer with its latency in milliseconds."""
    start = time.perf_counter()
    answer = workload.answer(given, context)
    return answer, (time.perf_counter() - start) * 1000


def time_runs(workload: Workload, inputs: Sequence[Input], *, seconds: float, at_least: int, at_most: int) -> Timed:
    """Cycle through the inputs for `seconds`, within the limits on the number of runs."""
    latencies: list[float] = []
    model = TimedRuns(workload.run, time.process_time)
    workload, end = replace(workload, run=model), time.perf_counter() + seconds
    for given in cycle(inputs):
        latencies.append(timed_answer(workload, given)[1])
        if len(latencies) >= at_most or (len(latencies) >= at_least and time.perf_counter() >= end):
            break
    return structs.replace(summarise_latencies(latencies), model_cpu_ms=model.total_ms / len(latencies))


def summarise_latencies(latencies_ms: Sequence[float]) -> Timed:
    """Compute throughput and nearest-rank percentiles: under 100 runs, p99 is the slowest."""
    ordered = sorted(latencies_ms)
    p50, p99 = (ordered[math.ceil(len(ordered) * percent / 100) - 1] for percent in (50, 99))
    return Timed(runs=len(ordered), p50_ms=p50, p99_ms=p99, throughput=1000 * len(ordered) / sum(ordered))
