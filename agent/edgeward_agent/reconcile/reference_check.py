"""Tries the candidates of an update on the reference frames and labelled frames of the workload's sources."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path

from msgspec import structs

from edgeward_agent.reconcile.attempt import Attempt
from edgeward_agent.store.labelled_frames import LabelledFrames
from edgeward_agent.supervision.model_loader import Candidate
from edgeward_agent.supervision.server import CALL_S, WorkloadServer
from edgeward_agent.supervision.worker import Worker, WorkerLost
from edgeward_bundles.reference_frames.accuracy import LabelledAnswers, compare_with_labels
from edgeward_bundles.reference_frames.comparison import AnswerPair, ReferenceResult, blindness
from edgeward_bundles.reference_frames.files import FrameFolders, encode_frame, frame_files, read_frame_file
from edgeward_bundles.reference_frames.stock_photos import PHOTOS
from edgeward_bundles.task import Task
from edgeward_protocol.camera_views import in_pixels, region_of
from edgeward_protocol.errors import BadInput, EdgewardError
from edgeward_protocol.mqtt.pictures import CandidateAnswer
from edgeward_protocol.mqtt.reported import State
from edgeward_protocol.mqtt.results import FrameResults, Sighting
from edgeward_protocol.mqtt.sources import Source
from edgeward_protocol.serving.calls import Inferred
from edgeward_protocol.serving.proofs import REFERENCE_FRAMES, Check, ProofReport, ReferenceFigures, SiteAccuracy
from edgeward_protocol.serving.worker import Look
from edgeward_system.digests import digest_of
from edgeward_system.durable import write_durably

log = logging.getLogger(__name__)

MAX_FRAMES = 128
"""Of all sources together, which bounds the time and the memory that an update takes."""
MAX_KEPT_FRAMES = 8
"""Of each source, for `collect` after a rejection."""


@dataclass(frozen=True)
class _Frame:
    source: Source
    served: FrameResults
    jpeg: bytes


@dataclass(frozen=True)
class _SourceResult:
    """The result of one candidate on one source's frames."""

    source: Source
    frames: list[_Frame]
    pairs: list[AnswerPair]
    verdict: ReferenceResult
    accuracy: SiteAccuracy | None

    @property
    def has_failed(self) -> bool:
        return self.verdict.check.outcome == "failed"


class ReferenceCheck:
    """The last step of a proof. It is left out for a first version, for a rollback, and where no source feeds."""

    def __init__(self, attempt: Attempt, server: WorkloadServer) -> None:
        self._attempt, self._server = attempt, server
        self._folders = FrameFolders(attempt.host.folder.pipeline)
        self._serving: Task | None = None
        self._frames: dict[Source, list[_Frame]] = {}
        self._labelled = LabelledFrames(attempt.host.folder.labelled_frames, attempt.wanted.name)
        self._served_labelled: dict[tuple[Source, str], tuple[Sighting, ...]] = {}
        """The serving version's answers, by the picture's digest. The pictures stay on the disk."""
        self._photos: list[tuple[bytes, tuple[Sighting, ...]]] = []
        self._outcomes: dict[tuple[str, str], list[_SourceResult]] = {}

    def prepare(self) -> None:
        """Read the frames and the serving version's answers, once, before a candidate can take its FPGA."""
        attempt, state = self._attempt, self._attempt.host.state.now
        record = state.workloads.get(attempt.wanted.name)
        sources = [source for source in state.sources if source.workload == attempt.wanted.name]
        goes_back = attempt.wanted.retreat and attempt.wanted.allow_change
        if self._frames or not sources or goes_back or record is None or record.serving is None:
            return
        try:
            self._serving = attempt.host.releases.manifest(record.serving.manifest).task
        except (EdgewardError, OSError) as error:
            log.warning("cannot read the serving version, so it cannot be compared with: %s", error)
        if self._serving is None:
            return
        attempt.set_state(State.PROVING, "running the serving version on the reference frames")
        self._frames = {source: [] for source in sources}
        self._server.wait_until_up()
        if (running := self._server.running) and self._serving.may_find_boxes:
            with suppress(EdgewardError):
                self._photos = [(jpeg, _look(running.worker, Look(), jpeg)) for jpeg in map(Path.read_bytes, PHOTOS)]
        in_turn = filter(None, chain.from_iterable(zip_longest(*map(self._read, sources))))
        for stored in islice(in_turn, MAX_FRAMES):
            attempt.check_cancelled()
            if frame := self._as_served(stored, record.serving.version):
                self._frames[frame.source].append(frame)
        for source in sources:
            self._serve_labelled(source)

    def _serve_labelled(self, source: Source) -> None:
        """Run the serving version on a source's labelled frames. One that it cannot answer is left out."""
        for _, picture in () if source.settings.crops else self._labelled.read(source.name):
            self._attempt.check_cancelled()
            if running := self._server.running:
                with suppress(EdgewardError):
                    results = _look(running.worker, Look(threshold=source.settings.threshold), picture)
                    self._served_labelled[source, digest_of(picture)] = results

    def extend(self, proof: ProofReport, worker: Worker, candidate: Candidate) -> ProofReport:
        """Return the proof with this check added. One that is inconclusive does not fail it."""
        if not (self._frames and proof.passed):
            return proof
        # The number of threads does not change what a model sees.
        key = candidate.choice.variant, candidate.choice.runtime
        if key not in self._outcomes:
            self._outcomes[key] = [self._try(source, worker, candidate) for source in self._frames]
        outcomes = self._outcomes[key]
        ranks = ("failed", "passed", "inconclusive")
        decisive = min((one.verdict.check for one in outcomes), key=lambda check: ranks.index(check.outcome))
        named = [one for one in outcomes if one.verdict.check.outcome == decisive.outcome]
        detail = "; ".join(f'source "{one.source.name}": {one.verdict.check.detail}' for one in named[:3])
        has_failed = decisive.outcome == "failed"
        sums = map(sum, zip(*(structs.astuple(one.verdict.figures) for one in outcomes), strict=True))
        return structs.replace(
            proof,
            passed=not has_failed,
            reason=detail if has_failed else "",
            checks=(*proof.checks, structs.replace(decisive, detail=detail)),
            reference_frames=ReferenceFigures(**dict(zip(ReferenceFigures.__struct_fields__, sums, strict=True))),
            labelled_frames=tuple(one.accuracy for one in outcomes if one.accuracy),
        )

    def keep_evidence(self, version: str) -> str:
        """Save the frames on which a rejected version differed most, and return advice for the operator."""
        failed = {
            one.source: (variant, one)
            for (variant, _), outcomes in self._outcomes.items()
            for one in outcomes
            if one.has_failed
        }
        name, advice = self._attempt.wanted.name, []
        with suppress(OSError):
            if sum(self._save(outcome, version, variant) for variant, outcome in failed.values()):
                advice.append(f"`edgeward collect {name}` fetches the frames")
        if failed and not any(outcome.verdict.figures.errors for _, outcome in failed.values()):
            advice.append("deploy with --allow-change if this is intended")
            if not any(outcome.accuracy for _, outcome in failed.values()):
                advice.append("`edgeward ground-truth add` lets labelled frames decide")
        return "; ".join(advice)

    def _save(self, outcome: _SourceResult, version: str, variant: str) -> int:
        folder = self._folders.rejected(outcome.source.workload, outcome.source.name)
        shutil.rmtree(folder, ignore_errors=True)
        places = outcome.verdict.worst[:MAX_KEPT_FRAMES]
        for place in places:
            frame, pair = outcome.frames[place], outcome.pairs[place]
            answer = CandidateAnswer(version=version, variant=variant, results=pair.found, error=pair.error)
            name, content = encode_frame(frame.served, frame.jpeg, "rejected", answer)
            write_durably(folder / name, content, private=True)
        return len(places)

    def _read(self, source: Source) -> Iterator[_Frame]:
        """Yield a source's frames, the newest with objects first. The pipeline may replace one meanwhile."""
        stored = []
        for path in reversed(frame_files(self._folders.reference(source.workload, source.name))):
            with suppress(BadInput, OSError):
                stored.append((not read_frame_file(path)[0].frame.results, path))
        for _, path in sorted(stored, key=lambda one: one[0]):
            with suppress(BadInput, OSError):
                header, jpeg = read_frame_file(path)
                yield _Frame(source, header.frame, jpeg)

    def _as_served(self, frame: _Frame, version: str) -> _Frame | None:
        """Return the frame with what the serving version sees in the stored picture, under today's settings."""
        if running := self._server.running:
            with suppress(EdgewardError):
                results, variant = _infer(running.worker, frame), running.release.choice.variant
                served = structs.replace(frame.served, version=version, variant=variant, results=results)
                return _Frame(frame.source, served, frame.jpeg)
        return frame if frame.served.version == version else None

    def _try(self, source: Source, worker: Worker, candidate: Candidate) -> _SourceResult:
        assert self._serving is not None
        task = candidate.manifest.task or self._serving
        if self._serving.camera_names or task.camera_names:
            detail = "reference frames are of one camera each, and the model takes several together"
            check = Check(name=REFERENCE_FRAMES, passed=False, detail=detail, inconclusive=True)
            return _SourceResult(source, [], [], ReferenceResult(check, ReferenceFigures()), None)
        self._attempt.set_state(State.PROVING, f'trying "{candidate.choice.variant}" on the frames of "{source.name}"')
        frames, pairs = self._frames[source], []
        for frame in frames:
            try:
                pairs.append(AnswerPair(frame.served.results, _infer(worker, frame)))
            except WorkerLost as error:
                raise WorkerLost(f'on a reference frame of source "{source.name}", {error}') from None
            except EdgewardError as error:
                pairs.append(AnswerPair(frame.served.results, error=str(error)))
        allow_change = self._attempt.wanted.allow_change
        labelled, tasks = list(self._try_labelled(source, worker)), (self._serving, task)
        verdict, accuracy = compare_with_labels(
            source.name, labelled, pairs, tasks, source.settings, allow_change=allow_change
        )
        if verdict.check.inconclusive and not allow_change and (cause := self._blindness(worker, task)):
            verdict = verdict._replace(check=structs.replace(verdict.check, inconclusive=False, detail=cause))
        return _SourceResult(source, frames, pairs, verdict, accuracy)

    def _try_labelled(self, source: Source, worker: Worker) -> Iterator[LabelledAnswers]:
        for frame, picture in self._labelled.read(source.name):
            if (served := self._served_labelled.get((source, digest_of(picture)))) is None:
                continue
            try:
                pair = AnswerPair(served, _look(worker, Look(threshold=source.settings.threshold), picture))
            except WorkerLost as error:
                raise WorkerLost(f'on the labelled frame {frame.name} of source "{source.name}", {error}') from None
            except EdgewardError as error:
                pair = AnswerPair(served, error=str(error))
            yield LabelledAnswers(frame, pair)

    def _blindness(self, worker: Worker, task: Task) -> str:
        """Try a candidate on the stock photographs, for a camera whose own frames hold too little."""
        assert self._serving is not None
        pairs = [AnswerPair(served, _look(worker, Look(), jpeg)) for jpeg, served in self._photos]
        return blindness(pairs, self._serving, task)


def _infer(worker: Worker, frame: _Frame) -> tuple[Sighting, ...]:
    """Run a frame as its source would: its region of interest, or the crops that it had then."""
    settings = frame.source.settings
    crops = dict.fromkeys(one.within for one in frame.served.results if one.within) if settings.crops else [None]
    region = in_pixels(region_of(settings), frame.served.size)
    return tuple(
        structs.replace(one, within=crop)
        for crop in crops
        for one in _look(worker, Look(threshold=settings.threshold, region=crop.box if crop else region), frame.jpeg)
    )


def _look(worker: Worker, look: Look, jpeg: bytes) -> tuple[Sighting, ...]:
    answer = worker.ask(look, Inferred, seconds=CALL_S, payload=jpeg)[0]
    return tuple(Sighting(**structs.asdict(one)) for one in answer.results)
