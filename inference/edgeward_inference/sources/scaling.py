"""Scales video frames and converts their colours, with the same result in every supported release of PyAV."""

import av
import numpy as np
from av.video.reformatter import ColorRange, Interpolation, VideoReformatter

from edgeward_inference.tensors import Array

IS_PYAV_15 = av.__version__.startswith("15.")
"""The last release for Python 3.9, which is all that AMD's Vitis AI 3.0 images have."""

# FFmpeg has three numbers for the matrix of BT.601.
_UNSPECIFIED, _BT470, _SMPTE170 = 2, 5, 6


def plane_pixels(plane: av.video.plane.VideoPlane) -> Array:
    """Return a plane's bytes as rows, without a copy."""
    return np.frombuffer(memoryview(plane), np.uint8).reshape(plane.height, -1)[:, : plane.width]


def yuv_frame(pixels: Array, width: int) -> av.VideoFrame:
    """Return the bytes of three 4:2:0 planes in a row as a frame, which shares their memory where it can."""
    rows = pixels.reshape(-1, width)
    # In PyAV 15 and 17.0, `from_numpy_buffer` rounds the height down to a multiple of 4, and misplaces the colours.
    make = av.VideoFrame.from_ndarray if len(rows) % 6 else av.VideoFrame.from_numpy_buffer
    return make(rows, "yuv420p")


def scale(
    scaler: VideoReformatter,
    frame: av.VideoFrame,
    size: tuple[int, int],
    pixel_format: str,
    interpolation: Interpolation = Interpolation.BILINEAR,
) -> av.VideoFrame:
    """Return a frame in another size and pixel format, using one thread. RGB and grey get the full range of values."""
    if not IS_PYAV_15:
        return scaler.reformat(
            frame, *size, pixel_format, interpolation=interpolation, dst_color_range="JPEG", threads=1
        )
    # PyAV 15 ignores a frame's range, and passes on a matrix only if two differ and it is not _BT470 (reformatter.pyx).
    if pixel_format == "gray":
        # As in later releases and in Pillow, grey is BT.601's whatever the frame's matrix.
        return VideoReformatter().reformat(scale(scaler, frame, size, "rgb24", interpolation), format="gray")
    is_full = frame.color_range == ColorRange.JPEG or frame.format.name.startswith(("yuvj", "gray"))
    source_range = ColorRange.JPEG if is_full else ColorRange.MPEG
    if av.VideoFormat(pixel_format).is_rgb:
        source, target = _SMPTE170 if frame.colorspace == _BT470 else frame.colorspace, _BT470
        target_range = ColorRange.JPEG
    else:
        # FFmpeg's shortcuts between YUV formats, such as from a webcam's YUYV, would ignore a change of range.
        source, target, target_range = _SMPTE170, _UNSPECIFIED, source_range
    scaled = scaler.reformat(frame, *size, pixel_format, source, target, interpolation, source_range, target_range)
    scaled.color_range = target_range
    return scaled


def deinterleave(scaler: VideoReformatter, frame: av.VideoFrame) -> av.VideoFrame:
    """Return a GPU's NV12 frame as planar 4:2:0 with the same values, which is far quicker than `scale`."""
    planar = (
        scaler.reformat(frame, format="yuv420p") if IS_PYAV_15 else scaler.reformat(frame, format="yuv420p", threads=1)
    )
    planar.colorspace, planar.color_range = frame.colorspace, frame.color_range
    return planar
