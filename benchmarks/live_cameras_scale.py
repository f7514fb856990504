"""What 1 to 32 cameras cost one device, and how it shares its time between more busy cameras than it can carry."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from fleet_rig import DEVICE, Rig
from frames_rig import cpu_s, processes
from live_cameras_footage import DOOR, GROUP, RATE, ROAD, VEHICLES, Streams
from live_cameras_rig import MAX_FPS, MOTION, WARM_UP_S, WORKLOAD, Camera, RtspServer, verdict

from edgeward import SettingsChange
from edgeward_protocol.api.devices import DeviceChange
from edgeward_protocol.api.sources import SourceStatus
from edgeward_sim.fleet.processes import wait_until
from edgeward_system.resources import usable_cores

COUNTS, START_S, MEASURE_S = (1, 2, 4, 8, 16, 32), 24, 6
"""Cameras that start together are more than the device can decode in full, so they take longer to learn their scene."""
MAX_MB, MAX_BEND = 25, 0.25
"""For each further camera; and how far a cost may lie from the straight line through the first and the last."""
BUSY_CAMERAS_PER_CORE, OVERLOAD_S, MIN_FAIRNESS = (5, 10), 12, 0.75
"""Fairness is the slowest camera's frames over the fastest's."""
SAMPLE_S = 2
"""Between two samples of telemetry, so that those of a measurement cover just its time."""
PHASES = 8
"""Real cameras do not send their key frames at the same moment."""


@dataclass(frozen=True)
class Load:
    """What a whole device takes."""

    ms: float
    """Of CPU for each second."""
    pss_mb: float


@contextmanager
def _cameras(rig: Rig, server: RtspServer, name: str, footage: Streams, count: int) -> Iterator[list[str]]:
    """Yield URLs that each make a connection of their own, and remove the device's sources afterwards."""
    rig.client.change_devices(DeviceChange(selector=DEVICE, telemetry_s=SAMPLE_S))
    with ExitStack() as running:
        cameras = []
        for number in range(PHASES):
            cameras.append(running.enter_context(Camera(server, f"{name}-{number}", footage[:1])))
            time.sleep(GROUP / RATE / PHASES)
        yield [f"{cameras[number % PHASES].url}?copy={number}" for number in range(count)]
        rig.client.sources.remove(DEVICE, WORKLOAD)
        wait_until(lambda: "pipeline" not in processes(rig), "the pipeline to end")


def _keep_only(rig: Rig, urls: Sequence[str], settings: SettingsChange) -> None:
    def are_running() -> bool:
        return all(one.state in ("running", "degraded") for one in rig.client.sources.list(DEVICE))

    present = len(rig.client.sources.list(DEVICE))
    for number in range(present, len(urls)):
        rig.client.sources.add(DEVICE, WORKLOAD, urls[number], name=f"camera-{number}", settings=settings)
    for number in range(len(urls), present):
        rig.client.sources.remove(DEVICE, WORKLOAD, f"camera-{number}")
    wait_until(are_running, "the cameras")


def _load(rig: Rig, seconds: float) -> Load:
    """Measure CPU time, and the greatest of each second's memory."""
    running, memory = processes(rig).values(), []
    before, started = sum(cpu_s(one.pid) for one in running), time.monotonic()
    for second in range(1, round(seconds) + 1):
        memory.append(sum(one.memory_full_info().pss for one in running))
        time.sleep(max(0, started + second - time.monotonic()))
    spent = sum(cpu_s(one.pid) for one in running) - before
    return Load(spent * 1000 / (time.monotonic() - started), max(memory) / 1e6)


def _recent(rig: Rig, seconds: float) -> list[SourceStatus]:
    found = rig.client.sources.list(DEVICE, seconds=seconds)
    assert all(one.recent for one in found), "the device has sent no sample"
    return found


def scale(rig: Rig, server: RtspServer, empty: Streams) -> list[bool]:
    """Measure cameras on the empty room, which is the only scene of which two cores carry 32.

    After the first, the rest start at once, as after a reboot. They are then taken away, which needs no new warm-up.
    """
    print("cameras on the empty room, each with its own connection")
    settings, loads = SettingsChange(labels=("person",), lines=(DOOR,), max_fps=MAX_FPS, motion=MOTION), {}
    with _cameras(rig, server, "room", empty, COUNTS[-1]) as urls:
        for count in (COUNTS[0], *COUNTS[:0:-1]):
            is_growing = count > max(loads, default=0)
            _keep_only(rig, urls[:count], settings)
            time.sleep(1 if not is_growing else START_S if loads else WARM_UP_S)
            loads[count] = _load(rig, MEASURE_S)
            if count == COUNTS[-1]:
                found = _recent(rig, MEASURE_S)
    for count, load in sorted(loads.items()):
        print(f"  {count:2}: {load.ms:6.1f} ms of CPU a second, {load.ms / count:4.1f} each; {load.pss_mb:.0f} MB")
    first, last = COUNTS[0], COUNTS[-1]
    each_ms = (loads[last].ms - loads[first].ms) / (last - first)
    bend = max(abs(load.ms / (loads[first].ms + (count - first) * each_ms) - 1) for count, load in loads.items())
    each_mb, dropped = (loads[last].pss_mb - loads[first].pss_mb) / (last - first), sum(_counts(found, "dropped"))
    return [
        verdict(
            f"a further camera takes {each_ms:.1f} ms, and all are within {bend:.0%} of that line",
            is_met=bend <= MAX_BEND,
        ),
        verdict(f"a further camera takes {each_mb:.1f} MB (target {MAX_MB})", is_met=each_mb < MAX_MB),
        verdict(f"{dropped} frames were dropped with {last} cameras", is_met=not dropped),
    ]


def overload(rig: Rig, server: RtspServer, road: Streams) -> list[bool]:
    """Give a device more of the busy road's main streams than it can carry."""
    counts, met = [each * usable_cores() for each in BUSY_CAMERAS_PER_CORE], []
    settings = SettingsChange(labels=VEHICLES, lines=(ROAD,), max_fps=MAX_FPS, motion=MOTION)
    with _cameras(rig, server, "busy", road, counts[-1]) as urls:
        _keep_only(rig, urls[:1], settings)
        alone = _load(rig, 3)
        for count in counts:
            print(f"{count} cameras on the busy road, not tuned")
            _keep_only(rig, urls[:count], settings)
            time.sleep(WARM_UP_S)
            met += _judge_overload(alone, _load(rig, OVERLOAD_S), _recent(rig, OVERLOAD_S))
    return met


def _judge_overload(alone: Load, load: Load, found: Sequence[SourceStatus]) -> list[bool]:
    count = len(found)
    rates = [frames / OVERLOAD_S for frames in _counts(found, "frames")]
    shares = {what: sum(_counts(found, what)) / count / OVERLOAD_S for what in ("dropped", "skipped", "still")}
    each_mb, telling = (load.pss_mb - alone.pss_mb) / (count - 1), sum("overloaded" in one.reason for one in found)
    print(f"  {load.ms:.0f} ms of CPU a second, and {load.pss_mb:.0f} MB")
    return [
        verdict(
            f"each camera gets {min(rates):.1f} to {max(rates):.1f} frames a second",
            is_met=min(rates) >= MIN_FAIRNESS * max(rates),
        ),
        verdict(
            "of each camera's second: " + ", ".join(f"{rate:.1f} {what}" for what, rate in shares.items()),
            is_met=shares["dropped"] > 0 and shares["skipped"] > 0,
        ),
        verdict(f"{telling} of {count} report the overload", is_met=telling == count),
        verdict(f"a further camera takes {each_mb:.1f} MB (target {MAX_MB})", is_met=each_mb < MAX_MB),
    ]


def _counts(sources: Sequence[SourceStatus], what: str) -> list[int]:
    return [getattr(one.recent, what) for one in sources]
