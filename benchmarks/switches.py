"""100 switches while four callers send requests without a pause.

Target: no request lost, and none answered by a mixed state. Version N multiplies by N, so each answer shows whether
the weights that computed it belong to the version that it names.
"""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from fleet_rig import DEVICE, one_device, product_model

from edgeward import Client, EdgewardError, Policy

SWITCHES = 100
CALLERS = 4


def call(client: Client, done: threading.Event, seed: int) -> tuple[list[float], set[int], int, int]:
    """The seconds of each request, the versions seen, and how many were lost and mixed."""
    random, seconds, versions, lost, mixed = np.random.default_rng(seed), [], [0], 0, 0
    while not done.is_set():
        x, started = random.integers(1, 1000, (1, 4)).astype(np.float32), time.perf_counter()
        try:
            answer = client.infer(DEVICE, "gate", x)
        except EdgewardError as error:
            lost += 1
            print(error)
            continue
        seconds.append(time.perf_counter() - started)
        version = int(answer.version)
        mixed += version < versions[-1] or not np.array_equal(answer.outputs["y"], x * version)
        versions.append(version)
    return seconds, set(versions[1:]), lost, mixed


def main() -> int:
    done = threading.Event()
    with one_device() as rig, ThreadPoolExecutor(CALLERS) as pool:

        def deploy(version: int) -> None:
            model = product_model(rig.folder / "gate.onnx", version * np.eye(4))
            rig.client.deploy(model, to=DEVICE, version=str(version), policy=Policy(autotune=False), wait=True)

        deploy(1)
        callers = [pool.submit(call, rig.client, done, seed) for seed in range(CALLERS)]
        try:
            for version in range(2, SWITCHES + 2):
                deploy(version)
        finally:
            done.set()
        seconds, versions, lost, mixed = zip(*(caller.result() for caller in callers), strict=True)
    every = np.concatenate(seconds) * 1000
    print(f"{SWITCHES} switches, {len(every)} requests, answered by {len(set().union(*versions))} versions")
    print(f"lost {sum(lost)}, mixed {sum(mixed)}")
    print(f"round trip through the controller: median {np.median(every):.0f} ms, slowest {every.max():.0f} ms")
    return int(sum(lost) + sum(mixed) > 0)


if __name__ == "__main__":
    sys.exit(main())
