"""A straight road with one red car on it, and detectors that find the car. Nothing here needs a download."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser
from PIL import Image, ImageDraw

SIDE = 256
FOCAL_PX = 700.0
CAR_WIDTH_M, CAR_HEIGHT_M = 1.8, 1.5


def car_box(distance_m):
    half_width, half_height = (round(FOCAL_PX * size / distance_m / 2) for size in (CAR_WIDTH_M, CAR_HEIGHT_M))
    return SIDE // 2 - half_width, SIDE // 2 - half_height, SIDE // 2 + half_width, SIDE // 2 + half_height


def distance_of(box):
    return FOCAL_PX * CAR_WIDTH_M / (box[2] - box[0])


def view(distance_m):
    picture = Image.new("RGB", (SIDE, SIDE), (150, 180, 220))
    draw = ImageDraw.Draw(picture)
    draw.rectangle((0, SIDE // 2, SIDE, SIDE), (90, 90, 90))
    left, top, right, bottom = car_box(distance_m)
    draw.rectangle((left, top, right - 1, bottom - 1), (200, 30, 30))
    return picture


def record_drive(folder: Path, distances_m, fps=30):
    """In KITTI's layout: image_2/, label_2/ and times.txt."""
    for name in ("image_2", "label_2"):
        (folder / name).mkdir(parents=True)
    for number, distance_m in enumerate(distances_m):
        view(distance_m).save(folder / "image_2" / f"{number:06d}.png")
        box = " ".join(map(str, car_box(distance_m)))
        (folder / "label_2" / f"{number:06d}.txt").write_text(f"Car 0 0 0 {box} 1.5 1.8 4 0 1.5 {distance_m} 0\n")
    (folder / "times.txt").write_text("".join(f"{number / fps:e}\n" for number in range(len(distances_m))))
    return folder


def detector(folder: Path, *, layers=0):
    """A bundle that boxes what is red. Each of `layers` is real work that leaves the answer as it is."""
    work = "\n".join(f"x{n + 1} = Conv <pads = [15, 15, 15, 15], group = 3> (x{n}, same)" for n in range(layers))
    model = parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        detector (float[1, 3, {SIDE}, {SIDE}] x0) => (float[1, 4] boxes, float[1] scores, int64[1] labels) {{
            {work}
            redness = Conv (x{layers}, tint)
            is_red = Greater (redness, least)
            red = Cast <to = 1> (is_red)
            columns = ReduceMax <axes = [1, 2], keepdims = 0> (red)
            rows = ReduceMax <axes = [1, 3], keepdims = 0> (red)
            both = Concat <axis = 0> (columns, rows)
            first = ArgMax <axis = 1> (both)
            last = ArgMax <axis = 1, select_last_index = 1> (both)
            edges = Concat <axis = 0> (first, last)
            row = Transpose (edges)
            corners = Cast <to = 1> (row)
            boxes = Add (corners, past)
            scores = ReduceMax <axes = [1], keepdims = 0> (columns)
            labels = Identity (car)
        }}""")
    weights = {
        "tint": np.float32([1, -1, 0]).reshape(1, 3, 1, 1),
        "least": np.float32(0.3),
        "past": np.float32([0, 0, 1, 1]),
        "car": np.int64([0]),
    }
    if layers:
        weights["same"] = np.pad(np.ones((3, 1, 1, 1), np.float32), [(0, 0), (0, 0), (15, 15), (15, 15)])
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items())
    (folder / "samples").mkdir(parents=True)
    onnx.save(model, folder / "detector.onnx")
    for distance_m in (10, 30):
        view(distance_m).save(folder / "samples" / f"{distance_m}.png")
    (folder / "bundle.toml").write_text(
        f'version = "layers-{layers}"\n[task]\nkind = "detect"\nlabels = ["car"]\n'
        '[proof]\ninputs = "samples"\n[[variant]]\nmodel = "detector.onnx"\n'
    )
    return folder
