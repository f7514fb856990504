"""What a closed-loop step adds to inference on loopback, with a 256x256 RGB frame. The target is under 3 ms."""

import runpy
import time
from pathlib import Path

from fleet_rig import DEVICE, one_device

from edgeward_bench.replay.results import Spread
from edgeward_bench.replaying import closed_loop

road = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "adas-bench" / "road.py"))

with one_device() as rig:
    rig.client.deploy(road["detector"](rig.folder / "detector"), to=DEVICE, name="cars", wait=True)
    frame, added_ms = road["view"](20), []
    with closed_loop(rig.client, DEVICE, "cars") as loop:
        for _ in range(520):
            start = time.perf_counter()
            step = loop.step(frame)
            added_ms.append((time.perf_counter() - start) * 1000 - step.answer.latency_ms)
    print("added to inference, ms:", Spread.of(added_ms[20:]))
