"""Starts and stops a device's sources to match the agent's configuration, and reports their status."""

import shutil
import threading
import time
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from edgeward_inference.camera_health.monitor import REASONS
from edgeward_inference.pipeline.background_jobs import BackgroundJobs
from edgeward_inference.pipeline.capture import Capture, MainStreamCapture
from edgeward_inference.pipeline.chains import Chain
from edgeward_inference.pipeline.companions import Companion, FileCompanion
from edgeward_inference.pipeline.dispatcher import FrameDispatcher
from edgeward_inference.pipeline.evidence_store import EvidenceStore
from edgeward_inference.pipeline.fair_share import FairShare, Usage
from edgeward_inference.pipeline.frame_store import FrameStore
from edgeward_inference.pipeline.model_client import ModelClient
from edgeward_inference.pipeline.picture_export import PictureExport
from edgeward_inference.pipeline.privacy import PrivacyFilter
from edgeward_inference.pipeline.source_plan import SourceKey, SourcePlan, key_of, plan_sources
from edgeward_inference.pipeline.source_session import SourceSession
from edgeward_protocol.errors import EdgewardError, Unreachable
from edgeward_protocol.mqtt.pictures import Collect, FetchEvidence
from edgeward_protocol.mqtt.sources import Source, SourceReport, SourceState, find_source
from edgeward_protocol.serving.pipeline import (
    MAX_REASON_CHARACTERS,
    Configure,
    FetchPictures,
    Flush,
    Flushed,
    PipelineMessage,
    PipelineStatus,
)
from edgeward_protocol.source_urls import SourceKind, is_encrypted, kind_of, redact_url, sub_stream_url
from edgeward_protocol.wire import decode
from edgeward_system.durable import PARTIAL_SUFFIX, make_folder
from edgeward_system.pipe_rpc import PipeRpc
from edgeward_system.resources import usable_cores

CURRENT_FOR_S = 10.0
EVIDENCE_AT_CLOSE_S = 1.5
DECODERS_PER_CORE = 2
"""How many cameras decode at once. More would starve the models, and the threads that read and skip packets."""

_Camera = tuple[str, str | None]


class PipelineManager:
    """Owns the captures, dispatchers and sessions of a device's sources."""

    def __init__(self, agent: PipeRpc, folder: Path) -> None:
        self._agent, self._scenes, self._rings = agent, folder / "scenes", folder / "rings"
        shutil.rmtree(self._rings, ignore_errors=True)
        for left_over in folder.rglob(f".*{PARTIAL_SUFFIX}"):
            left_over.unlink()
        make_folder(self._rings)
        self._store = FrameStore(folder / "kept")
        self._evidence = EvidenceStore(folder / "evidence")
        self._privacy = PrivacyFilter(folder / "privacy", agent, self._rings)
        self._export = PictureExport(self._privacy, self._store, self._evidence)
        self._spooled: dict[str, str] = {}
        """The checkpoints that the agent stored with scene records, until their sessions begin."""
        self._lock = threading.RLock()
        self._plan = SourcePlan()
        self._sessions: dict[SourceKey, SourceSession] = {}
        self._dispatchers: dict[SourceKey, tuple[FrameDispatcher, Capture]] = {}
        self._main_streams: dict[_Camera, MainStreamCapture] = {}
        self._clients: dict[str, ModelClient] = {}
        self._decoding = FairShare(DECODERS_PER_CORE * usable_cores())

    def configure(self, wanted: Configure, checkpoints: bytes) -> None:
        """Start and stop sources to match `wanted`, without disturbing those that stay."""
        with self._lock:
            self._privacy.configure(wanted.sources)
            self._spooled = decode(checkpoints or b"{}", dict[str, str], "the checkpoints")
            for key in self._sessions.keys() - set(map(key_of, wanted.sources)):
                self._sessions[key].close_period()
            self._plan = plan_sources(wanted.sources, wanted.serving, wanted.models)
            self._sessions = sessions = {key_of(source): self._session_of(source) for source in wanted.sources}
            for key, session in sessions.items():
                cameras_in = key, *(other for other, first in self._plan.companions.items() if first == key)
                session.is_masked = self._privacy.of(key).hides_anything
                session.hides_maps = any(self._privacy.of(one).hides_anything for one in cameras_in)
            chains = {
                root: {sessions[key]: sessions[parent] if parent else None for key, parent in chain.items()}
                for root, chain in self._plan.chains.items()
            }
            before = {capture for _, capture in self._dispatchers.values()}
            cameras = {
                capture.camera: capture
                for dispatcher, capture in self._dispatchers.values()
                if _is_live(dispatcher.chain)
            }
            for root, (dispatcher, capture) in list(self._dispatchers.items()):
                chain = chains.get(root, {})
                # A file goes back for a session that has joined it.
                has_same_role = bool(dispatcher.history) == (root in self._plan.companions)
                if (
                    has_same_role
                    and dispatcher.root in chain
                    and (capture.camera == _camera_of(chain) if _is_live(chain) else chain == dispatcher.chain)
                ):
                    dispatcher.chain = chain
                else:
                    self._dispatchers.pop(root)[0].close()
            for root in chains.keys() - self._dispatchers.keys():
                self._dispatchers[root] = self._new_dispatcher(chains[root], cameras, wanted.render_node)
            self._connect_companions(wanted)
            self._connect_main_streams()
            for workload in self._clients.keys() - {source.workload for source in wanted.sources}:
                self._clients.pop(workload).close()
            after = {capture for _, capture in self._dispatchers.values()}
            for capture in before - after:
                capture.stop()
            for capture in after:
                capture.dispatchers = tuple(
                    dispatcher for dispatcher, its in self._dispatchers.values() if its is capture
                )
            for capture in after - before:
                capture.start()
            self._store.references.keep_only(sessions)
            self._evidence.delete_orphans(sessions)
            names = {session.path.stem for session in sessions.values()}
            for file in self._scenes.glob("[!.]*"):
                if file.stem not in names:
                    file.unlink(missing_ok=True)

    def status(self) -> PipelineStatus:
        with self._lock:
            for dispatcher, capture in self._dispatchers.values():
                dispatcher.check_load(time.monotonic(), capture.meter.fps)
            return PipelineStatus(
                reports=self._reports(), samples=tuple(session.take_sample() for session in self._sessions.values())
            )

    @property
    def is_steady(self) -> bool:
        """Whether all sources are cameras that run, so that there is little to report or to save."""
        with self._lock:
            captures = [capture for _, capture in self._dispatchers.values()]
        return bool(captures) and all(one.is_live and one.status[0] is SourceState.RUNNING for one in captures)

    def save(self) -> None:
        """Write the checkpoints that are due. A file's place is saved only once the results before it are safe."""
        with self._lock:
            for session in self._sessions.values():
                session.close_period(only_if_over=True)
            due = {session: session.checkpoint() for session in self._sessions.values() if session.is_save_due}
        if any(session.plays_once for session in due):
            ended = tuple(key_of(session.source) for session, checkpoint in due.items() if checkpoint.ended)
            try:
                self._agent.ask(Flush(ended=ended), Flushed)
            except EdgewardError:
                return
        with self._lock:
            for session, checkpoint in due.items():
                if self._sessions.get(key_of(session.source)) is session:
                    session.save(checkpoint)

    def close(self, *, is_agent_alive: bool) -> None:
        """Save the last checkpoints, and block all further results.

        If the agent has died, some results and events died with it, so every source keeps its older checkpoint.
        """
        self._lock.acquire()
        for session in self._sessions.values():
            session.lock.acquire()
            if is_agent_alive:
                session.close_period()
                session.save(session.checkpoint())
        self._evidence.close(EVIDENCE_AT_CLOSE_S)

    def answer(self, fetch: FetchPictures) -> tuple[PipelineMessage, bytes]:
        """Answer a request for a snapshot, kept frames or evidence."""
        if isinstance(fetch.request, Collect):
            return self._export.collect(fetch.workload, fetch.request)
        if isinstance(fetch.request, FetchEvidence):
            return self._export.evidence(fetch.workload, fetch.request)
        sessions = self._sessions.copy()
        source = find_source((one.source for one in sessions.values()), fetch.workload, fetch.request.source)
        session = sessions[key_of(source)]
        report = next(each for each in self._reports() if (each.workload, each.name) == key_of(session.source))
        why = f"{report.state}: {report.reason}" if report.reason else report.state
        if session.latest is None:
            raise Unreachable(f'"{fetch.workload}" has seen no frame of "{report.name}" yet, which is {why}')
        frame, results = session.latest
        stale, age_s = "", time.monotonic() - frame.uptime_s
        if report.state not in (SourceState.RUNNING, SourceState.DEGRADED) or age_s > CURRENT_FOR_S:
            stale = f"this frame is {age_s:.0f} s old, and the source is {why}"
        return self._export.snapshot(frame, results, session.source.settings if fetch.request.annotate else None, stale)

    def _connect_companions(self, wanted: Configure) -> None:
        """Give the first camera of each model its further ones. A file that stays is read on where it was."""
        for root, (dispatcher, _) in self._dispatchers.items():
            companions: dict[SourceSession, Companion] = {}
            for key in (key for key, first in self._plan.companions.items() if first == root):
                session = self._sessions[key]
                live = self._dispatchers[key][0].history if key in self._dispatchers else None
                companions[session] = live or dispatcher.companions.get(session) or FileCompanion(session.source.url)
            dispatcher.models, dispatcher.companions = wanted.models, companions

    def _connect_main_streams(self) -> None:
        """Hold the main stream of each camera whose sub-stream the model sees, if its events are to have evidence."""
        before, self._main_streams = self._main_streams, {}
        for dispatcher, _ in self._dispatchers.values():
            source, capture = dispatcher.root.source, None
            if sub_stream_url(source) and any(session.evidence for session in dispatcher.chain):
                camera = _main_camera_of(source)
                if (capture := self._main_streams.get(camera) or before.pop(camera, None)) is None:
                    capture = MainStreamCapture(*camera)
                    capture.start()
                self._main_streams[camera] = capture
            dispatcher.main_stream = capture.stream if capture else None
        for capture in before.values():
            capture.stop()

    def _client_of(self, workload: str) -> ModelClient:
        return self._clients.get(workload) or self._clients.setdefault(workload, ModelClient(workload, self._agent))

    def _session_of(self, source: Source) -> SourceSession:
        session = self._sessions.get(key_of(source))
        if session and session.source.url == source.url:
            session.source = source
            return session
        if session:
            session.close_period()
            session.save(session.checkpoint())
        name = f"{source.workload}+{source.name}"
        path, spooled = self._scenes / f"{name}.json", self._spooled.pop(name, "")
        return SourceSession(source, path, self._agent.notify, self._evidence, spooled)

    def _new_dispatcher(
        self, chain: Chain, cameras: dict[_Camera, Capture], render_node: str | None
    ) -> tuple[FrameDispatcher, Capture]:
        capture = Capture(*_camera_of(chain), render_node, partial(self._decoding.turn, Usage()))
        is_companion = key_of(next(iter(chain)).source) in self._plan.companions
        if _is_live(chain):
            capture = cameras.setdefault(capture.camera, capture)
        background = BackgroundJobs(self._agent, self._store)
        return FrameDispatcher(chain, self._client_of, background, self._rings, is_companion=is_companion), capture

    def _reports(self) -> tuple[SourceReport, ...]:
        with self._lock:
            feeds = {session: feed for feed in self._dispatchers.values() for session in feed[0].chain}
            reports = []
            for key, session in self._sessions.items():
                # A file that goes in beside another has no capture of its own, and fares as that one does.
                like = self._sessions[self._plan.companions.get(key, key)] if session not in feeds else session
                report = self._report(like, *feeds.get(like, ()))
                if like is not session:
                    report = replace(report, name=key[1], url=redact_url(session.source.url), size=None, decoder="")
                reports.append(report)
            return tuple(reports)

    def _report(
        self, session: SourceSession, dispatcher: FrameDispatcher | None = None, capture: Capture | None = None
    ) -> SourceReport:
        state, reason = capture.status if capture else self._plan.idle[key_of(session.source)]
        if state is SourceState.ENDED and not session.is_end_saved:
            state = SourceState.RUNNING
        is_model_failing = False
        if state is SourceState.RUNNING and session.last_error and not session.ended:
            assert dispatcher
            state, reason, is_model_failing = SourceState.DOWN, session.last_error, not dispatcher.lacks_companion
        elif state in (SourceState.RUNNING, SourceState.ENDED):
            assert dispatcher
            fault, overload = dispatcher.root.health.fault, dispatcher.overload
            doubts = fault and REASONS[fault], session.count_warning
            notes = session.failures, reason, session.privacy_warning, self._evidence_warning(dispatcher)
            reason = "; ".join(filter(None, (overload.reason, *doubts, *notes)))
            if state is SourceState.RUNNING and (any(doubts) or overload.harms_counts):
                state = SourceState.DEGRADED
        return SourceReport(
            name=session.source.name,
            workload=session.source.workload,
            url=redact_url(session.source.url),
            state=state.value,
            reason=reason[:MAX_REASON_CHARACTERS],
            size=capture.size if capture else None,
            decoder=capture.decoder if capture else "",
            fps=capture.meter.fps if capture else None,
            decode_ms=capture.meter.decode_ms if capture else None,
            is_model_failing=is_model_failing,
        )

    def _evidence_warning(self, dispatcher: FrameDispatcher) -> str:
        main = self._main_streams.get(_main_camera_of(dispatcher.root.source)) if dispatcher.main_stream else None
        if main is None or main.status[0] is not SourceState.DOWN:
            return ""
        return f"its evidence is of the sub-stream, since the main stream is down: {main.status[1]}"


def _camera_of(chain: Chain) -> _Camera:
    source = next(iter(chain)).source
    url, certificate = _main_camera_of(source)
    return sub_stream_url(source) or url, certificate


def _main_camera_of(source: Source) -> _Camera:
    return source.url, source.settings.certificate if is_encrypted(source.url) else None


def _is_live(chain: Chain) -> bool:
    return kind_of(next(iter(chain)).source.url) is not SourceKind.PATH
