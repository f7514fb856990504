"""Runs the agent's own probe on new machines before their first start, and leaves its answers in their caches.

Listing the runtimes means importing them, which is half of a first start. It needs no controller, so it can be done
while one starts.
"""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from edgeward_agent.probes.machine import probe
from edgeward_sim.fleet.device import SimulatedDevice
from edgeward_system.durable import make_folder


def probe_ahead(devices: Sequence[SimulatedDevice]) -> None:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(_probe, devices))


def _probe(device: SimulatedDevice) -> None:
    with device.lock:
        device.boot()
        make_folder(device.state.path, private=True)
        probe(device.machine.root, device.state.path)
