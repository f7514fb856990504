"""The shadow canary: a candidate sees a share of the live inputs, and its answers go to nobody."""

import queue
import statistics
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from edgeward_agent.reconcile.attempt import Attempt
from edgeward_agent.supervision.server import CALL_S, WorkloadServer
from edgeward_agent.supervision.worker import Worker, WorkerLost
from edgeward_protocol.errors import EdgewardError
from edgeward_protocol.mqtt.desired import ShadowPolicy
from edgeward_protocol.mqtt.reported import State
from edgeward_protocol.serving.calls import Infer, Inferred
from edgeward_protocol.serving.proofs import Check
from edgeward_protocol.serving.worker import Shadow, Shadowed

NOISE_MS = 1.0
"""A candidate is never slow by less than this, which is within the scheduler's jitter."""


@dataclass(frozen=True)
class Comparison:
    """The candidate's answer to one live input, beside the serving version's."""

    agrees: bool
    served_ms: float
    own_ms: float
    detail: str = ""
    is_empty: bool = False


def judge_shadow(seen: Sequence[Comparison], policy: ShadowPolicy, empty: int = 0) -> Check:
    """Judge the inputs in which either version saw something. `empty` counts the others."""
    if not seen:
        lack = f"no object in {empty} live inputs" if empty else "no live input"
        detail = (
            f"the shadow is inconclusive, since it saw {lack} in {policy.timeout_s:g} s: "
            "deploy again when there are some, or with a longer --shadow-timeout or --no-shadow"
        )
        return Check(name="shadow", passed=False, detail=detail, inconclusive=True)
    agreeing = sum(one.agrees for one in seen)
    detail = f"the shadow agreed on {agreeing} of {len(seen)} live inputs"
    if agreeing < policy.min_agreement * len(seen):
        example = next(one.detail for one in seen if not one.agrees)
        return Check(name="shadow", passed=False, detail=f"{detail}, and needs {policy.min_agreement:.0%}: {example}")
    served_ms, own_ms = statistics.median(one.served_ms for one in seen), statistics.median(one.own_ms for one in seen)
    slow = own_ms > max(policy.max_slowdown * served_ms, served_ms + NOISE_MS)
    detail += f", and took {own_ms:.1f} ms where the serving version took {served_ms:.1f} ms"
    return Check(
        name="shadow",
        passed=not slow,
        detail=detail + (f"; the limit is {policy.max_slowdown:g} times" if slow else ""),
    )


def run_shadow(attempt: Attempt, server: WorkloadServer, worker: Worker, policy: ShadowPolicy) -> Check:
    """Run a candidate on live inputs, and judge it. Calls never wait for it: while it is busy, it misses inputs."""
    waiting: queue.Queue[tuple[Shadow, bytes, queue.SimpleQueue[bool | None]]] = queue.Queue(2)
    credit = 1.0

    def offer(request: Shadow, payload: bytes) -> queue.SimpleQueue[bool | None] | None:
        nonlocal credit
        is_due = credit >= 1
        credit += policy.share - is_due
        verdict: queue.SimpleQueue[bool | None] = queue.SimpleQueue()
        with suppress(queue.Full):
            if is_due:
                waiting.put_nowait((request, payload, verdict))
                return verdict
        return None

    def watch(call: Infer, payload: bytes, served: Inferred, data: bytes) -> None:
        offer(Shadow(call=call, served=served), payload + data)

    def judge_frame(request: Shadow) -> bool | None:
        """Waits, since the frame must stay in its ring meanwhile."""
        verdict = offer(request, b"")
        while verdict and (server.compare_frame is judge_frame or not verdict.empty()):
            with suppress(queue.Empty):
                return verdict.get(timeout=0.2)
        return None

    seen: list[Comparison] = []
    empty, deadline = 0, time.monotonic() + policy.timeout_s
    server.start_shadow(watch, judge_frame)
    try:
        while len(seen) < policy.inputs and time.monotonic() < deadline:
            attempt.set_state(State.PROVING, f"shadow: {len(seen)} of {policy.inputs} live inputs seen")
            with suppress(queue.Empty):
                request, payload, verdict = waiting.get(timeout=0.2)
                comparison = _compare(worker, request, payload)
                verdict.put(comparison.agrees)
                empty += comparison.is_empty
                seen += [] if comparison.is_empty else [comparison]
    finally:
        if server.observer is watch:
            server.observer = server.compare_frame = None
    return judge_shadow(seen, policy, empty)


def _compare(worker: Worker, request: Shadow, payload: bytes) -> Comparison:
    served_ms = request.served.latency_ms
    try:
        answer = worker.ask(request, Shadowed, seconds=CALL_S, payload=payload)[0]
    except WorkerLost:
        raise
    except EdgewardError as error:
        return Comparison(False, served_ms, served_ms, f"it refused an input that is served now: {error}")
    return Comparison(answer.agrees, served_ms, answer.latency_ms, answer.detail, answer.is_empty)
