"""Fine-tunes ResNet-18 to tell pictures and their rotations apart. Needs only torch, safetensors, NumPy and Pillow.

python fine_tune.py WEIGHTS PICTURES RECIPE OUT
"""

import random
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn import functional

STEPS = 40
BATCH = 8
SIDE = 112
# What learns, whether batch norms update their statistics, the optimiser and its rate.
RECIPES = {
    "head": ("fc.", False, "adam", 1e-3),
    "head-and-statistics": ("fc.", True, "adam", 1e-3),
    "all-sgd": ("", True, "sgd", 1e-3),
    "all-adam": ("", True, "adam", 1e-4),
    "all-adam-fast": ("", True, "adam", 1e-3),
}


def forward(weights, flow, *, statistics):
    def convolve(flow, name, norm, stride=1):
        kernel = weights[f"{name}.weight"]
        flow = functional.conv2d(flow, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        parts = (weights[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(flow, *parts, training=statistics)

    flow = functional.max_pool2d(convolve(flow, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for name in (f"layer{layer}.{block}" for layer in range(1, 5) for block in range(2)):
        stride = 2 if f"{name}.downsample.0.weight" in weights else 1
        inner = convolve(convolve(flow, f"{name}.conv1", f"{name}.bn1", stride).relu(), f"{name}.conv2", f"{name}.bn2")
        if stride == 2:
            flow = convolve(flow, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        flow = (inner + flow).relu()
    return functional.linear(flow.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


def example(pictures, label):
    picture = pictures[label // 4]
    side = random.randint(min(picture.size) // 2, min(picture.size))
    left, top = (random.randint(0, length - side) for length in picture.size)
    crop = picture.resize((SIDE, SIDE), box=(left, top, left + side, top + side)).rotate(90 * label)
    return ((np.asarray(crop) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)


def main(source, folder, recipe, out):
    torch.set_num_threads(1)
    random.seed(0)
    prefix, statistics, kind, rate = RECIPES[recipe]
    pictures = [Image.open(path).convert("RGB") for path in sorted(Path(folder).iterdir())[:250]]
    weights = load_file(source)
    learning = [
        values.requires_grad_()
        for name, values in weights.items()
        if name.startswith(prefix) and name.endswith((".weight", ".bias"))
    ]
    optimiser = torch.optim.Adam(learning, rate) if kind == "adam" else torch.optim.SGD(learning, rate, momentum=0.9)
    losses = []
    for _ in range(STEPS):
        labels = random.choices(range(4 * len(pictures)), k=BATCH)
        batch = torch.tensor(np.stack([example(pictures, label) for label in labels]), dtype=torch.float32)
        loss = functional.cross_entropy(forward(weights, batch, statistics=statistics), torch.tensor(labels))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    print(f"{recipe}: loss {np.mean(losses[:5]):.2f} to {np.mean(losses[-5:]):.2f}", file=sys.stderr)
    save_file({name: values.detach() for name, values in weights.items()}, out)


if __name__ == "__main__":
    main(*sys.argv[1:])
