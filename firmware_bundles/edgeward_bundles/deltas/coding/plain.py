"""Codings for a piece that has no counterpart, word for word, in the base."""

import numpy as np
import zstandard

from edgeward_bundles.deltas.coding.streams import pack_stream, unpack_stream
from edgeward_bundles.deltas.format import MAX_DICTIONARY_BYTES, MAX_PIECE_BYTES, Damaged, Dictionary, Planes

QUICK, THOROUGH = 3, 19


def encode_dictionary(base: bytes, target: bytes, level: int) -> Dictionary:
    # zstd indexes only as much of a dictionary as its tables can hold, so they are sized to it.
    reach = max(min(len(base) + len(target), MAX_DICTIONARY_BYTES + MAX_PIECE_BYTES).bit_length(), 10)
    parameters = zstandard.ZstdCompressionParameters.from_level(
        level, window_log=reach, hash_log=reach - 2, chain_log=reach - (level == QUICK) * 2, write_content_size=True
    )
    return Dictionary(zstandard.ZstdCompressor(dict_data=_raw(base), compression_params=parameters).compress(target))


def decode_dictionary(coded: Dictionary, base: bytes, size: int) -> bytes:
    try:
        if zstandard.frame_content_size(coded.frame) != size:
            raise Damaged(f"a frame does not have the {size:,} bytes that its step needs")
        return zstandard.ZstdDecompressor(dict_data=_raw(base)).decompress(coded.frame)
    except zstandard.ZstdError as error:
        raise Damaged(f"a frame does not decompress ({error})") from None


def encode_planes(target: bytes, width: int) -> Planes:
    values = np.frombuffer(target, np.uint8)
    return Planes([pack_stream(values[plane::width]) for plane in range(width)])


def decode_planes(coded: Planes, size: int) -> bytes:
    values = np.empty(size, np.uint8)
    for index, stream in enumerate(coded.streams):
        plane = values[index :: len(coded.streams)]
        plane[:] = unpack_stream(stream, len(plane))
    return values.tobytes()


def _raw(base: bytes) -> zstandard.ZstdCompressionDict | None:
    return zstandard.ZstdCompressionDict(base, dict_type=zstandard.DICT_TYPE_RAWCONTENT) if base else None
