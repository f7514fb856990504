"""How long `sim_fleet(ryzen=2, kv260=1)` takes in another project's tests. The target is 3 s.

The first use also imports the SDK and the simulator. The packages are byte-compiled first, as by an install.
"""

import compileall
import importlib.util
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

RUNS, USES = 3, 3
PACKAGES = (
    "",
    "_protocol",
    "_system",
    "_overlays",
    "_bundles",
    "_inference",
    "_agent",
    "_controller",
    "_sim",
    "_bench",
)
TESTS = f"""
import time
import pytest

@pytest.mark.parametrize("use", range({USES}))
def test_start(use, request):
    started = time.perf_counter()
    fleet = request.getfixturevalue("sim_fleet")(ryzen=2, kv260=1)
    seconds = time.perf_counter() - started
    assert len(fleet.client.devices("online=true,runtimes.name=onnxruntime")) == 3
    with open("seconds", "a") as file:
        print(seconds, file=file)
"""


def one_run() -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_start.py").write_text(TESTS)
        subprocess.run([sys.executable, "-m", "pytest", "-q", f"--basetemp={folder}/tmp"], cwd=folder, check=True)
        return [float(line) for line in Path(folder, "seconds").read_text().split()]


def main() -> None:
    for package in PACKAGES:
        compileall.compile_dir(Path(importlib.util.find_spec(f"edgeward{package}").origin).parent, quiet=1)
    runs = [one_run() for _ in range(RUNS)]
    for what, seconds in (
        ("first use", [run[0] for run in runs]),
        ("later uses", [s for run in runs for s in run[1:]]),
    ):
        print(
            f"{what}: median {statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f}), target 3 s"
        )


if __name__ == "__main__":
    main()
