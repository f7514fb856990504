"""Turns a decoded frame into the picture that a player would show."""

import struct
from fractions import Fraction

import av
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import VideoReformatter
from PIL import Image

from edgeward_inference.sources.container import MAX_PIXELS
from edgeward_inference.sources.frames import Frame
from edgeward_inference.sources.scaling import deinterleave, scale

_BT709, _UNSPECIFIED = 1, 2
_SD_HEIGHT = 576
"""Above it, SDL and so ffplay take video without a colour tag for BT.709."""
_LEAST_STRETCH, _MOST_STRETCH = 1.01, 4


def as_displayed(
    frame: av.VideoFrame, pixel_aspect: Fraction | None, scaler: VideoReformatter
) -> av.VideoFrame | Image.Image:
    """Return a frame with square pixels, upright, and with a known colour matrix.

    What nearly every camera sends stays as it is. The rest, and a phone's turned video, go the way of pictures.
    """
    is_rgb = frame.format.is_rgb or frame.format.has_palette
    # JPEG is BT.601 at any size.
    is_jpeg = frame.format.name.startswith("yuvj")
    if frame.colorspace == _UNSPECIFIED and frame.height > _SD_HEIGHT and not (is_rgb or is_jpeg):
        frame.colorspace = _BT709
    width, is_mirrored = _displayed_width(frame, pixel_aspect), _is_mirrored(frame)
    if is_mirrored or frame.rotation or width % 2 or frame.height % 2 or is_rgb:
        picture = Frame(frame, "").picture().resize((width, frame.height))
        if is_mirrored:
            picture = picture.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        return picture.rotate(frame.rotation, expand=True)
    if frame.format.name == "nv12" and width == frame.width:
        return deinterleave(scaler, frame)
    if frame.format.name not in ("yuv420p", "yuvj420p") or width != frame.width:
        return scale(scaler, frame, (width, frame.height), "yuv420p")
    return frame


def _displayed_width(frame: av.VideoFrame, pixel_aspect: Fraction | None) -> int:
    if not pixel_aspect or not _LEAST_STRETCH < max(pixel_aspect, 1 / pixel_aspect) <= _MOST_STRETCH:
        return frame.width
    width = max(2, round(frame.width * pixel_aspect / 2) * 2)
    return width if width * frame.height <= MAX_PIXELS else frame.width


def _is_mirrored(frame: av.VideoFrame) -> bool:
    """Return whether the frame's display matrix mirrors it, which a negative determinant shows."""
    # In PyAV 15, `frame.side_data` makes a cycle, and decoded frames would pile up until the next collection.
    matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if matrix is None:
        return False
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    return bool(a * d < b * c)
