"""What live cameras cost, against the bare loop and the fastest peers on the same streams at the same time.

    python benchmarks/live_cameras.py PEOPLE.mp4 ROAD.avi MODEL.onnx [--peers PYTHON] [--only PART]... [--keep FOLDER]

PEOPLE is Intel's one-by-one-person-detection.mp4, ROAD is dataset/video03.avi of BGSLibrary, MODEL is YOLOX-nano, and
mediamtx must be installed. The footage is 1080p H.264 at 25 frames a second with a key frame every two seconds;
`--keep` saves encoding it again. PYTHON is of an environment with openvino, av, ultralytics, onnx, onnxslim and
onnxruntime.

The bare loop decodes every frame and infers five times a second. Edgeward's cost is the CPU time of a whole device:
supervisor, pipeline and worker, with `--max-fps 5 --motion 1%`. Targets: 8 times cheaper than the bare loop in the
empty room, 3 times at the door and 1.5 times on the road after `source tune`; cheaper than each peer; the counts of an
ungated run; each crossing reported within 1 s; and linear cost up to 32 cameras, at under 25 MB each. It needs Linux.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from pathlib import Path

import live_cameras_footage as footage
from fleet_rig import DEVICE, Rig
from frames_rig import follow
from live_cameras_footage import DOOR, GROUP, RATE, ROAD, ROAD_PARTS, VEHICLES, Streams
from live_cameras_rig import (
    MAX_FPS,
    MOTION,
    PEERS,
    WORKLOAD,
    Camera,
    Contenders,
    Cost,
    Peer,
    Watcher,
    costs_during,
    counts_in,
    has_package,
    rtsp_server,
    runtime_of,
    serving,
    verdict,
    warm_up,
)
from live_cameras_scale import overload, scale
from msgspec.structs import replace

from edgeward import SettingsChange
from edgeward_sim.fleet.processes import wait_until

PARTS = "empty", "door", "road", "ultralytics", "scale", "overload"
TARGETS, MAX_DELAY_S = {"empty": 8, "door": 3, "road": 1.5}, 1.0
EMPTY_S, ULTRALYTICS_S = 16, 10
GATED = SettingsChange(max_fps=MAX_FPS, motion=MOTION)
AT_DOOR, ON_ROAD = replace(GATED, labels=("person",), lines=(DOOR,)), replace(GATED, labels=VEHICLES, lines=(ROAD,))
TUNED = "max_fps", "motion", "detect_every", "sub_stream"
OURS, BARE = "Edgeward", "the bare loop"


class Run:
    """One run's server, footage and two devices. Each scene returns whether each of its targets was met."""

    def __init__(self, options: argparse.Namespace, running: ExitStack) -> None:
        self._options, self._running = options, running
        scratch = Path(running.enter_context(tempfile.TemporaryDirectory()))
        self._folder = options.keep or scratch
        self._folder.mkdir(parents=True, exist_ok=True)
        self.server = running.enter_context(rtsp_server(scratch))

    @cached_property
    def device(self) -> Rig:
        rig = self._running.enter_context(serving(self._options.model))
        print(f"Edgeward serves {self._options.model.name} with {runtime_of(rig)}")
        return rig

    @cached_property
    def second_device(self) -> Rig:
        return self._running.enter_context(serving(self._options.model))

    @cached_property
    def _has_openvino(self) -> bool:
        return has_package(self._options.peers, "openvino")

    def footage(self, part: str) -> Streams:
        if part in footage.ROOM_PARTS_S:
            return footage.room(self._options.people, self._folder, part)
        return footage.road(self._options.road, self._folder, part)

    def room(self, *, is_empty_wanted: bool, is_door_wanted: bool) -> list[bool]:
        """Measure the empty room, and then its door, which a second device counts without a gate."""
        empty, door, met = self.footage("empty"), self.footage("door"), []
        with Camera(self.server, "room", empty) as camera, ExitStack() as running:
            ours = running.enter_context(Watcher(self.device, camera.url, AT_DOOR))
            if is_door_wanted:
                ungated = running.enter_context(Watcher(self.second_device, camera.url, replace(AT_DOOR, motion=None)))
                wait_until(lambda: ungated.frames, "the second device")
            contenders = {OURS: ours, **running.enter_context(self._peers(camera.url))}
            warm_up(contenders)
            if is_empty_wanted:
                print("an empty room")
                met += _judge("empty", costs_during(lambda: time.sleep(EMPTY_S), contenders))
            if is_door_wanted:
                print("a door with visitors")
                camera.play(door)
                met += _judge("door", costs_during(camera.ended.wait, contenders))
                _wait_for_last_tracks(ours, ungated)
                met += _judge_counts(ours, 0, ungated.crossings_since(0)[0], "without the gate")
        return met

    def road(self) -> list[bool]:
        """Tune on one part of the road, and measure on another, which a second device counts in every frame."""
        empty, road = self.footage("road-empty"), self.footage("road")
        with Camera(self.server, "road", empty) as camera, ExitStack() as running:
            ours = running.enter_context(Watcher(self.device, camera.url, ON_ROAD))
            with ThreadPoolExecutor() as pool:
                counting = pool.submit(_count_every_frame, self.second_device, road[0])
                tuned = self._tune(camera, ours)
            watchers = {OURS: ours}
            if tuned.sub_stream:
                on_main = Watcher(self.second_device, camera.url, replace(tuned, sub_stream=None))
                watchers["Edgeward without the sub-stream"] = running.enter_context(on_main)
            peers = running.enter_context(self._peers(camera.url, camera.sub_url if tuned.sub_stream else None))
            warm_up(watchers | peers)
            starts = {one: len(one.frames) - 1 for one in watchers.values()}
            camera.play(road)
            costs = costs_during(camera.ended.wait, watchers | peers)
            _wait_for_last_tracks(*starts)
            met = _judge("road", {name: costs[name] for name in (OURS, *peers)})
            met += _judge_counts(ours, starts.pop(ours), counting.result(), "in every frame of the main stream")
            for one, start in starts.items():
                ratio = costs[BARE].ms / costs["Edgeward without the sub-stream"].ms
                print(f"  without the sub-stream: {ratio:.1f} times cheaper, and {one.crossings_since(start)[0]}")
        return met

    def ultralytics(self) -> list[bool]:
        """Give both sides Ultralytics' model, on the empty room and on the road.

        Untrained weights find nothing, which would leave a gate with no object to follow. So with those Edgeward has
        no gate on the road, and infers as many frames as its peer.
        """
        python, weights, met = self._options.peers, self._options.weights, []
        if not (self._has_openvino and has_package(python, "ultralytics")):
            return met
        is_trained, folder = not weights.endswith(".yaml"), self._folder / Path(weights).name.replace(".", "-")
        if not (folder / "model.onnx").exists():
            folder.mkdir(exist_ok=True)
            subprocess.run([python, PEERS, "export", weights, folder], check=True)
        road = self.footage("road")[:1]
        with serving(folder / "model.onnx") as rig, Camera(self.server, "both", self.footage("empty")) as camera:
            print(f"{Path(weights).stem}{'' if is_trained else ', untrained,'} on both sides, with {runtime_of(rig)}")
            with (
                Watcher(rig, camera.url, AT_DOOR) as ours,
                Peer(python, "ultralytics", folder / "model_openvino_model", camera.url) as peer,
            ):
                contenders = {OURS: ours, "Ultralytics": peer}
                warm_up(contenders)
                print("an empty room")
                met += _judge(None, costs_during(lambda: time.sleep(ULTRALYTICS_S), contenders))
                print(f"a busy road, not tuned{'' if is_trained else ', and with no gate'}")
                change = replace(ON_ROAD, motion=MOTION if is_trained else None, unset=("lines", "motion"))
                rig.client.sources.set(DEVICE, WORKLOAD, settings=change)
                camera.play(road)
                time.sleep(GROUP / RATE)
                costs = costs_during(lambda: time.sleep(ULTRALYTICS_S), contenders)
                met += _judge(None, costs)
                if not is_trained:
                    met.append(verdict("Edgeward must infer five frames a second", is_met=costs[OURS].keeps_up))
        return met

    def _tune(self, camera: Camera, ours: Watcher) -> SettingsChange:
        """Run `source tune` while the camera shows other vehicles than those counted later, and return its choice."""
        tuning, (first, last) = self.footage("road-tuning"), ROAD_PARTS["road-tuning"]
        wait_until(lambda: ours.frames, "the first frame")
        camera.play(tuning)
        sources, path = self.device.client.sources, "/" + camera.sub_url.rpartition("/")[2]
        best = sources.tune(DEVICE, WORKLOAD, seconds=(last - first) / RATE, sub_stream=path, apply=True).best
        assert best, "`source tune` saw too few crossings"
        chosen = {name: getattr(best.settings, name) for name in TUNED}
        chosen["sub_stream"] = path if best.settings.sub_stream else None
        print("a busy road, after `source tune` chose " + ", ".join(f"{name} {to}" for name, to in chosen.items()))
        return replace(ON_ROAD, **chosen)

    @contextmanager
    def _peers(self, url: str, sub_url: str | None = None) -> Iterator[Contenders]:
        loops = {BARE: (sys.executable, "bare", url)}
        if self._has_openvino:
            loops["the OpenVINO loop"] = self._options.peers, "openvino", url
            if sub_url:
                loops["the OpenVINO loop on the sub-stream"] = self._options.peers, "openvino", sub_url
        with ExitStack() as running:
            yield {
                name: running.enter_context(Peer(python, loop, self._options.model, stream))
                for name, (python, loop, stream) in loops.items()
            }


def _judge(scene: str | None, costs: dict[str, Cost]) -> list[bool]:
    """Hold Edgeward's cost against the scene's target for the bare loop, and against each peer's."""
    met = []
    for name in list(costs)[1:]:
        ratio, target = costs[name].ms / costs[OURS].ms, TARGETS[scene] if name == BARE else 1
        met.append(verdict(f"{ratio:.2f} times cheaper than {name} (target {target})", is_met=ratio >= target))
    return met


def _judge_counts(ours: Watcher, start: int, expected: tuple[int, int], how: str) -> list[bool]:
    counts, delay_s = ours.crossings_since(start)
    return [
        verdict(f"forward and backward: {counts}, and {expected} {how}", is_met=counts == expected != (0, 0)),
        verdict(f"the slowest was reported after {delay_s:.2f} s (target 1)", is_met=delay_s <= MAX_DELAY_S),
    ]


def _wait_for_last_tracks(*watchers: Watcher) -> None:
    """A track that ends just beyond the line counts only once it is lost."""
    ended = time.time()
    wait_until(lambda: all(one.frames[-1]["time"] > ended + 1.5 for one in watchers), "the last tracks to end")


def _count_every_frame(rig: Rig, road: Path) -> tuple[int, int]:
    first, last = ROAD_PARTS["road"]
    with closing(follow(rig, WORKLOAD, road, replace(ON_ROAD, max_fps=None, motion=None))) as frames:
        return counts_in(next(frame for frame in frames if frame["frame"] == GROUP + last - first - 1))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("people", "road", "model"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--peers", type=Path, metavar="PYTHON")
    parser.add_argument("--weights", default="yolo26n.yaml", help="Ultralytics' .pt file, or an untrained .yaml")
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    options, met = parser.parse_args(), []
    wanted = set(options.only or PARTS)
    with ExitStack() as running:
        run = Run(options, running)
        steps: dict[tuple[str, ...], Callable[[], list[bool]]] = {
            ("empty", "door"): lambda: run.room(is_empty_wanted="empty" in wanted, is_door_wanted="door" in wanted),
            ("road",): run.road,
            ("ultralytics",): run.ultralytics,
            ("scale",): lambda: scale(run.device, run.server, run.footage("empty")),
            ("overload",): lambda: overload(run.device, run.server, run.footage("road")),
        }
        for parts, step in steps.items():
            met += step() if wanted.intersection(parts) else []
    print(f"{sum(met)} of {len(met)} targets were met")
    return not (met and all(met))


if __name__ == "__main__":
    sys.exit(main())
