"""Videos whose every frame is known, and models that tell them apart."""

import av
import numpy as np

from tests import models

COLOURS = {"red": (220, 20, 20), "green": (20, 220, 20), "blue": (20, 20, 220)}


def colour_of(number):
    return list(COLOURS)[number % 3]


def plain(colour, size=(96, 64)):
    return np.full((size[1], size[0], 3), COLOURS[colour], np.uint8)


def write_video(path, frames, *, codec="libx264", pixel_format="yuv420p", turn=0, rate=25, **options):
    """`frames` is RGB arrays, or how many frames of red, green and blue in turn."""
    frames = [plain(colour_of(number)) for number in range(frames)] if isinstance(frames, int) else frames
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, options=options)
        stream.height, stream.width, stream.pix_fmt = *frames[0].shape[:2], pixel_format
        if turn:
            stream.set_display_rotation(turn)
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return path


def colours_bundle(folder, *, labels=tuple(COLOURS), task=""):
    folder.mkdir()
    models.colour_classifier(folder / "model.onnx")
    return _bundle(folder, f'kind = "classify"\nlabels = {list(labels)}\ntop_k = 1\n{task}')


def halves_bundle(folder):
    """A detector that finds the left half of any picture with a score of 0.9, and the right half with 0.2."""
    folder.mkdir()
    boxes = np.array([[[0, 0, 32, 64, 0.9, 0], [32, 0, 64, 64, 0.2, 1]]], np.float32)
    models.fixed_outputs(folder / "model.onnx", {"boxes": boxes})
    task = 'kind = "detect"\ndecoder = "boxes"\nresize = "stretch"\nthreshold = 0.5\nlabels = ["left", "right"]'
    return _bundle(folder, task)


def spots_bundle(folder):
    """A detector that finds the box around all that is bright."""
    folder.mkdir()
    models.spot_detector(folder / "model.onnx")
    return _bundle(folder, 'kind = "detect"\ndecoder = "boxes"\nresize = "stretch"\nscale = 0.00392\nlabels = ["car"]')


def _bundle(folder, task):
    (folder / "bundle.toml").write_text(f'[task]\n{task}\n\n[[variant]]\nname = "portable"\nmodel = "model.onnx"\n')
    return folder
