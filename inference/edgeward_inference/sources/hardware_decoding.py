"""Decodes on a GPU, through VAAPI on Linux and D3D11VA on Windows.

Both speed up FFmpeg's own decoders, which still parse the stream, so frame types and timestamps are as in software.
Run with `-m` and the devices to try, it prints a `DecoderProbe`. A driver that crashes then ends only that process.
"""

import base64
import io
import sys
from collections.abc import Sequence
from importlib import import_module

import av
from av.codec.hwaccel import HWAccel, hwdevices_available

from edgeward_protocol.serving.pipeline import DecoderProbe
from edgeward_protocol.wire import encode

API = "d3d11va" if sys.platform == "win32" else "vaapi"

SAMPLE = base64.b64decode(
    "AAABZ01ADNkBQZoQAAADABAAAAMDIPFCpIAAAAFo68BNLIAAAAFliIQKv/5NTgTmp87SGWbNPDa6lrQXgFAABV/ietMhtSACaLJo1SmKakKKABiA"
    "R2xzgQAAAWUDyIhAu//77TwJ4t3KFc8AAFz13ZzmAACakNr2P+pdgBbwAFzO8BhhAAABQZo7EKv/BmcDJ305rhC6J2gX9UAAAAFBA8mjsQq/AN6A"
)
"""A key frame and a predicted frame of a moving rectangle: H.264 Main at 320x192, made by x264."""

_GPU_FORMATS = ("nv12", "p010le", "p012le", "yuyv422")


def acceleration(device: str | None) -> HWAccel | None:
    """Return what makes PyAV decode on a device, or None if its FFmpeg cannot. Other codecs go to the CPU."""
    return HWAccel(API, device, allow_software_fallback=True) if device and API in hwdevices_available() else None


def decoder_name(codec: av.VideoCodecContext, frame: av.VideoFrame) -> str:
    """Name what decoded a frame. Only its format tells, as a codec that fell back to software keeps `is_hwaccel`."""
    return f"{codec.name} ({API})" if codec.is_hwaccel and frame.format.name in _GPU_FORMATS else codec.name


def probe(devices: Sequence[str]) -> DecoderProbe:
    """Find the first device that decodes the sample to the very pixels that software does, as H.264 demands."""
    if API not in hwdevices_available():
        return DecoderProbe(api=API, is_built_in=False, reason=f"the FFmpeg in PyAV {av.__version__} has no {API}")
    expected, reasons = _decode_sample(None), []
    for device in devices:
        try:
            if _decode_sample(HWAccel(API, device, allow_software_fallback=False)) == expected:
                return DecoderProbe(api=API, device=device)
            reasons.append(f"{device} decodes H.264 to wrong pixels")
        except (av.error.FFmpegError, RuntimeError) as error:
            reasons.append(f"{device} does not decode H.264 ({getattr(error, 'strerror', error)})")
    return DecoderProbe(api=API, reason="; ".join(reasons))


def _decode_sample(hwaccel: HWAccel | None) -> list[bytes]:
    with av.open(io.BytesIO(SAMPLE), "r", format="h264", hwaccel=hwaccel) as container:
        return [frame.to_ndarray(format="yuv420p").tobytes() for frame in container.decode(video=0)]


if __name__ == "__main__":
    # An interpreter that decodes is of use only if it can run the rest of the pipeline too.
    import_module("edgeward_inference.pipeline.manager")
    print(f"\n{encode(probe(sys.argv[1:])).decode()}")
