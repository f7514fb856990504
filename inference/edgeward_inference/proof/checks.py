"""Decides whether a variant passes its proof, and whether a shadow's answer agrees. It does no I/O."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import structs

from edgeward_bundles.manifest import FLOAT_TOLERANCE, HALF_TOLERANCE, QUANTIZED_TOLERANCE, Proof
from edgeward_bundles.reference_frames.comparison import CONFIDENT_SCORE
from edgeward_bundles.task import Task
from edgeward_inference.proof.cases import OutputSummary, summarise_outputs
from edgeward_inference.proof.metrics import (
    is_quantity,
    result_agreement,
    split_by_scale,
    subject_of,
    tensor_error,
    tensor_gain,
)
from edgeward_inference.tasks.decoders.registry import decoder_of
from edgeward_inference.tasks.postprocessing import decoded_outputs
from edgeward_inference.tensors import Array, format_shape
from edgeward_inference.workload import Answer
from edgeward_protocol.errors import BadInput
from edgeward_protocol.quantities import format_bytes
from edgeward_protocol.serving.calls import Result
from edgeward_protocol.serving.proofs import Check, ProofReport
from edgeward_protocol.serving.worker import Shadowed, Timed

_LEAST_PART_SPREAD = 0.1
"""As a share of the tolerance. Scores of an empty scene are nearly zero, and rounding changes them severalfold."""

_PRIOR_WEIGHT = 0.4
"""Matched weight that every frame starts with, so that a faint box or a wild guess is no disagreement."""


@dataclass(frozen=True)
class Trial:
    """The expected and the actual outputs for one input."""

    expected: OutputSummary
    found: OutputSummary
    is_sample: bool = False
    """A real input, whose results mean something; a seeded one is compared on its tensors alone."""


@dataclass(frozen=True, kw_only=True)
class ProofMeasurements:
    """Everything that was measured during a proof."""

    trials: Sequence[Trial]
    timed: Timed | None = None
    memory_bytes: int | None = None
    accelerator_share: float | None = None
    runtime_share: float | None = None


def evaluate_proof(proof: Proof, task: Task | None, variant: str, evidence: ProofMeasurements) -> ProofReport:
    """Run every check of a proof on the evidence, and return the report."""
    trials = evidence.trials
    checks, accuracy = [_check_not_empty(task, trials)], None
    if trials:
        answer_checks, accuracy = compare_outputs(proof, task, variant, trials)
        checks += [*answer_checks, _check_variety(proof, trials)]
    checks += _check_limits(proof, evidence)
    return ProofReport(
        variant=variant,
        passed=all(check.passed for check in checks),
        reason=failure_reason(checks),
        checks=tuple(checks),
        p50_ms=evidence.timed.p50_ms if evidence.timed else None,
        p99_ms=evidence.timed.p99_ms if evidence.timed else None,
        memory_bytes=evidence.memory_bytes,
        accuracy=accuracy,
        accelerator_share=evidence.accelerator_share,
        runtime_share=evidence.runtime_share,
    )


def failure_reason(checks: Sequence[Check]) -> str:
    """Join the details of the first few failed checks. Empty if all passed."""
    return "; ".join([check.detail for check in checks if not check.passed][:4])


def compare_outputs(
    proof: Proof, task: Task | None, variant: str, trials: Sequence[Trial]
) -> tuple[list[Check], float | None]:
    """Check the outputs themselves. Also return their agreement from 0 to 1, if any value was compared."""
    task = None if task and task.kind == "tensor" else task
    with_nan = sorted({name for trial in trials for name in trial.found.with_nan})
    detail = f'output "{with_nan[0]}" holds NaN' if with_nan else "no output holds NaN"
    checks, errors = [Check(name="nan", passed=not with_nan, detail=detail)], []
    samples = [(trial.expected.results, trial.found.results) for trial in trials if trial.is_sample]
    for name in trials[0].expected.values:
        tolerance = proof.tolerance(variant)
        if task and samples and not keeps_order(task):
            continue
        if task and samples and (task.code or name in decoded_outputs(task, trials[0].expected.values)):
            tolerance = max(tolerance, QUANTIZED_TOLERANCE)
        is_unseen = task is not None and task.may_find_boxes and not samples
        check, error = _check_output(name, trials, None if name in proof.ignore else tolerance, is_unseen=is_unseen)
        checks.append(check)
        errors += [] if name in proof.ignore else [error]
    if not (task and samples):
        return checks, max(0.0, 1 - max(errors)) if errors else None
    agreement = result_agreement(task, samples)
    return [check_results(proof, task, agreement), *checks], agreement


def keeps_order(task: Task) -> bool:
    """Whether the model's output rows have a fixed number and order, so that tensors can be compared."""
    decoder = decoder_of(task)
    return decoder is None or decoder.keeps_order


def check_results(proof: Proof, task: Task, agreement: float) -> Check:
    detail = f"{agreement:.0%} of the {subject_of(task)} match the reference's, and {proof.min_agreement:.0%} must"
    return Check(name="results", passed=agreement >= proof.min_agreement, detail=detail)


def _check_output(
    name: str, trials: Sequence[Trial], tolerance: float | None, *, is_unseen: bool
) -> tuple[Check, float]:
    """Check one output. `is_unseen` marks a detector shown no object: only faint scores prove that it sees."""

    def check(passed: bool, detail: str) -> Check:
        return Check(name=f"output {name}", passed=passed, detail=f'output "{name}" {detail}')

    first = trials[0]
    # A compiler may rename an output; a lone one is still known.
    own = next(iter(first.found.values)) if len(first.found.values) == len(first.expected.values) == 1 else name
    if own not in first.found.values:
        return check(False, f"is missing: the variant gives {', '.join(first.found.values)}"), 1.0
    if tolerance is None:
        return check(True, "is there; [proof] ignores its values"), 0.0
    for trial in trials:
        found, needed = trial.found.shapes[own], trial.expected.shapes[name]
        if found != needed:
            return check(False, f"has the shape {format_shape(found)}, and the reference's {format_shape(needed)}"), 1.0
    wanted = np.concatenate([trial.expected.values[name] for trial in trials])
    got = np.concatenate([trial.found.values[own] for trial in trials])
    error, detail, passed = _compare_values(wanted, got, tolerance)
    if passed and is_quantity(wanted) and is_quantity(got):
        least = _LEAST_PART_SPREAD * max(tolerance, FLOAT_TOLERANCE)
        for part in split_by_scale(wanted, [trial.expected.shapes[name] for trial in trials]):
            if is_unseen and wanted[part.selected].any() and not got[part.selected].any():
                return check(False, f"is all zero at {part.name}, so it may be blind: give the proof samples"), 1.0
            own_error, own_detail, passed = _compare_values(wanted[part.selected], got[part.selected], tolerance, least)
            if own_error > error or not passed:
                error, detail = max(error, own_error), f"at {part.name} {own_detail}"
            if not passed:
                break
    return check(passed, detail), error


def _compare_values(wanted: Array, got: Array, tolerance: float, least: float = 1e-6) -> tuple[float, str, bool]:
    """Return the error, its description and whether it passes. Values smaller than `least` are held to that size."""
    error = tensor_error(wanted, got, least_spread=least)
    if not np.isfinite(error):
        return error, "differs from the reference in values that are not finite", False
    # The room that int8 needs for its noise would also hide a wrong scale.
    gain = tensor_gain(wanted, got, least_size=least)
    if error <= tolerance and abs(gain - 1) > max(tolerance / 2, HALF_TOLERANCE):
        return error, f"is {gain:.2f} times the reference's, which rounding does not explain", False
    return (
        error,
        f"differs from the reference by {error:.2%}; the tolerance is {tolerance * 100:g}%",
        error <= tolerance,
    )


def why_empty(task: Task | None, expected: Sequence[OutputSummary], samples: Sequence[OutputSummary]) -> str | None:
    """Say why these reference outputs could prove nothing, or return None. `samples` are those of real inputs."""
    if not expected:
        return "it has no input with an expected answer"
    if task and samples and not any(each.results for each in samples):
        return f"the reference finds nothing in the samples at a score of {task.threshold:g} or more"
    if not any(values.size for each in expected for values in each.values.values()):
        return "every output of the reference is empty"
    return None


def answers_differ(summaries: Sequence[OutputSummary], ignore: Sequence[str], *, by: float) -> bool:
    """Whether any output differs from that of the first input by more than `by`."""
    first = summaries[0]
    return any(
        each.shapes[name] != first.shapes[name] or tensor_error(values, each.values[name]) > by
        for each in summaries[1:]
        for name, values in first.values.items()
        if name not in ignore
    )


def _check_not_empty(task: Task | None, trials: Sequence[Trial]) -> Check:
    samples = [trial.expected for trial in trials if trial.is_sample]
    if empty := why_empty(task, [trial.expected for trial in trials], samples):
        return Check(name="inputs", passed=False, detail=f"the proof is empty: {empty}")
    return Check(name="inputs", passed=True, detail=f"{len(samples)} samples, {len(trials) - len(samples)} seeded")


def _check_variety(proof: Proof, trials: Sequence[Trial]) -> Check:
    """Check that inputs give different outputs. After a time-out a DPU may repeat one, within tolerance."""
    if not answers_differ([trial.expected for trial in trials], proof.ignore, by=0.02):
        return Check(name="variety", passed=True, detail="the reference itself gives one answer to every input")
    if answers_differ([trial.found for trial in trials], proof.ignore, by=0):
        return Check(name="variety", passed=True, detail="different inputs give different answers")
    return Check(name="variety", passed=False, detail="every input gives the same answer, unlike in the reference")


def _check_limits(proof: Proof, evidence: ProofMeasurements) -> Iterator[Check]:
    share, memory, timed = evidence.accelerator_share, evidence.memory_bytes, evidence.timed
    if share is not None:
        needed = proof.min_accelerator_share
        detail = f"{share:.0%} of the work ran on the accelerator and the rest on the CPU; it needs {needed:.0%}"
        yield Check(name="placement", passed=share >= needed and share > 0, detail=detail)
    if proof.max_p99_ms is not None and timed:
        detail = f"p99 latency is {timed.p99_ms:.3g} ms over {timed.runs} runs; max_p99_ms is {proof.max_p99_ms:g}"
        yield Check(name="latency", passed=timed.p99_ms <= proof.max_p99_ms, detail=detail)
    if proof.max_memory_bytes is not None:
        found = "cannot be measured on this system" if memory is None else f"is {format_bytes(memory)}"
        detail = f"peak memory {found}; max_memory_mb is {proof.max_memory_bytes / 1e6:g}"
        yield Check(name="memory", passed=memory is not None and memory <= proof.max_memory_bytes, detail=detail)


def compare_shadow(
    proof: Proof, task: Task | None, variant: str, served: Answer, own: Answer, latency_ms: float
) -> Shadowed:
    """Compare a candidate's answer to a live input with the serving version's."""
    found = summarise_outputs(own)
    if found.with_nan:
        return Shadowed(agrees=False, agreement=0, latency_ms=latency_ms, detail=f'"{found.with_nan[0]}" holds NaN')
    if task:
        # A new version may number its classes anew.
        numbers = {result.label: result.index for result in own.results}
        known = (
            [structs.replace(each, index=numbers.get(each.label, -1)) for each in served.results]
            if task.labels or task.code
            else served.results
        )
        agreement = result_agreement(task, [(known, own.results)], benefit=_PRIOR_WEIGHT)
        checks = [check_results(proof, task, agreement)]
    elif served.outputs:
        # The serving version is another model, not this one's reference: it is no closer than an int8 copy would be.
        loose = structs.replace(proof, tolerances={variant: max(proof.tolerance(variant), QUANTIZED_TOLERANCE)})
        checks, compared = compare_outputs(loose, None, variant, [Trial(summarise_outputs(served), found)])
        agreement = 1.0 if compared is None else compared
    else:
        raise BadInput("a workload without a task is shadowed on tensors, but the served answer carries none")
    return Shadowed(
        agrees=not failure_reason(checks),
        agreement=agreement,
        latency_ms=latency_ms,
        detail=failure_reason(checks),
        is_empty=task is not None
        and not failure_reason(checks)
        and not any(map(_is_confident, (*served.results, *own.results))),
    )


def _is_confident(result: Result) -> bool:
    """Whether a result could show a disagreement. Faint boxes are forgiven, so they never can."""
    return result.box is None or result.score >= CONFIDENT_SCORE
