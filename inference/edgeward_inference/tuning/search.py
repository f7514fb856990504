"""Searches frame rates, gates, streams and variants for the cheapest that give the counts of every frame.

All candidates of a stream first run side by side on one pass through its footage. The cheapest that agree then run
alone, with still scenes left undecoded as on the device, which also measures what they cost.
"""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from edgeward_inference.pipeline.detector import Model
from edgeward_inference.pipeline.ring_buffer import RingBuffer
from edgeward_inference.tuning.event_matching import TimedEvent, compare_events, count_events
from edgeward_inference.tuning.footage import Footage
from edgeward_inference.tuning.trial_run import CachedModel, TrialRun, play
from edgeward_protocol.errors import EdgewardError
from edgeward_protocol.serving.tuning import MIN_EVENTS, Shortcuts, Tuning, TuningJob, TuningTrial

RATES = 2, 3, 5, 8, 12
MOTION_SHARES = 0.002, 0.01
DETECT_EVERY, LEAST_RATE_TO_PREDICT = 3, 5
SCREENING_PHASES, VERIFICATION_PHASE = (0.0, 1 / 3), 2 / 3
"""Which frames a rate picks is chance, so each is tried with three choices of them."""
WORTHWHILE = 1.05
"""A further shortcut, or another variant, must make the cost this many times smaller."""
KEY_FRAME_SHARE = 0.15
"""Of the cost of decoding, about what a still scene leaves. It only decides the order of verification."""
MAX_VERIFIED, MAX_REJECTED = 6, 2


def candidates(*, sub_stream: bool) -> list[Shortcuts]:
    """Return the settings to try on one stream. The first takes every frame."""
    return [
        Shortcuts(max_fps=rate, motion=motion, detect_every=every, sub_stream=sub_stream)
        for rate in (None, *RATES)
        for motion in (None, *MOTION_SHARES)
        for every in ((None, DETECT_EVERY) if rate and rate >= LEAST_RATE_TO_PREDICT else (None,))
    ]


@dataclass(frozen=True)
class _Stream:
    """One footage with one variant's answers to it."""

    footage: Footage
    model: CachedModel
    span: tuple[float, float]


class Search:
    """One tuning. `footages` has the main stream's under False, and any sub-stream's under True."""

    def __init__(
        self,
        job: TuningJob,
        footages: Mapping[bool, Footage],
        model_of: Callable[[str], Model],
        ring: RingBuffer,
        report: Callable[[str], None],
    ) -> None:
        self._job, self._footages, self._model_of, self._ring, self._report = job, footages, model_of, ring, report
        self._streams: dict[bool, _Stream] = {}
        self._reference: list[TimedEvent] = []
        self._span, self._reference_warning = (0.0, 0.0), ""
        self._verified: dict[tuple[str, Shortcuts], TuningTrial] = {}

    def run(self) -> Tuning:
        settings, (serving, *others) = self._job.source.settings, self._job.variants
        now = Shortcuts(
            max_fps=settings.max_fps,
            motion=settings.motion,
            detect_every=settings.detect_every,
            sub_stream=self._job.uses_sub_stream and True in self._footages,
        )
        trials = self._screen(serving, now)
        tuning = Tuning(
            source=self._job.source.name,
            version=self._job.version,
            seconds=round(self._span[1] - self._span[0], 1),
            events=self._events,
            full_rate=(full_rate := self._verify(trials[Shortcuts()])),
            current=(current := self._verify(trials[now])),
            notes=(*self._job.notes, *self._doubts()),
        )
        if self._events < MIN_EVENTS:
            return tuning
        best = current if self._is_allowed(current) else full_rate
        best = self._cheapest(trials.values(), best) or best
        tuning = replace(tuning, best=best, rejected=self._rejected(trials.values(), best))
        for variant in others:
            try:
                cheaper = self._cheapest(self._screen(variant).values(), tuning.other_variant or best)
                note = "" if cheaper else f'variant "{variant}" is no cheaper for the same counts'
            except EdgewardError as error:
                cheaper, note = None, f'variant "{variant}" could not be tried: {error}'[:200]
            notes = (*tuning.notes, note) if note else tuning.notes
            tuning = replace(tuning, other_variant=cheaper or tuning.other_variant, notes=notes)
        return tuning

    @property
    def _events(self) -> int:
        return count_events(self._reference, self._span)

    def _doubts(self) -> list[str]:
        """Return what is wrong with the footage, or with the reference itself."""
        doubts = [one.note for one in self._footages.values() if one.note]
        if self._reference_warning:
            doubts.append(f"even the full rate may miss events: {self._reference_warning}")
        return doubts

    def _is_allowed(self, trial: TuningTrial) -> bool:
        return not trial.warning and trial.missed + trial.extra <= round(self._job.request.max_loss * self._events, 6)

    def _screen(self, variant: str, also: Shortcuts | None = None) -> dict[Shortcuts, TuningTrial]:
        """Run all candidates on a variant. Their costs are estimates. The very first run makes the reference."""
        trials, client = {}, self._model_of(variant)
        for is_sub_stream, footage in sorted(self._footages.items()):
            model, wanted = CachedModel(client), candidates(sub_stream=is_sub_stream)
            wanted += [also] if also and also.sub_stream == is_sub_stream and also not in wanted else []
            runs = {
                one: [
                    TrialRun(self._job.source, one, model, phase) for phase in SCREENING_PHASES[: 1 + bool(one.max_fps)]
                ]
                for one in wanted
            }
            step = f'counting the {"sub-stream" if is_sub_stream else "footage"} with variant "{variant}"'
            all_runs = [run for group in runs.values() for run in group]
            span, decoding_s = play(footage, all_runs, self._ring, partial(self._note_time, step))
            if not self._streams:
                self._reference, self._span = all_runs[0].events, span
                self._reference_warning = _warning_of(all_runs[0])
            stream = self._streams[is_sub_stream] = _Stream(footage, model, span)
            for shortcuts, group in runs.items():
                undecoded = (1 - KEY_FRAME_SHARE) * group[0].still_frames / group[0].frames
                measured = (self._trial(variant, run, stream, decoding_s * (1 - undecoded)) for run in group)
                trials[shortcuts] = _worst(*measured)
        return trials

    def _verify(self, screened: TuningTrial) -> TuningTrial:
        """Run a candidate of the variant that was screened last by itself, and return it with its real cost."""
        if (key := (screened.variant, screened.settings)) not in self._verified:
            stream = self._streams[screened.settings.sub_stream]
            run = TrialRun(self._job.source, screened.settings, stream.model, VERIFICATION_PHASE)
            started_s = time.thread_time() - stream.model.thread_s
            play(
                stream.footage,
                [run],
                self._ring,
                partial(self._note_time, "running the cheapest candidates by themselves"),
            )
            alone = self._trial(screened.variant, run, stream, time.thread_time() - stream.model.thread_s - started_s)
            self._verified[key] = replace(
                _worst(alone, screened),
                inferences_per_second=alone.inferences_per_second,
                processor_ms=alone.processor_ms,
                model_ms=alone.model_ms,
            )
        return self._verified[key]

    def _cheapest(self, trials: Iterable[TuningTrial], rival: TuningTrial) -> TuningTrial | None:
        """Return the cheapest candidate that holds up by itself, if that is clearly cheaper than the rival."""
        for screened in sorted(filter(self._is_allowed, trials), key=_rank)[:MAX_VERIFIED]:
            if self._is_allowed(verified := self._verify(screened)):
                return verified if verified.cost_ms * WORTHWHILE < rival.cost_ms else None
        return None

    def _rejected(self, trials: Iterable[TuningTrial], best: TuningTrial) -> tuple[TuningTrial, ...]:
        """Return candidates that show what a further saving would lose: each loses more, and is clearly cheaper."""
        shown: list[TuningTrial] = []
        limit_ms, runs = best.cost_ms, 0
        for one in sorted(trials, key=lambda one: (_badness(one), _rank(one))):
            if not self._is_allowed(one) and one.cost_ms * WORTHWHILE**4 < limit_ms and runs < MAX_REJECTED:
                verified, runs = self._verify(one), runs + 1
                shown += [verified] if verified.cost_ms < limit_ms else []
                limit_ms = min(one.cost_ms, verified.cost_ms)
        return tuple(one for one in shown if not any(_is_better(other, one) for other in shown))

    def _trial(self, variant: str, run: TrialRun, stream: _Stream, processor_s: float) -> TuningTrial:
        seconds = stream.span[1] - stream.span[0]
        shared = max(stream.span[0], self._span[0]), min(stream.span[1], self._span[1])
        difference = compare_events(self._reference, run.events, shared)
        is_reference = (variant, run.shortcuts) == (self._job.variants[0], Shortcuts())
        # What one of two streams lacks is not judged, and that must not pass for agreement.
        is_too_short = count_events(self._reference, shared) < min(self._events, MIN_EVENTS)
        return TuningTrial(
            settings=run.shortcuts,
            variant=variant,
            inferences_per_second=round(run.inferences / seconds, 2),
            processor_ms=round(1000 * processor_s / seconds, 2),
            model_ms=round(1000 * run.inferences * stream.model.inference_s / seconds, 2),
            missed=difference.missed,
            extra=difference.extra,
            reclassified=difference.reclassified,
            warning="too little of it was recorded" if is_too_short else "" if is_reference else _warning_of(run),
        )

    def _note_time(self, step: str, seconds: float) -> None:
        self._report(f"{step}, minute {seconds // 60 + 1:.0f}" if seconds >= 60 else step)


def _warning_of(run: TrialRun) -> str:
    return run.warning.partition(":")[0][:200]


def _worst(*trials: TuningTrial) -> TuningTrial:
    """Return the run of the same settings that lost most, with the warning of any."""
    return replace(max(trials, key=_badness), warning=max(one.warning for one in trials))


def _badness(trial: TuningTrial) -> tuple[int, bool, int]:
    return trial.missed + trial.extra, bool(trial.warning), trial.reclassified


def _is_better(one: TuningTrial, other: TuningTrial) -> bool:
    return one.cost_ms < other.cost_ms and _badness(one)[:2] <= _badness(other)[:2]


def _rank(trial: TuningTrial) -> float:
    """The cost, raised for each shortcut, so that one which saves next to nothing is not taken."""
    settings = trial.settings
    taken = settings.max_fps, settings.motion, settings.detect_every, settings.sub_stream
    return trial.cost_ms * WORTHWHILE ** sum(map(bool, taken))
