"""How the estimate of a device's load compares with the CPU time that the device then takes.

    python benchmarks/capacity.py VIDEO MODEL.onnx [--cameras 3] [--keep FOLDER]

VIDEO and the footage are the people of `live_cameras`. One camera is measured first. The others are then added, and
the estimate is the answer to that addition, from before they have sent a frame. No gate is set, so that every frame is
decoded. The estimate leaves out receiving, scaling and the agent, which must fit in its reserve.
"""

import argparse
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from fleet_rig import DEVICE, one_device
from frames_rig import processes
from live_cameras_footage import room
from live_cameras_rig import Camera, rtsp_server

from edgeward import SettingsChange
from edgeward_controller.domain.capacity.estimate import USABLE_SHARE
from edgeward_sim.fleet.processes import wait_until

WARM_UP_S, MEASURED_S = 5, 15


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--cameras", type=int, default=3)
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    with ExitStack() as running:
        scratch = Path(running.enter_context(tempfile.TemporaryDirectory()))
        (folder := options.keep or scratch).mkdir(parents=True, exist_ok=True)
        server = running.enter_context(rtsp_server(scratch))
        camera = running.enter_context(Camera(server, "room", room(options.video, folder, "empty")))
        rig = running.enter_context(one_device())
        rig.client.deploy(options.model, to=DEVICE, name="model", task="detect", wait=True)
        sources, settings = rig.client.sources, SettingsChange(max_fps=5)
        for number in range(options.cameras):
            (added,) = sources.add(DEVICE, "model", f"{camera.url}?camera={number}", settings=settings)
            if number == 0:
                wait_until(lambda: sources.capacity()[0].verdict != "unknown", "the first camera's figures")
        wait_until(lambda: all(one.state == "running" for one in sources.list()), "all cameras")
        time.sleep(WARM_UP_S)
        device = processes(rig).values()
        before = sum(sum(one.cpu_times()[:2]) for one in device)
        time.sleep(MEASURED_S)
        real = (sum(sum(one.cpu_times()[:2]) for one in device) - before) / MEASURED_S
    estimated = added.capacity.loads[0].most
    print(f"estimated: {added.capacity.reason}")
    print(f"measured: {real:.2f} cores, {real / estimated:.2f} times that (target {1 / USABLE_SHARE:g} at most)")
    return real > estimated / USABLE_SHARE


if __name__ == "__main__":
    sys.exit(main())
