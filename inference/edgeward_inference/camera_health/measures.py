"""Measures a small copy of a frame: its brightness, contrast, sharpness and edges."""

from dataclasses import dataclass

import numpy as np
from av.video.reformatter import ColorRange
from PIL import Image

from edgeward_inference.sources.frames import Frame
from edgeward_inference.sources.scaling import plane_pixels
from edgeward_inference.tensors import Array

WIDTH = 320
"""Of the copy. Detail that is finer than this matters little to a model."""
EDGE_SPAN = 8
"""In pixels of the copy: a sharp edge rises within one of these, and a blurred one over all."""
CELL = 10
"""The side of a cell of the edge map, in its pixels."""
MONOCHROME_BELOW = 1.5


@dataclass(frozen=True)
class Measures:
    """What the health checks know about one frame. Levels run from 0 for black to 255 for white."""

    pixels: Array
    """A grid of luma values as decoded, with their noise."""
    highlights: float
    """The level that the brightest twentieth exceeds. A time stamp on a black picture does not raise it."""
    contrast: float
    """The height of the strongest edges."""
    sharpness: float
    """The share of that height which they rise within one pixel: from 1/8 for a ramp up to 1."""
    edges: Array
    """The strength of vertical and of horizontal edges, at half the width and independent of exposure."""
    is_monochrome: bool
    """As a camera is under infrared light."""


def measure(frame: Frame) -> Measures:
    pixels, is_monochrome, black, white = _luma_grid(frame)
    light = (_halved(pixels) - black) * np.float32(255 / (white - black))
    steps, spans = (_strongest_difference(light, distance) for distance in (1, EDGE_SPAN))
    coarse = _halved(light)
    # Relative to the local brightness, so that a lamp or a shadow changes little.
    around = np.maximum(coarse[1:, 1:] + coarse[:-1, :-1], 0) + coarse.mean() / 2 + 8
    edges = np.abs(np.stack([np.diff(coarse, axis=1)[1:], np.diff(coarse, axis=0)[:, 1:]])) / around
    return Measures(
        pixels=pixels[::4, ::4].copy(),
        highlights=_quantile(coarse, 0.95),
        contrast=spans,
        sharpness=steps / spans if spans else 1.0,
        edges=np.minimum(edges, np.float32(0.15)),
        is_monochrome=is_monochrome,
    )


def is_measurable(frame: Frame) -> bool:
    """Whether a frame is large enough for its edges to say anything."""
    width, height = frame.size
    return min(width, height) // _step(width) >= 8 * CELL


def cell_strengths(edges: Array) -> Array:
    """Return the mean edge strength of each cell."""
    rows, columns = edges.shape[1] // CELL, edges.shape[2] // CELL
    cells = edges[:, : rows * CELL, : columns * CELL].reshape(2, rows, CELL, columns * CELL).sum(axis=(0, 2))
    strengths: Array = cells.reshape(rows, columns, CELL).sum(axis=2) / (2 * CELL * CELL)
    return strengths


def correlation(one: Array, other: Array) -> float:
    """Return Pearson's correlation of two edge maps, or 0 if either is flat."""
    one, other = one - one.mean(), other - other.mean()
    scale = float(np.sqrt((one * one).sum() * (other * other).sum()))
    return float((one * other).sum()) / scale if scale else 0.0


def best_shift(one: Array, other: Array) -> tuple[float, float]:
    """Return how far two edge maps are apart, as a share of the frame, and how well they correlate at that shift."""
    one, other, shape = one - one.mean(), other - other.mean(), one.shape[1:]
    surface = np.fft.irfft2((np.fft.rfft2(one) * np.fft.rfft2(other).conj()).sum(axis=0), shape)
    peak = np.unravel_index(surface.argmax(), shape)
    distance = max(min(place, size - place) / size for place, size in zip(peak, shape, strict=True))
    scale = float(np.sqrt((one * one).sum() * (other * other).sum()))
    return float(distance), float(surface[peak]) / scale if scale else 0.0


def _step(width: int) -> int:
    return max(1, round(width / (2 * WIDTH)))


def _luma_grid(frame: Frame) -> tuple[Array, bool, int, int]:
    """Return about twice `WIDTH` columns of luma, whether the frame lacks colour, and its black and white levels."""
    pixels, step = frame.pixels, _step(frame.size[0])
    if isinstance(pixels, Image.Image):
        luma, *chroma = (np.asarray(band) for band in pixels.convert("YCbCr").split())
        is_full_range = True
    else:
        luma, *chroma = map(plane_pixels, pixels.planes)
        is_full_range = pixels.color_range == ColorRange.JPEG or pixels.format.name.startswith("yuvj")
    is_monochrome = all(plane[:: 8 * step, :: 8 * step].std() < MONOCHROME_BELOW for plane in chroma)
    return luma[::step, ::step], is_monochrome, *((0, 255) if is_full_range else (16, 235))


def _halved(image: Array) -> Array:
    """Average squares of four pixels, which halves the noise."""
    rows, columns = image.shape[0] // 2 * 2, image.shape[1] // 2 * 2
    pairs = np.add(image[:rows:2, :columns], image[1:rows:2, :columns], dtype=np.float32)
    halved: Array = (pairs[:, ::2] + pairs[:, 1::2]) * np.float32(0.25)
    return halved


def _strongest_difference(light: Array, distance: int) -> float:
    """Return the 99th percentile of the differences at a distance, without the bands where cameras write text."""
    inner = light[len(light) // 8 : -(len(light) // 8)]
    across, down = inner[::3, distance:] - inner[::3, :-distance], inner[distance:, ::3] - inner[:-distance, ::3]
    return _quantile(np.abs(np.concatenate([across.ravel(), down.ravel()])), 0.99)


def _quantile(values: Array, share: float) -> float:
    place = int(share * (values.size - 1))
    return float(np.partition(values.ravel(), place)[place])
