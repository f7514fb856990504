"""The mAP of a bundle's own pipeline beside the model's reference pipeline. It needs pycocotools and OpenCV.

python benchmarks/detection_accuracy.py MODEL.onnx PICTURES/ instances.json

The model is a YOLOX or a FastestDet. Target: within 0.5 points of the reference, which shares no pre- or postprocessing
with the product. The product clips boxes to the picture and the reference does not, so that is scored both ways.
"""

import contextlib
import io
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from int8_accuracy import mean_average_precision
from msgspec import structs
from pycocotools.coco import COCO

from edgeward_compiler.building import build
from edgeward_inference.runtimes.onnx_session import OnnxSession
from edgeward_inference.tasks.pictures import decode_picture
from edgeward_inference.workload import Workload

TARGET_POINTS = 0.5
THRESHOLD = 0.01


def yolox(run, picture: np.ndarray, size: tuple[int, int]):
    """Centres and sizes in the picture's pixels, scores and classes."""
    ratio = min(size[0] / picture.shape[1], size[1] / picture.shape[0])
    scaled = cv2.resize(picture, (int(picture.shape[1] * ratio), int(picture.shape[0] * ratio)))
    canvas = np.full((size[1], size[0], 3), 114, np.float32)
    canvas[: scaled.shape[0], : scaled.shape[1]] = scaled
    rows = run(canvas)
    cells = np.array([(x, y, s) for s in (8, 16, 32) for y in range(size[1] // s) for x in range(size[0] // s)])
    centres, sizes = (rows[:, :2] + cells[:, :2]) * cells[:, 2:], np.exp(rows[:, 2:4]) * cells[:, 2:]
    return centres / ratio, sizes / ratio, rows[:, 4] * rows[:, 5:].max(axis=1), rows[:, 5:].argmax(axis=1)


def fastestdet(run, picture: np.ndarray, size: tuple[int, int]):
    planes = run(cv2.resize(picture, size, interpolation=cv2.INTER_AREA).astype(np.float32) / 255)
    rows, (down, across), source = planes.reshape(len(planes), -1).T, planes.shape[1:], picture.shape[1::-1]
    cells = np.array([(x, y) for y in range(down) for x in range(across)])
    centres, sizes = (cells + np.tanh(rows[:, 1:3])) / (across, down), 1 / (1 + np.exp(-rows[:, 3:5]))
    scores = rows[:, 0] ** 0.6 * rows[:, 5:].max(axis=1) ** 0.4
    return centres * source, sizes * source, scores, rows[:, 5:].argmax(axis=1)


REFERENCES = {"yolox": (yolox, 0.65), "fastestdet": (fastestdet, 0.45)}
"""With the IoU of their suppression."""


def by_reference(workload: Workload, path: Path, *, clip: bool) -> Iterator[tuple[list[float], float, int]]:
    def run(pixels: np.ndarray) -> np.ndarray:
        tensor = np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])
        return next(iter(workload.run({workload.inputs[0].name: tensor}).values()))[0]

    pipeline, iou = REFERENCES[workload.task.decoder]
    picture = cv2.imread(str(path))
    centres, sizes, scores, classes = pipeline(run, picture, workload.task.size)
    boxes = np.concatenate([centres - sizes / 2, sizes], axis=1).tolist()
    for row in cv2.dnn.NMSBoxesBatched(boxes, scores.tolist(), classes.tolist(), THRESHOLD, iou):
        corners = np.array([centres[row] - sizes[row] / 2, centres[row] + sizes[row] / 2])
        start, end = corners.clip(0, picture.shape[1::-1]) if clip else corners
        yield [*start, *(end - start)], float(scores[row]), classes[row]


def by_edgeward(workload: Workload, path: Path) -> Iterator[tuple[list[float], float, int]]:
    for result in workload.answer(decode_picture(path.read_bytes())).results:
        left, top, right, bottom = result.box
        yield [left, top, right - left, bottom - top], result.score, result.index


def main(model: str, pictures: str, labels: str) -> int:
    with contextlib.redirect_stdout(io.StringIO()), tempfile.TemporaryDirectory() as scratch:
        truth, manifest = COCO(labels), build(Path(model), Path(scratch), task="detect").manifest
    truth.dataset.setdefault("info", {})
    task = structs.replace(manifest.task, threshold=THRESHOLD, iou=REFERENCES[manifest.task.decoder][1])
    workload, categories = Workload(OnnxSession(Path(model)).run, manifest.variants[0].inputs, task), sorted(truth.cats)
    points = []
    for detect in (partial(by_reference, clip=False), partial(by_reference, clip=True), by_edgeward):
        detections = [
            {"image_id": number, "category_id": categories[index], "bbox": box, "score": score}
            for number, each in truth.imgs.items()
            for box, score, index in detect(workload, Path(pictures, each["file_name"]))
        ]
        points.append(100 * mean_average_precision(truth, detections))
    reference, clipped, own = points
    print(f"{task.decoder} on {len(truth.imgs)} pictures: mAP {own:.2f}")
    for title, other in (("the reference", reference), ("the reference, clipped", clipped)):
        print(f"{own - other:+.2f} points from {title} at {other:.2f} (target: within {TARGET_POINTS})")
    return int(own < reference - TARGET_POINTS or abs(own - clipped) > TARGET_POINTS)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
