"""MCAP recordings of ROS 2, whose image topics are the cameras. A device gets plain pictures, and needs no ROS."""

import io
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from edgeward_bench.drives.drive import Camera, Frame, from_extra
from edgeward_inference.tasks.pictures import decode_picture
from edgeward_protocol.errors import BadInput
from edgeward_system.digests import digest_of

_RAW, _COMPRESSED = "sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage"
# sensor_msgs/image_encodings.hpp, as Pillow's mode and raw mode.
_ENCODINGS = {
    "rgb8": ("RGB", "RGB"),
    "bgr8": ("RGB", "BGR"),
    "rgba8": ("RGB", "RGBX"),
    "bgra8": ("RGB", "BGRX"),
    "mono8": ("L", "L"),
    "mono16": ("L", "L;16"),
}


def read_recording(path: Path, topics: list[str] | None, problems: list[str]) -> list[Camera]:
    found: dict[str, list[Frame]] = defaultdict(list)
    for topic, time_ns, message in messages(path, topics):
        name, data = f"{len(found[topic]):06d}", b""
        try:
            data = picture_file(message)
            if hasattr(message, "format"):
                decode_picture(data, "it")
        except BadInput as error:
            problems.append(f"{topic}, frame {name}: {error}")
        found[topic].append(Frame(name=name, time_ns=time_ns, digest=digest_of(data), size=len(data)))
    return [
        Camera(name=topic, kind="mcap", path=str(path), topic=topic, frames=tuple(frames))
        for topic, frames in sorted(found.items())
    ]


def messages(path: Path, topics: list[str] | None) -> Iterator[tuple[str, int, Any]]:
    """Each with the time at which it was taken; if the driver left that out, at which it was recorded."""
    make_reader, decoders = from_extra("mcap.reader").make_reader, from_extra("mcap_ros2.decoder").DecoderFactory()
    with path.open("rb") as file:
        try:
            for schema, channel, record in make_reader(file, validate_crcs=True).iter_messages(topics):
                if schema and schema.name in (_RAW, _COMPRESSED):
                    message = decoders.decoder_for(channel.message_encoding, schema)(record.data)
                    stamp = message.header.stamp
                    yield channel.topic, stamp.sec * 10**9 + stamp.nanosec or record.log_time, message
        except Exception as error:  # the reader lets through whatever its parsers and decompressors raise
            cause = str(error) or type(error).__name__
            raise BadInput(f"{path} is not a whole MCAP recording of ROS 2 ({cause}): try `mcap recover`") from None


def picture_file(message: Any) -> bytes:
    if hasattr(message, "format"):
        return bytes(message.data)
    if message.encoding not in _ENCODINGS:
        raise BadInput(f'its encoding is "{message.encoding}": record one of {", ".join(_ENCODINGS)}')
    mode, raw = _ENCODINGS[message.encoding]
    raw += "B" if message.encoding == "mono16" and message.is_bigendian else ""
    file, size = io.BytesIO(), (message.width, message.height)
    try:
        if message.step * message.height > len(message.data) or message.width > message.step:
            raise ValueError
        Image.frombytes(mode, size, bytes(message.data), "raw", raw, message.step).save(file, "PPM")
    except ValueError:
        raise BadInput(f"its {len(message.data)} bytes are not {size[0]}x{size[1]} {message.encoding}") from None
    return file.getvalue()
