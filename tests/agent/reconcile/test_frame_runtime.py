"""Autotune gives camera frames the runtime that is cheapest on one thread."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from edgeward_agent.reconcile import autotune
from edgeward_agent.store.state import RunChoice
from edgeward_agent.supervision.model_loader import Candidate
from edgeward_bundles.manifest import Variant
from edgeward_protocol.serving.proofs import ProofReport
from edgeward_protocol.serving.worker import Timed


class Scripted(autotune.Autotuner):
    """Its workers take the milliseconds of a table. One that is not in it fails its proof."""

    def __init__(self, milliseconds):
        host = SimpleNamespace(capabilities=SimpleNamespace(memory_bytes=2**30))
        super().__init__(SimpleNamespace(host=host), None, ExitStack())
        self._milliseconds = milliseconds

    def _load_and_prove(self, entry):
        choice = entry.candidate.choice
        passed = (choice.runtime, choice.threads) in self._milliseconds
        entry.proof = ProofReport(variant="v", passed=passed, memory_bytes=2**20)
        entry.worker = SimpleNamespace(retire=lambda: None, choice=choice) if passed else None

    def _time(self, entry, seconds):
        if entry.worker:
            ms = self._milliseconds[entry.worker.choice.runtime, entry.worker.choice.threads]
            # Preprocessing and other load make up most of a call.
            entry.timings.append(Timed(runs=3, p50_ms=200 + ms, p99_ms=300, throughput=5, model_cpu_ms=ms))


def candidates(task):
    manifest = SimpleNamespace(prefer="latency", task=task)
    fit = SimpleNamespace(variant=Variant(name="v", runtime="own", files=()))
    choices = [RunChoice(variant="v", runtime=name, threads=n) for name in ("own", "other") for n in (4, 1)]
    return [Candidate("", manifest, fit, choice) for choice in choices]


@pytest.mark.parametrize(
    ("other_ms", "task", "expected"),
    [(8, "detect", "other"), (17, "detect", "other"), (19.5, "detect", None), (None, "detect", None), (8, None, None)],
)
def test_frames_get_another_runtime_only_if_it_is_proven_and_clearly_cheaper(monkeypatch, other_ms, task, expected):
    monkeypatch.setattr(autotune, "ReferenceCheck", lambda *_: None)
    table = {("own", 4): 5, ("own", 1): 20, ("other", 4): 7} | ({("other", 1): other_ms} if other_ms else {})
    tuner = Scripted(table)
    winner = tuner.best(candidates(task))
    assert winner.worker.choice == RunChoice(variant="v", runtime="own", threads=4, frame_runtime=expected)
    assert [entry for entry in tuner.entries if entry.worker] == [winner]


def test_finalist_that_fails_in_the_play_off_leaves_the_others_to_choose_from(monkeypatch):
    class Failing(Scripted):
        def _play_off(self, finalists):
            del self._milliseconds["own", 4]
            return super()._play_off(finalists)

        def _time(self, entry, seconds):
            if (entry.candidate.choice.runtime, entry.candidate.choice.threads) not in self._milliseconds:
                self._load_and_prove(entry)
            super()._time(entry, seconds)

    monkeypatch.setattr(autotune, "ReferenceCheck", lambda *_: None)
    tuner = Failing({("own", 4): 5, ("own", 1): 20, ("other", 4): 7, ("other", 1): 21})
    assert tuner.best(candidates("detect")).proof.passed
