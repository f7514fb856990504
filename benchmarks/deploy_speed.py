"""From `edgeward deploy` to serving, for a 50 MB model on one local device, beside doing it by hand.

Targets: within 2 s of copying the file and opening it in ONNX Runtime, with no autotune; equal raw outputs.
"""

import statistics
import sys

import numpy as np
from fleet_rig import DEVICE, one_device, product_model, program

TARGET_S = 2.0
ROUNDS = 7
SIZE = 3536
BY_HAND = "import shutil, sys, onnxruntime; onnxruntime.InferenceSession(shutil.copy(sys.argv[1], sys.argv[2]))"


def main() -> int:
    import onnxruntime

    by_hand, deployed, equal = [], [], True
    with one_device() as rig:
        for number in range(ROUNDS):
            # New weights and a new name each round, so that nothing is on the controller or the device already.
            random, name = np.random.default_rng(number), f"model-{number}"
            model = product_model(rig.folder / f"{name}.onnx", random.standard_normal((SIZE, SIZE)))
            by_hand.append(rig.seconds_of(sys.executable, "-c", BY_HAND, model, rig.folder / f"{name}.copy"))
            deployed.append(
                rig.seconds_of(program("edgeward"), "deploy", model, "--to", DEVICE, "--no-autotune", "--wait")
            )
            x = random.standard_normal((1, SIZE), np.float32)
            direct = onnxruntime.InferenceSession(model).run(None, {"x": x})[0]
            equal &= np.array_equal(rig.client.infer(DEVICE, name, x).outputs["y"], direct)
            rig.client.remove(name, wait=True)
        megabytes = model.stat().st_size / 1e6
    for title, times in (("by hand", by_hand), ("deploy --wait", deployed)):
        print(f"{title:14} median {statistics.median(times):.2f} s, from {min(times):.2f} to {max(times):.2f}")
    extra = statistics.median(deployed) - statistics.median(by_hand)
    print(f"{megabytes:.0f} MB: {extra:.2f} s longer than by hand (target {TARGET_S} s); outputs equal: {equal}")
    return int(extra > TARGET_S or not equal)


if __name__ == "__main__":
    sys.exit(main())
