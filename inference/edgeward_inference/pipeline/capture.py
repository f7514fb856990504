"""The thread that decodes a camera, file or folder and reopens it when it fails."""

import threading
import time
from collections.abc import Generator
from contextlib import closing, nullcontext
from pathlib import Path

from edgeward_inference.pipeline.dispatcher import FrameDispatcher
from edgeward_inference.pipeline.playlist import Playlist
from edgeward_inference.pipeline.rate_cap import RateCap
from edgeward_inference.pipeline.source_session import NumberedFrame
from edgeward_inference.sources.decoder import GpuFailed, Turn
from edgeward_inference.sources.frames import DamagedFrame, Frame, is_picture, read_picture
from edgeward_inference.sources.main_stream import MainStream
from edgeward_inference.sources.stream_meter import StreamMeter
from edgeward_inference.sources.video import read_video
from edgeward_inference.tasks.pictures import PICTURE_SUFFIXES
from edgeward_protocol.errors import BadInput, EdgewardError, Unauthenticated
from edgeward_protocol.mqtt.sources import SourceState
from edgeward_protocol.source_urls import SourceKind, kind_of, path_of
from edgeward_system.backoff import backoff_s
from edgeward_system.resources import return_freed_memory, usable_cores

LONGEST_WAIT_S = 10.0
REFUSED_WAIT_S = 300.0
"""Many cameras lock an account after a few wrong passwords in a row."""
STEADY_S = 10.0
IDLE_S = 0.5
MAX_DECODER_THREADS = 4


class Capture:
    """Decodes one URL. A camera has any number of dispatchers; a file has one, which sets its pace.

    For a camera it is also the `MotionWatcher`, which speaks for all the dispatchers.
    """

    def __init__(self, url: str, certificate: str | None, render_node: str | None, turn: Turn = nullcontext) -> None:
        self._url, self._render_node, self._turn = url, render_node, turn
        self.camera = url, certificate
        """Sources share a connection only if they trust the same."""
        self.is_live = kind_of(url) is not SourceKind.PATH
        self.dispatchers: tuple[FrameDispatcher, ...] = ()
        self.status = SourceState.CONNECTING, ""
        self.size: tuple[int, int] | None = None
        self.decoder, self.meter = "", StreamMeter()
        self._caps: dict[float | None, RateCap] = {}
        """Sources with the same `max_fps` get the same frames, and so can share the work on them."""
        self._number = 0
        """Of a camera's next frame, or of the first frame in this pass through a file."""
        self._playlist: Playlist | None = None
        self._stop = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name="capture", daemon=True).start()

    def stop(self) -> None:
        self._stop.set()

    def still_share(self) -> float:
        """Return the least share of the picture whose change matters to a source, or 0 if one needs every frame."""
        return 0 if self._stop.is_set() else min((one.still_share for one in self.dispatchers), default=0)

    def has_changed(self, frame: Frame) -> bool:
        return any(one.gate.has_changed(frame, one.root.source.settings, one.activity) for one in self.dispatchers)

    def changes(self) -> int:
        return max((one.gate.changes for one in self.dispatchers), default=0)

    def count_still(self, frames: int) -> None:
        self._number += frames
        self._count("still", frames)

    def _run(self) -> None:
        failures = 0
        while not self._stop.is_set():
            started, first_s, longest_s = time.monotonic(), 0.25, LONGEST_WAIT_S
            try:
                self._read_camera() if self.is_live else self._play_file(self.dispatchers[0])
                continue
            except EdgewardError as error:
                reason = str(error)
                if isinstance(error, GpuFailed):
                    self._render_node = None
                if isinstance(error, Unauthenticated):
                    first_s, longest_s = LONGEST_WAIT_S, REFUSED_WAIT_S
            except Exception as error:  # its text may hold the URL
                reason = f"cannot read it: {getattr(error, 'strerror', None) or type(error).__name__}"
            for dispatcher in self.dispatchers:
                dispatcher.note_blindness()
                dispatcher.restart_state()
            self.meter.restart()
            if self.status[0] is SourceState.RUNNING:
                self._count("reconnects")
            was_steady = self.status[0] is SourceState.RUNNING and time.monotonic() - started > STEADY_S
            self.status, failures = (SourceState.DOWN, reason), 0 if was_steady else failures + 1
            self._stop.wait(backoff_s(failures, first_s=first_s, longest_s=longest_s))
        return_freed_memory()

    def _read_camera(self) -> None:
        with closing(self._read_video()) as frames:
            for frame in frames:
                if self._stop.is_set():
                    return
                if isinstance(frame, Frame):
                    self._distribute(NumberedFrame(frame, self._number), "")
                else:
                    self._count("errors" if frame else "dropped")
                self._number += 1

    def _play_file(self, dispatcher: FrameDispatcher) -> None:
        """Play one pass through a file, from the first frame that some session has not had."""
        note = ""
        if all(session.ended for session in dispatcher.chain):
            note = self.status[1] if self.status[0] is not SourceState.DOWN else ""
            if dispatcher.root.source.settings.loop:
                self._rewind(dispatcher)
                note = ""
            elif not self._has_new_pictures(dispatcher):
                self.status = SourceState.ENDED, note
                self._stop.wait(IDLE_S)
                return
        dispatcher.queue.wait_until_done()
        start, end = min(session.place for session in dispatcher.chain), 0
        has_good_frame = start > 0 and self._pictures(dispatcher) is not None
        with closing(self._read_path(dispatcher, start)) as frames:
            for place, frame in frames:
                if self._stop.is_set():
                    return
                if isinstance(frame, DamagedFrame):
                    note = frame.reason
                    if place >= start:
                        self._count("errors")
                elif frame and place >= start:
                    note = note or (f"frame {place} is damaged, and was patched up" if frame.is_patched else "")
                    self._distribute(NumberedFrame(frame, self._number + place, place), note)
                has_good_frame, end = has_good_frame or isinstance(frame, Frame), place + 1
        if not has_good_frame:
            raise BadInput(f"it holds no frame that can be read{note and ': '}{note}")
        dispatcher.queue.wait_until_done() if dispatcher.root.source.settings.loop else dispatcher.drain()
        if not dispatcher.queue.closed.is_set():
            self.status = SourceState.RUNNING, note
            for session in dispatcher.chain:
                with session.lock:
                    session.place, session.ended = max(session.place, end), True

    def _rewind(self, dispatcher: FrameDispatcher) -> None:
        self._number += dispatcher.root.place
        for session in dispatcher.chain:
            session.rewind()
        if playlist := self._pictures(dispatcher):
            playlist.restart()

    def _pictures(self, dispatcher: FrameDispatcher) -> Playlist | None:
        """Return the playlist of a folder or a picture, and None for anything else."""
        path = Path(path_of(self._url))
        if not (path.is_dir() or is_picture(path)):
            return None
        self._playlist = self._playlist or Playlist(path, dispatcher.root.playlist_path)
        return self._playlist

    def _has_new_pictures(self, dispatcher: FrameDispatcher) -> bool:
        if not (playlist := self._pictures(dispatcher)) or not playlist.is_scan_due:
            return False
        playlist.scan(save=True)
        if max(playlist.files, default=-1) < dispatcher.root.place:
            return False
        self.status = SourceState.RUNNING, self.status[1]
        for session in dispatcher.chain:
            session.ended = False
        return True

    def _read_path(
        self, dispatcher: FrameDispatcher, start: int
    ) -> Generator[tuple[int, Frame | DamagedFrame | None], None, None]:
        """Yield frames with their places. A video must be decoded from its beginning, but pictures begin at `start`."""
        if playlist := self._pictures(dispatcher):
            if playlist.is_scan_due or not start:
                playlist.scan(save=dispatcher.root.plays_once)
            if not (playlist.files or start):
                raise BadInput(f"the folder holds no picture: its files must end in {', '.join(PICTURE_SUFFIXES)}")
            yield from ((place, read_picture(file)) for place, file in playlist.files.items() if place >= start)
        elif Path(path_of(self._url)).is_file():
            with closing(self._read_video()) as frames:
                yield from enumerate(frames)
        else:
            raise BadInput("there is no such file or folder on the device")

    def _read_video(self) -> Generator[Frame | DamagedFrame | None, None, None]:
        def wants_clips() -> bool:
            return any(session.evidence == "clip" for dispatcher in self.dispatchers for session in dispatcher.chain)

        url, certificate = self.camera
        return read_video(
            url,
            self._render_node,
            threads=_decoder_threads(),
            certificate=certificate,
            wants_clips=wants_clips,
            watcher=self if self.is_live else None,
            meter=self.meter if self.is_live else None,
            turn=self._turn if self.is_live else nullcontext,
        )

    def _distribute(self, item: NumberedFrame, note: str) -> None:
        if self.status[0] is not SourceState.RUNNING or item.frame.file is None:
            # The sizes of pictures would make a new report of each.
            self.size = item.frame.size
        self.status, self.decoder = (SourceState.RUNNING, note), item.frame.decoder
        if item.frame.is_patched:
            self._count("errors")
        fed = [(dispatcher, dispatcher.root.source.settings) for dispatcher in self.dispatchers]
        self._caps = {its.max_fps: self._caps.get(its.max_fps) or RateCap() for _, its in fed}
        due = {fps: cap.admits(fps, item.time_s, item.frame.pause_s) for fps, cap in self._caps.items()}
        for dispatcher, settings in fed:
            dispatcher.put(item, is_due=due[settings.max_fps])
            dispatcher.root.health.observe(item.frame, settings, item.frame.uptime_s)

    def _count(self, what: str, amount: int = 1) -> None:
        for dispatcher in self.dispatchers:
            dispatcher.count(what, amount)


class MainStreamCapture(Capture):
    """Stays connected to a camera's main stream for the sake of evidence, and decodes none of it."""

    def __init__(self, url: str, certificate: str | None) -> None:
        super().__init__(url, certificate, None)
        self.stream = MainStream()

    def _read_camera(self) -> None:
        with closing(self.stream.record(*self.camera)) as packets:
            for _ in packets:
                if self._stop.is_set():
                    return
                self.status = SourceState.RUNNING, ""


def _decoder_threads() -> int:
    return max(1, min(MAX_DECODER_THREADS, usable_cores() // 2))
