"""Rules for when a serving worker counts as failing."""

from collections.abc import Sequence

from edgeward_protocol.quantities import format_bytes
from edgeward_protocol.serving.proofs import ProofReport

FAILURES_BEFORE_ROLLBACK = 3
FAILURE_MEMORY_S = 3600.0
ERRORS_IN_A_ROW = 10
HANG_FACTOR = 100
LEAST_HANG_S = 5.0
LEAK_FACTOR = 4
LEAK_MARGIN_BYTES = 1024**3


def keeps_failing(failures: Sequence[float], now: float) -> bool:
    return sum(now - failure < FAILURE_MEMORY_S for failure in failures) >= FAILURES_BEFORE_ROLLBACK


def hang_s(proof: ProofReport | None, longest_s: float) -> float:
    """Return how long an input like those of the proof may take before the worker counts as hung."""
    if proof is None or proof.p99_ms is None:
        return longest_s
    return min(longest_s, max(LEAST_HANG_S, HANG_FACTOR * proof.p99_ms / 1000))


def leak(
    resident: int | None, limit: int | None, proven: int | None, machine: int | None, overlap: int = 0
) -> str | None:
    """Return a reason if a worker uses too much memory.

    Without the bundle's own limit, that is far above what the proof needed, or near all that the machine has.
    `overlap` is what frames may need beyond the proof, by running at once.
    """
    if limit is None and proven is not None:
        limit = max(LEAK_FACTOR * proven, proven + LEAK_MARGIN_BYTES) + overlap
        if machine:
            limit = min(limit, max(int(0.9 * machine), int(1.25 * proven)))
    if resident is None or limit is None or resident <= limit:
        return None
    return f"the worker grew to {format_bytes(resident)}, and the limit is {format_bytes(limit)}"


def wrong_answers(report: ProofReport) -> str | None:
    """Return why a serving version fails its proof, ignoring speed and memory: better slow at boot than blind."""
    failed = [check.detail for check in report.checks if not check.passed and check.name not in ("latency", "memory")]
    return failed[0] if failed else None
