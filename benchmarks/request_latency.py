"""The inference port beside a minimal server and MLServer, with tritonclient, the same model and the same cores.

python benchmarks/request_latency.py [MODEL.onnx] [--mlserver PROGRAM]

Targets: a median under 1 ms above the minimal server, which only calls the runtime; more throughput than MLServer.
That server sets the runtime up as a worker does; it is also timed with the runtime's default, whose threads spin.
The model has one float32 input; the default is a small one with a batch dimension. PROGRAM is `mlserver`, in an
environment of its own that also has onnxruntime.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import onnx
import tritonclient.http as triton
from fleet_rig import DEVICE, one_device, product_model, program

from edgeward_sim.fleet.processes import wait_until

TARGET_MS = 1.0
NAME = "model"
LATENCY_S, THROUGHPUT_S, ROUNDS, CLIENTS = 12, 1.5, 3, 8
RIVALS = Path(__file__).parent / "request_latency_rivals"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as held:
        return held.getsockname()[1]


def small_model(path: Path) -> Path:
    model = onnx.load(product_model(path, np.random.default_rng(0).standard_normal((1024, 1024))))
    for tensor in (*model.graph.input, *model.graph.output):
        tensor.type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.save(model, path)
    return path


def start(running: ExitStack, port: int, *command: str | Path) -> int:
    def is_ready() -> bool:
        with suppress(OSError), triton.InferenceServerClient(f"127.0.0.1:{port}") as client:
            return client.is_model_ready(NAME)
        return False

    environment = os.environ | {"PYTHONPATH": str(RIVALS)}
    quiet = subprocess.DEVNULL
    running.callback(running.enter_context(subprocess.Popen(command, env=environment, stdout=quiet)).terminate)
    wait_until(is_ready, str(command[0]), 40)
    return port


def start_mlserver(running: ExitStack, mlserver: str, model: Path, folder: Path, **batching: float) -> int:
    """In one process and with no metrics or access log, which is its fastest on a few cores."""
    port = free_port()
    folder.mkdir()
    server = {"host": "127.0.0.1", "http_port": port, "grpc_port": free_port(), "metrics_endpoint": None}
    quick = {"parallel_workers": 0, "debug": False, "gzip_enabled": False, "metrics_dir": str(folder)}
    served = {"name": NAME, "implementation": "mlserver_model.Model", "parameters": {"uri": str(model)}}
    (folder / "settings.json").write_text(json.dumps(server | quick | {"environments_dir": str(folder)}))
    (folder / "model-settings.json").write_text(json.dumps(served | batching))
    return start(running, port, mlserver, "start", folder)


def caller(port: int, name: str, x: np.ndarray, *, binary: bool) -> Callable[[], np.ndarray]:
    client = triton.InferenceServerClient(f"127.0.0.1:{port}")

    def call() -> np.ndarray:
        tensor = triton.InferInput(name, x.shape, "FP32").set_data_from_numpy(x, binary_data=binary)
        result = client.infer(NAME, [tensor], headers=None if binary else {"Content-Type": "application/json"})
        return result.as_numpy(result.get_response()["outputs"][0]["name"])

    return call


def latencies_ms(calls: dict[str, Callable[[], np.ndarray]]) -> dict[str, list[float]]:
    """In turns. After each, a pause lets the runtime's threads stop spinning, so that they slow no other server."""
    times, end = {title: [] for title in calls}, time.perf_counter() + LATENCY_S
    while time.perf_counter() < end:
        for title, call in calls.items():
            for number in range(23):
                started = time.perf_counter()
                call()
                times[title] += [(time.perf_counter() - started) * 1000] if number > 2 else []
            time.sleep(0.05)
    return times


def requests_a_second(port: int, name: str, x: np.ndarray, *, binary: bool) -> float:
    def client(_: int) -> int:
        call, count = caller(port, name, x, binary=binary), 0
        while time.perf_counter() < started + THROUGHPUT_S:
            call()
            count += 1
        return count

    started = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        return sum(pool.map(client, range(CLIENTS))) / (time.perf_counter() - started)


def main(model: Path | None, mlserver: str | None) -> int:
    port = free_port()
    with one_device("--inference-port", str(port)) as rig, ExitStack() as running:
        model = model.resolve() if model else small_model(rig.folder / "small.onnx")
        rig.seconds_of(program("edgeward"), "deploy", model, "--name", NAME, "--to", DEVICE, "--no-autotune", "--wait")
        (spec,) = triton.InferenceServerClient(f"127.0.0.1:{port}").get_model_metadata(NAME)["inputs"]
        name, x = spec["name"], np.random.default_rng(0).random([abs(size) for size in spec["shape"]], np.float32)
        calls = {"edgeward": caller(port, name, x, binary=True)}
        for title, spins in (("minimal", "0"), ("minimal, spinning", "1")):
            bare = free_port()
            start(running, bare, sys.executable, RIVALS / "minimal_server.py", model, str(bare), spins)
            calls[title] = caller(bare, name, x, binary=True)
        expected = calls["minimal"]()
        np.testing.assert_array_equal(calls["edgeward"](), expected)
        medians = {title: statistics.median(times) for title, times in latencies_ms(calls).items()}
        extra = medians["edgeward"] - medians["minimal"]
        print(f"{model.name}: {x.nbytes / 1000:.0f} kB in, {expected.nbytes / 1000:.0f} kB out")
        print(*(f"{title} {median:.2f} ms" for title, median in medians.items()), sep="; ", end=": ")
        print(f"{extra:+.2f} ms over minimal at the median (target {TARGET_MS} ms)")

        # MLServer's HTTP side has no binary tensors, so both are also asked in JSON.
        ways = {"edgeward, binary": (port, True)}
        if mlserver:
            ways["edgeward, JSON"] = port, False
            ways["MLServer, JSON"] = start_mlserver(running, mlserver, model, rig.folder / "plain"), False
        if mlserver and spec["shape"][0] == -1:
            batching = {"max_batch_size": CLIENTS, "max_batch_time": 0.002}
            ways["MLServer, batching"] = start_mlserver(running, mlserver, model, rig.folder / "b", **batching), False
        rates = {title: [] for title in ways}
        for _ in range(ROUNDS):
            for title, (where, binary) in ways.items():
                np.testing.assert_allclose(caller(where, name, x, binary=binary)(), expected, rtol=1e-3, atol=1e-4)
                rates[title].append(requests_a_second(where, name, x, binary=binary))
    usual = {title: statistics.median(each) for title, each in rates.items()}
    for title, rate in usual.items():
        print(f"{title:20} {rate:7.1f} requests a second from {CLIENTS} clients")
    rival = max((rate for title, rate in usual.items() if "MLServer" in title), default=0)
    return int(extra >= TARGET_MS or rival >= usual["edgeward, binary"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path)
    parser.add_argument("--mlserver", metavar="PROGRAM")
    sys.exit(main(**vars(parser.parse_args())))
