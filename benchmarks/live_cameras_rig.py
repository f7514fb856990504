"""Cameras that play footage to an RTSP server, the devices and peers that watch them, and their CPU time."""

import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import av
from fleet_rig import DEVICE, Rig, one_device
from frames_rig import cpu_s, follow, processes
from live_cameras_footage import GROUP, RATE, Streams

from edgeward import SettingsChange
from edgeward_sim.fleet.processes import wait_until

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.inference.cameras.rtsp import RtspServer

PEERS = Path(__file__).with_name("live_cameras_peers.py")
WORKLOAD, LOGIN = "model", "user:secret"
LABELS = ["person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck"]
LABELS += [f"class {number}" for number in range(len(LABELS), 80)]
MAX_FPS, MOTION = 5, 0.01
WARM_UP_S = 10
"""In which a motion gate learns the sizes of a still scene's packets."""


@contextmanager
def rtsp_server(folder: Path) -> Iterator[RtspServer]:
    server = RtspServer(folder, dict([LOGIN.split(":")]))
    try:
        yield server
    finally:
        server.stop()


@contextmanager
def serving(model: Path) -> Iterator[Rig]:
    """Yield a device that serves a detector of COCO's classes."""
    with one_device() as rig:
        (labels := rig.folder / "labels.txt").write_text("\n".join(LABELS))
        rig.client.deploy(model, to=DEVICE, name=WORKLOAD, task="detect", labels=labels, wait=True)
        yield rig


def runtime_of(rig: Rig) -> str:
    """Return the runtime that autotune chose. An agent with the extra `openvino` has a choice of two."""
    return next(trial.runtime for trial in rig.client.status(WORKLOAD).devices[0].trials if trial.chosen)


def verdict(text: str, *, is_met: bool) -> bool:
    print(f"  {text}{'' if is_met else ': MISSED'}", flush=True)
    return is_met


class _Background(threading.Thread):
    """A thread that runs for as long as a `with` block."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.off = threading.Event()

    def __enter__(self) -> Any:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.off.set()
        self.join(30)


class Camera(_Background):
    """Sends `idle` again and again, without encoding it anew, and `play` puts other footage in between.

    A sub-stream goes in step with the main stream. The first group of pictures of each file is left out, since the
    encoder was still finding its bit rate.
    """

    def __init__(self, server: RtspServer, name: str, idle: Streams) -> None:
        super().__init__()
        self._idle, self._targets = idle, [server.url(path=path) for path in (name, f"{name}-sub")[: len(idle)]]
        self.url, self.sub_url = server.url(LOGIN, name), server.url(LOGIN, f"{name}-sub")
        self._next: deque[Streams] = deque()
        self._began, self.ended = threading.Event(), threading.Event()

    def __enter__(self) -> Any:
        super().__enter__()
        assert self._began.wait(30), "the camera did not start"
        return self

    def play(self, footage: Streams) -> None:
        """Send footage from the next key frame on, and return when it begins. `ended` is set at its end."""
        self._began.clear()
        self.ended.clear()
        self._next.append(footage)
        self._began.wait()

    def run(self) -> None:
        with ExitStack() as connections:
            streams = []
            for url, path in zip(self._targets, self._idle, strict=True):
                output = connections.enter_context(av.open(url, "w", "rtsp", {"rtsp_transport": "tcp"}))
                streams.append(
                    output.add_stream_from_template(connections.enter_context(av.open(str(path))).streams[0])
                )
                output.start_encoding()
            self._began.set()
            started = time.monotonic()
            for number, packets in enumerate(self._packets()):
                if self.off.wait(started + number / RATE - time.monotonic()):
                    return
                for packet, stream in zip(packets, streams, strict=True):
                    packet.stream, packet.time_base, packet.duration = stream, Fraction(1, RATE), 1
                    packet.pts = packet.dts = number
                    stream.container.mux(packet)

    def _packets(self) -> Iterator[tuple[av.Packet, ...]]:
        while True:
            is_idle = not self._next
            if not is_idle:
                self._began.set()
            with ExitStack() as files:
                videos = [
                    files.enter_context(av.open(str(one))) for one in (self._idle if is_idle else self._next.popleft())
                ]
                for packets in islice(zip(*(video.demux(video=0) for video in videos), strict=True), GROUP, None):
                    if not packets[0].size or (is_idle and self._next and packets[0].is_keyframe):
                        break
                    yield packets
            if not is_idle:
                self.ended.set()


class Watcher(_Background):
    """Has a device watch a camera, and collects each frame's results with the time at which they came."""

    def __init__(self, rig: Rig, url: str, settings: SettingsChange) -> None:
        super().__init__()
        self.rig, self._url, self._settings = rig, url, settings
        self.frames: list[dict[str, Any]] = []

    def run(self) -> None:
        with closing(follow(self.rig, WORKLOAD, self._url, self._settings)) as frames:
            for frame in frames:
                self.frames.append(frame | {"received": time.time()})
                if self.off.is_set():
                    return

    @property
    def pids(self) -> dict[str, int]:
        return {name: process.pid for name, process in processes(self.rig).items()}

    @property
    def inferences(self) -> int:
        return sum(not frame.get("reused") for frame in self.frames)

    def crossings_since(self, start: int) -> tuple[tuple[int, int], float]:
        """Return the counts forward and backward from a frame on, and the longest time that one took to be reported.

        That time is from the arrival of the frame that decides a crossing to that of its results.
        """
        frames = self.frames[start:]
        (forward, backward), before = counts_in(frames[-1]), counts_in(frames[0])
        delays = [one["received"] - one["time"] for last, one in pairwise(frames) if one["lines"] != last["lines"]]
        return (forward - before[0], backward - before[1]), max(delays, default=float("inf"))


def counts_in(frame: Mapping[str, Any]) -> tuple[int, int]:
    (line,) = frame["lines"].values()
    return line.get("forward", 0), line.get("backward", 0)


class Peer(_Background):
    """Runs a loop of `live_cameras_peers`, and counts its inferences."""

    def __init__(self, python: Path | str, loop: str, model: Path, url: str) -> None:
        super().__init__()
        self._process = subprocess.Popen([python, PEERS, loop, model, url], stdout=subprocess.PIPE, text=True)
        self.pids, self.inferences, self.description = {"": self._process.pid}, 0, ""

    def run(self) -> None:
        with self._process:
            self.description = self._process.stdout.readline().strip()
            for _ in self._process.stdout:
                self.inferences += 1

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        super().__exit__()


def has_package(python: Path | None, name: str) -> bool:
    """Return whether the peers' interpreter has a package, without importing it, and say so if not."""
    check = f"import importlib.util; assert importlib.util.find_spec('{name}')"
    if python is None or subprocess.run([python, "-c", check], capture_output=True).returncode:
        print(f"{name} is skipped: give --peers an interpreter that has it")
        return False
    return True


Contenders = Mapping[str, Watcher | Peer]


def warm_up(contenders: Contenders) -> None:
    for name, one in contenders.items():
        wait_until(lambda one=one: one.inferences or not one.is_alive(), f"the first frame of {name}")
        assert one.is_alive(), f"{name} has failed"
    time.sleep(WARM_UP_S)


@dataclass(frozen=True)
class Cost:
    """What one contender took for each second."""

    ms_by_process: dict[str, float]
    inferences: float

    @property
    def ms(self) -> float:
        return sum(self.ms_by_process.values())

    @property
    def keeps_up(self) -> bool:
        """Whether it made all the inferences of a run without a gate."""
        return self.inferences >= 0.95 * MAX_FPS


def costs_during(wait: Callable[[], object], contenders: Contenders) -> dict[str, Cost]:
    """Print and return what each contender costs for as long as `wait` takes."""
    pids = {name: one.pids for name, one in contenders.items()}
    before = {pid: cpu_s(pid) for its in pids.values() for pid in its.values()}
    inferences, started = {name: one.inferences for name, one in contenders.items()}, time.monotonic()
    wait()
    seconds, costs = time.monotonic() - started, {}
    for name, one in contenders.items():
        spent = {process: (cpu_s(pid) - before[pid]) * 1000 / seconds for process, pid in pids[name].items()}
        costs[name] = cost = Cost(spent, (one.inferences - inferences[name]) / seconds)
        is_peer = isinstance(one, Peer)
        detail = one.description if is_peer else ", ".join(f"{process} {ms:.1f}" for process, ms in spent.items())
        print(f"  {name:36}{cost.ms:6.1f} ms of CPU and {cost.inferences:.1f} inferences a second ({detail})")
        has_results = cost.inferences if is_peer else one.frames[-1]["received"] > time.time() - 5
        assert has_results, f"{name} gives no results"
        if is_peer and not cost.keeps_up:
            print(f"  {name} fell behind, so its true cost is higher")
    return costs
