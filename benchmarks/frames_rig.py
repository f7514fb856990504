"""A real agent that watches a video file, for the benchmarks of frames."""

import json
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import av
import psutil
from fleet_rig import DEVICE, Rig

from edgeward import SettingsChange
from edgeward_sim.fleet.processes import wait_until


def encode(original: Path, target: Path, size: tuple[int, int], count: int) -> Path:
    """Scaled and looped, as H.264 at the encoder's usual quality."""
    with av.open(str(original)) as container:
        frames = [frame.reformat(*size, "yuv420p") for frame in islice(container.decode(video=0), count)]
    with av.open(str(target), "w") as container:
        stream = container.add_stream("libx264", rate=25, options={"preset": "veryfast"})
        stream.width, stream.height = size
        for number, frame in enumerate(islice(cycle(frames), count)):
            frame.pts, frame.time_base, frame.pict_type = number, Fraction(1, 25), 0
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return target


def follow(rig: Rig, workload: str, video: Path | str, settings: SettingsChange) -> Iterator[dict[str, Any]]:
    """Adds the video as a source, and takes it away again when the iterator is closed."""
    rig.client.sources.add(DEVICE, workload, video, settings=settings)
    try:
        path = rig.folder / "state" / "watch.json"
        channel = json.loads(wait_until(lambda: path.exists() and path.read_text(), "the local channel"))
        with socket.create_connection((channel["host"], channel["port"]), 60) as connection:
            connection.sendall(json.dumps({"token": channel["token"], "workload": workload}).encode() + b"\n")
            yield from (json.loads(line) for line in connection.makefile("rb") if line.strip())
    finally:
        rig.client.sources.remove(DEVICE, workload)
        wait_until(lambda: "pipeline" not in processes(rig), "the pipeline to end")


def cpu_s(pid: int) -> float:
    """Return a process's CPU time by the clock of Linux's clock_getcpuclockid, since psutil's has steps of 10 ms."""
    return time.clock_gettime(~pid << 3 | 2)


def processes(rig: Rig) -> dict[str, psutil.Process]:
    """Of a device with one workload."""
    agent = psutil.Process(rig.agent.pid)
    found = {"supervisor": agent}
    for child in agent.children():
        with suppress(psutil.Error, IndexError):
            found[child.cmdline()[2].rpartition(".")[2]] = child
    return found
