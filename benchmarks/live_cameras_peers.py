"""The programs that `live_cameras` runs beside Edgeward, each in a process and perhaps an environment of its own.

    python live_cameras_peers.py bare|openvino|ultralytics MODEL URL
    python live_cameras_peers.py export WEIGHTS FOLDER

Each loop infers five frames a second. It prints what it is, and then a line for each inference. None of them tracks,
counts or sends anything, as Edgeward does.
"""

import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

STRIDE = 5
ULTRALYTICS_SIZE = 384, 640
"""Its usual 640 pixels, without the padding that a square would add to a 16:9 picture."""


def every_fifth_frame(url: str) -> Iterator[Any]:
    import av

    with av.open(url, options={"rtsp_transport": "tcp", "fpsprobesize": "0"}) as container:
        container.streams.video[0].thread_count = 1
        yield from (frame for number, frame in enumerate(container.decode(video=0)) if number % STRIDE == 0)


def bare(model: str, url: str) -> None:
    """Decode every frame and infer on one thread. It does not even scale a frame."""
    import numpy as np
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model, options)
    feed = {one.name: np.random.default_rng(0).random(one.shape, np.float32) for one in session.get_inputs()}
    print(f"ONNX Runtime {ort.__version__}")
    for _ in every_fifth_frame(url):
        session.run(None, feed)
        print()


def openvino(model: str, url: str) -> None:
    """Run YOLOX in an `AsyncInferQueue` of one-thread streams, at the precision that OpenVINO finds fastest.

    The graph pads, converts and transposes. FFmpeg scales, which costs less than a whole frame's colours in the graph.
    """
    import openvino as ov
    from av.video.reformatter import VideoReformatter
    from openvino.preprocess import PaddingMode, PrePostProcessor

    core, scaler, streams = ov.Core(), VideoReformatter(), len(os.sched_getaffinity(0))
    network = core.read_model(model)
    side, steps = network.input().shape[-1], PrePostProcessor(network)
    height = side * 9 // 16
    steps.input().tensor().set_element_type(ov.Type.u8).set_layout(ov.Layout("NHWC")).set_shape([1, height, side, 3])
    steps.input().preprocess().convert_element_type(ov.Type.f32)
    steps.input().preprocess().pad([0] * 4, [0, side - height, 0, 0], 114, PaddingMode.CONSTANT)
    steps.input().model().set_layout(ov.Layout("NCHW"))
    settings = {"NUM_STREAMS": streams, "INFERENCE_NUM_THREADS": streams, "ENABLE_CPU_PINNING": False}
    compiled = core.compile_model(steps.build(), "CPU", settings)

    def report(request: Any, _: object) -> None:
        rows = request.get_output_tensor().data[0]
        rows = rows[rows[:, 4] > 0.3]
        print((rows[:, 4] * rows[:, 5:].max(axis=1) > 0.3).sum())

    queue = ov.AsyncInferQueue(compiled, streams)
    queue.set_callback(report)
    precision = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
    print(f"OpenVINO {ov.__version__.split('-')[0]} in {precision}")
    for frame in every_fifth_frame(url):
        scaled = scaler.reformat(frame, side, height, "bgr24", interpolation="POINT", threads=1)
        queue.start_async(scaled.to_ndarray()[None])


def ultralytics(model: str, url: str) -> None:
    """Run `predict` on the stream, with the OpenVINO export."""
    package = _ultralytics()
    print(f"Ultralytics {package.__version__} with OpenVINO")
    detector = package.YOLO(model, task="detect")
    for result in detector.predict(url, stream=True, vid_stride=STRIDE, imgsz=ULTRALYTICS_SIZE, verbose=False):
        print(len(result))


def export(weights: str, folder: str) -> None:
    """Write model.onnx and model_openvino_model. An architecture such as yolo26n.yaml gets untrained weights."""
    import torch

    torch.manual_seed(0)
    detector, path = _ultralytics().YOLO(weights), Path(folder, "model.pt")
    if weights.endswith(".yaml"):
        # Without statistics for its batch norms, the activations would fade to denormal numbers, which are slow.
        for layer in detector.model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
        with torch.no_grad():
            blocks = torch.rand(2, 3, 24, 40)
            detector.model.train()(torch.nn.functional.interpolate(blocks, ULTRALYTICS_SIZE))
    detector.save(path)
    for kind in ("openvino", "onnx"):
        _ultralytics().YOLO(path).export(format=kind, imgsz=ULTRALYTICS_SIZE)


def _ultralytics() -> Any:
    import ultralytics

    ultralytics.settings.update(sync=False)
    return ultralytics


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    warnings.simplefilter("ignore", FutureWarning)
    # OpenVINO reports each import unless this package is missing.
    sys.modules["openvino_telemetry"] = None
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENCV_FFMPEG_CAPTURE_OPTIONS="rtsp_transport;tcp")
        os.environ.update(OPENCV_FFMPEG_LOGLEVEL="-8")
        os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0", YOLO_CONFIG_DIR=scratch)
        {one.__name__: one for one in (bare, openvino, ultralytics, export)}[sys.argv[1]](*sys.argv[2:])
