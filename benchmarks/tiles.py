"""How many more small objects `--tiles` finds, through the pipeline's own detector, and what that costs.

    python benchmarks/tiles.py MODEL.onnx KITTI/ COCO/

MODEL finds COCO's classes. KITTI has image_2/ and label_2/, of which cars are scored; COCO has images/ and
instances.json. Each picture is made a video frame. An object is found by a box of its class with a score of 0.3 and an
intersection over union of 0.5, and is small under 32 by 32 pixels in area, as COCO has it. Boxes that lie in a crowd,
or in KITTI's unlabelled areas, vans and trucks, count neither way. It fails unless tiles find more small objects.
"""

import json
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
from custom_code import load
from msgspec.structs import replace
from PIL import Image

from edgeward_inference.pipeline.detector import Detector
from edgeward_inference.pipeline.model_client import Answer, ModelFrames
from edgeward_inference.serving.request_handler import LoadedVariant
from edgeward_inference.sources.frames import Frame
from edgeward_inference.sources.model_input import plan_scaling, scaled_planes, whole_pixels
from edgeward_inference.tasks.boxes import box_iou
from edgeward_protocol.mqtt.sources import Source, SourceSettings, Tiles
from edgeward_protocol.serving.calls import Result
from edgeward_protocol.serving.worker import Look
from edgeward_system.telemetry_opt_out import silence_runtimes

SCORE, IOU, SMALL_AREA, CAR = 0.3, 0.5, 32 * 32, 2
Box = list[float]


@dataclass(frozen=True)
class Labelled:
    """A picture with its objects, by class, and the areas that are not scored."""

    path: Path
    objects: list[tuple[int, Box]]
    ignored: list[Box]


def kitti(folder: Path) -> Iterator[Labelled]:
    for path in sorted((folder / "image_2").iterdir()):
        rows = [line.split() for line in (folder / "label_2" / f"{path.stem}.txt").read_text().splitlines()]
        boxes = [(row[0], [float(edge) for edge in row[4:8]]) for row in rows]
        cars = [(CAR, box) for kind, box in boxes if kind == "Car"]
        yield Labelled(path, cars, [box for kind, box in boxes if kind in ("DontCare", "Van", "Truck")])


def coco(folder: Path) -> Iterator[Labelled]:
    data = json.loads((folder / "instances.json").read_text())
    classes = sorted(one["id"] for one in data["categories"])
    for image in data["images"]:
        labelled = Labelled(folder / "images" / image["file_name"], [], [])
        for one in (one for one in data["annotations"] if one["image_id"] == image["id"]):
            x, y, width, height = one["bbox"]
            if one["iscrowd"]:
                labelled.ignored.append([x, y, x + width, y + height])
            else:
                labelled.objects.append((classes.index(one["category_id"]), [x, y, x + width, y + height]))
        yield labelled


class LocalModel:
    """Scales and infers as a pipeline and its worker do, without the socket between them."""

    def __init__(self, variant: LoadedVariant) -> None:
        self._variant, self._task = variant, variant.describe().scaling

    def infer(self, frames: ModelFrames, look: Look) -> Answer:
        frame = frames.frame
        planes = scaled_planes(frame.pixels, *plan_scaling(whole_pixels(look.region, frame.size), self._task))
        return Answer(self._variant.infer_frame(replace(look, scaled_from=frame.size), planes.tobytes()))


def as_frame(path: Path) -> Frame:
    picture = Image.open(path).convert("RGB")
    even = picture.crop((0, 0, picture.width // 2 * 2, picture.height // 2 * 2))
    return Frame(av.VideoFrame.from_image(even).reformat(format="yuv420p"), "")


def score(results: list[Result], truth: Labelled) -> Counter[str]:
    """Match the best results first, each to the nearest object of its class that is left."""
    left = list(truth.objects)
    counts = Counter(_size_of(box) for _, box in left)
    for result in sorted(results, key=lambda one: -one.score):
        own = np.array(result.box)
        overlaps = [box_iou(own, np.array([box]))[0] * (index == result.index) for index, box in left]
        if max(overlaps, default=0) >= IOU:
            counts[f"{_size_of(left.pop(int(np.argmax(overlaps)))[1])} found"] += 1
        elif not any(_share_inside(own, box) > IOU for box in truth.ignored):
            counts["false"] += 1
    return counts


def _size_of(box: Box) -> str:
    return "small" if (box[2] - box[0]) * (box[3] - box[1]) < SMALL_AREA else "larger"


def _share_inside(box: np.ndarray, area: Box) -> float:
    shared = (np.minimum(box[2:], area[2:]) - np.maximum(box[:2], area[:2])).clip(0).prod()
    return shared / max(1, (box[2:] - box[:2]).prod())


def compare(detector: Detector, pictures: list[Labelled], layouts: list[Tiles | None], only: int | None) -> bool:
    """Print each layout's figures, and return whether all find more small objects than the first."""
    totals = {tiles: Counter() for tiles in layouts}
    for picture in pictures:
        frames = ModelFrames(as_frame(picture.path), share=None)
        for tiles, total in totals.items():
            source = Source(name="a", workload="a", url="a", settings=SourceSettings(threshold=SCORE, tiles=tiles))
            started = time.process_time()
            results = detector.detect(source, frames, 0, restart=False, may_reuse=False).inferred.results
            total["seconds"] += time.process_time() - started
            total.update(score([one for one in results if only in (None, one.index)], picture))
    for tiles, total in totals.items():
        found = ", ".join(f"{total[f'{size} found']} of {total[size]} {size}" for size in ("small", "larger"))
        cost = (
            f"{total['seconds'] * 1000 / len(pictures):.0f} ms, {total['seconds'] / totals[None]['seconds']:.1f} times"
        )
        print(f"  {'x'.join(map(str, tiles or ['none'])):4} {found}, {total['false']} false boxes; {cost}")
    return all(totals[tiles]["small found"] > totals[None]["small found"] for tiles in layouts[1:])


def main(model: Path, kitti_folder: Path, coco_folder: Path) -> int:
    silence_runtimes()
    with TemporaryDirectory() as scratch:
        detector = Detector(LocalModel(load(Path(scratch, "model"), model, 'kind = "detect"')))
        print("KITTI's cars")
        met = [compare(detector, list(kitti(kitti_folder)), [None, (3, 1)], CAR)]
        print("COCO")
        met.append(compare(detector, list(coco(coco_folder)), [None, (2, 2)], None))
    return not all(met)


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])) if len(sys.argv) == 4 else __doc__)
