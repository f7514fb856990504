"""Proves a bundle's candidates on this device, times them, and ends with the best one up."""

import statistics
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from msgspec import structs

from edgeward_agent.fpga.conflicts import displaces, uses_fabric
from edgeward_agent.probes.sensors import Sensors
from edgeward_agent.reconcile.attempt import Attempt
from edgeward_agent.reconcile.autotune_rules import (
    CLOSE,
    MIN_ROUNDS,
    cheaper_for_frames,
    contenders,
    remaining_contenders,
)
from edgeward_agent.reconcile.reference_check import ReferenceCheck
from edgeward_agent.supervision.model_loader import Candidate, load, prove
from edgeward_agent.supervision.server import WorkloadServer
from edgeward_agent.supervision.worker import Worker
from edgeward_protocol.errors import EdgewardError
from edgeward_protocol.mqtt.reported import State, Trial
from edgeward_protocol.serving.proofs import ProofReport
from edgeward_protocol.serving.worker import Measure, Measured, Time, Timed

TIMING_S = 0.3
ENERGY_TIMING_S = 3.0
"""Power meters average over a second or so."""
PLAYOFF_TIMING_S = 0.05
KEPT_UP = 4
"""How many close candidates stay loaded for the play-off, if memory allows."""


@dataclass(eq=False)
class CandidateRun:
    """A candidate with its proof, its timings, and its worker while that is up."""

    candidate: Candidate
    proof: ProofReport
    worker: Worker | None = None
    timings: list[Timed] = field(default_factory=list)
    power_w: float | None = None

    @property
    def model_cpu_ms(self) -> list[float]:
        return [timed.model_cpu_ms for timed in self.timings]

    def trial(self, *, chosen: bool = False) -> Trial:
        def middle(figure: Callable[[Timed], float]) -> float | None:
            return round(statistics.median(map(figure, self.timings)), 4) if self.timings else None

        choice, proof = self.candidate.choice, self.proof
        return Trial(
            variant=choice.variant,
            runtime=choice.runtime,
            threads=choice.threads,
            passed=proof.passed,
            chosen=chosen,
            p50_ms=middle(lambda timed: timed.p50_ms) or proof.p50_ms,
            p99_ms=middle(lambda timed: timed.p99_ms) or proof.p99_ms,
            per_second=middle(lambda timed: timed.throughput),
            memory_bytes=proof.memory_bytes,
            power_w=self.power_w,
            accuracy=proof.accuracy,
            reference_frames=proof.reference_frames,
        )

    def stop(self) -> None:
        if self.worker:
            self.worker.retire()
        self.worker = None


class Autotuner:
    """Proves and times candidates. `held` keeps the FPGA's lock, once taken, until the update switches or fails."""

    def __init__(self, attempt: Attempt, server: WorkloadServer, held: ExitStack) -> None:
        self._attempt, self._server, self._held = attempt, server, held
        self.entries: list[CandidateRun] = []
        self.reference_check = ReferenceCheck(attempt, server)
        self.interrupted = False
        """The serving version was stopped to free the FPGA."""

    def first_that_passes(
        self, candidates: Sequence[Candidate], fetch: Callable[[Candidate], None]
    ) -> CandidateRun | None:
        """Fetch and prove candidates in order, and return the first that passes."""
        for candidate in candidates:
            fetch(candidate)
            if (entry := self._add_and_prove(candidate)).proof.passed:
                return entry
        return None

    def best(self, candidates: Sequence[Candidate]) -> CandidateRun | None:
        """Prove and time all candidates, and return the best with its worker up."""
        winner = self._fastest(candidates)
        if winner and (runtime := self._runtime_for_frames(winner)):
            plain = winner.candidate
            for candidate in (replace(plain, choice=structs.replace(plain.choice, frame_runtime=runtime)), plain):
                winner.stop()
                winner.candidate = candidate
                self._load_and_prove(winner)
                if winner.proof.passed:
                    break
        return winner if winner and winner.proof.passed else None

    def _runtime_for_frames(self, winner: CandidateRun) -> str | None:
        """Return another runtime if it suits camera frames better. The fastest on all cores need not be on one."""
        choice, manifest = winner.candidate.choice, winner.candidate.manifest
        rivals = [
            entry
            for entry in self.entries
            if entry.proof.passed
            and entry.timings
            and (entry.candidate.choice.variant, entry.candidate.choice.threads) == (choice.variant, 1)
        ]
        rivals.sort(key=lambda entry: entry.candidate.choice.runtime != choice.runtime)
        if manifest.task is None or len(rivals) != 2:
            return None
        cheaper, dearer = sorted(statistics.median(entry.model_cpu_ms) for entry in rivals)
        if dearer <= CLOSE * cheaper and self._room_for(winner) > len(rivals):
            # These copies keep the trials, and the winner's worker, as they are.
            rivals = [CandidateRun(entry.candidate, entry.proof) for entry in rivals]
            for entry in rivals:
                self._load_and_prove(entry)
            for entry in rivals * MIN_ROUNDS:
                self._time(entry, PLAYOFF_TIMING_S)
            for entry in rivals:
                entry.stop()
        own, other = rivals
        is_cheaper = (
            own.proof.passed and other.proof.passed and cheaper_for_frames(own.model_cpu_ms, other.model_cpu_ms)
        )
        return other.candidate.choice.runtime if is_cheaper else None

    def _room_for(self, entry: CandidateRun) -> int:
        """Return how many such workers may be up at once."""
        return (self._attempt.host.capabilities.memory_bytes or 0) // (8 * (entry.proof.memory_bytes or 2**40))

    def _fastest(self, candidates: Sequence[Candidate]) -> CandidateRun | None:
        prefer = candidates[0].manifest.prefer
        # Those that need the FPGA go last, which keeps the gap in serving short.
        for candidate in sorted(candidates, key=lambda one: uses_fabric(one.variant)):
            entry = self._add_and_prove(candidate)
            self._time(entry, ENERGY_TIMING_S if prefer == "energy" else TIMING_S)
            close = self._close_to_best(prefer)
            room = self._room_for(entry)
            for other in self.entries:
                if other not in close[: max(1, min(KEPT_UP, room))] or (other is not entry and not room):
                    other.stop()
        finalists = [entry for entry in self._close_to_best(prefer) if entry.worker]
        is_close = len(finalists) > 1 and prefer != "energy" and not self.interrupted
        if is_close and (winner := self._play_off(finalists)):
            for other in self.entries:
                if other is not winner:
                    other.stop()
            return winner
        while close := self._close_to_best(prefer):
            for other in self.entries:
                if other is not close[0]:
                    other.stop()
            if close[0].worker is None:
                self._load_and_prove(close[0])
            if close[0].proof.passed:
                return close[0]
        return None

    def _play_off(self, finalists: list[CandidateRun]) -> CandidateRun | None:
        """Time close candidates in turns, and return the winner, or None if one of them fails."""
        for entry in finalists:
            entry.timings.clear()
        while len(finalists) > 1:
            for entry in finalists:
                self._time(entry, PLAYOFF_TIMING_S)
                if entry.worker is None:
                    return None
            rounds = zip(*([timed.p50_ms for timed in entry.timings] for entry in finalists), strict=True)
            finalists = [finalists[place] for place in remaining_contenders(list(rounds))]
        return finalists[0]

    def _close_to_best(self, prefer: str) -> list[CandidateRun]:
        passed = [entry for entry in self.entries if entry.proof.passed]
        return [passed[place] for place in contenders([entry.trial() for entry in passed], prefer)]

    def _add_and_prove(self, candidate: Candidate) -> CandidateRun:
        entry = CandidateRun(candidate, ProofReport(variant=candidate.choice.variant, passed=False))
        self.entries.append(entry)
        self._load_and_prove(entry)
        return entry

    def _load_and_prove(self, entry: CandidateRun) -> None:
        attempt, candidate = self._attempt, entry.candidate
        try:
            entry.worker = attempt.take_worker(candidate.fit.environment)
            if uses_fabric(candidate.variant):
                self._free_fpga(entry)
            # A first compile for an accelerator can take many minutes, and must not look like a hang.
            compiles = candidate.variant.provider != "cpu"
            attempt.set_state(State.PROVING, f'{"warming up" if compiles else "trying"} "{candidate.choice.variant}"')
            load(attempt.host, entry.worker, candidate)
            attempt.set_state(State.PROVING, f'trying "{candidate.choice.variant}"')
            entry.proof = self.reference_check.extend(prove(entry.worker, candidate), entry.worker, candidate)
        except EdgewardError as error:
            self._fail(entry, error)
        if not entry.proof.passed:
            entry.stop()

    def _free_fpga(self, entry: CandidateRun) -> None:
        assert entry.worker is not None
        # The old version serves on while the new worker imports its libraries.
        entry.worker.ask(Measure(), Measured, seconds=entry.candidate.manifest.proof.warm_up_s)
        if not self.interrupted:
            self._attempt.wait_while_held()
        self._held.enter_context(self._attempt.host.fpga.lock)
        self._attempt.check_cancelled()
        for other in self.entries:
            if other is not entry and displaces(entry.candidate.logic, other.candidate.logic):
                other.stop()
        running, record = (
            self._server.running,
            self._attempt.host.state.now.workloads.get(entry.candidate.manifest.name),
        )
        if running is None:
            # A version that is down must not come up again, and program its own overlay, in the middle of this.
            self.interrupted |= bool(record and record.serving and entry.candidate.logic.overlay)
        elif displaces(entry.candidate.logic, running.candidate.logic):
            self.interrupted = True
            self._server.stop_worker()

    def _time(self, entry: CandidateRun, seconds: float) -> None:
        if entry.worker is None:
            return
        host = self._attempt.host
        sensors, watts = Sensors(host.root, host.folder.path), []
        meters = [
            threading.Timer(seconds * share, lambda: watts.append(sensors.read().power_w)) for share in (0.5, 0.7, 0.9)
        ]
        for meter in meters:
            meter.start()
        try:
            deadline_s = seconds + entry.candidate.manifest.proof.deadline_s
            entry.timings.append(entry.worker.ask(Time(seconds=seconds), Timed, seconds=deadline_s)[0])
        except EdgewardError as error:
            self._fail(entry, error)
            entry.stop()
        finally:
            for meter in meters:
                meter.cancel()
        if metered := [power for power in watts if power is not None]:
            entry.power_w = round(statistics.mean(metered), 2)

    def _fail(self, entry: CandidateRun, error: EdgewardError) -> None:
        self._attempt.check_cancelled()
        entry.proof = ProofReport(variant=entry.candidate.choice.variant, passed=False, reason=str(error))
