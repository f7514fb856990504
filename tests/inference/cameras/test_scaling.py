"""CI also runs these with PyAV 15."""

import av
import numpy as np
import pytest
from av.video.reformatter import VideoReformatter

from edgeward_inference.sources.scaling import plane_pixels, scale

WEIGHTS = {1: (0.2126, 0.0722), 5: (0.299, 0.114), 6: (0.299, 0.114), 9: (0.2627, 0.0593)}
"""Of red and blue in luma, by FFmpeg's number for the matrix."""
COLOUR = np.array([200, 60, 120])


def frame_of(matrix, is_full):
    red, blue = WEIGHTS[matrix]
    luma = COLOUR @ (red, 1 - red - blue, blue)
    chroma = np.array([(COLOUR[2] - luma) / (2 - 2 * blue), (COLOUR[0] - luma) / (2 - 2 * red)])
    values = (luma, *(128 + chroma)) if is_full else (16 + luma * 219 / 255, *(128 + chroma * 224 / 255))
    pixels = np.repeat(np.rint(values), (64 * 64, 32 * 32, 32 * 32)).astype(np.uint8)
    frame = av.VideoFrame.from_ndarray(pixels.reshape(96, 64), "yuv420p")
    frame.colorspace, frame.color_range = matrix, 2 if is_full else 1
    return frame


@pytest.mark.parametrize("through_yuv", [False, True])
def test_one_scaler_follows_each_frames_matrix_and_range(through_yuv):
    to_yuv, to_rgb, to_grey = VideoReformatter(), VideoReformatter(), VideoReformatter()
    for matrix in WEIGHTS:
        for is_full in (False, True):
            frame = frame_of(matrix, is_full)
            if through_yuv:
                frame = scale(to_yuv, frame, (48, 64), "yuv420p")
            green, blue, red = (plane_pixels(each)[8, 8] for each in scale(to_rgb, frame, (32, 32), "gbrp").planes)
            assert [int(red), int(green), int(blue)] == pytest.approx(COLOUR, abs=3), (matrix, is_full)
            grey = plane_pixels(scale(to_grey, frame, (32, 32), "gray").planes[0])[8, 8]
            assert int(grey) == pytest.approx(COLOUR @ (0.299, 0.587, 0.114), abs=3), (matrix, is_full)
