"""The codecs of the filters that every HDF5 has: gzip, the byte shuffle and the Fletcher-32 checksum."""

from __future__ import annotations

import deflate
import numpy as np

from tensorgen.codecs.base import Codec, damaged_chunk
from tensorgen.util.arrays import Bytes

_CHECKSUM_ROW = 256


class GzipCodec(Codec):
    """The codec of HDF5's deflate filter, through libdeflate."""

    compresses = True

    def decode(self, source: Bytes, parameters: tuple[int, ...], target: memoryview) -> Bytes:
        try:
            return deflate.zlib_decompress(source, len(target))
        except deflate.DeflateError:
            raise damaged_chunk("its gzip data does not decompress") from None


class ShuffleCodec(Codec):
    """The codec of the byte shuffle, which stores every element's first byte, then every second byte, and so on."""

    compresses = False

    def supports(self, parameters: tuple[int, ...]) -> bool:
        return bool(parameters and parameters[0])

    def decode(self, source: Bytes, parameters: tuple[int, ...], target: memoryview) -> Bytes:
        width = parameters[0]
        count = len(source) // width
        if width == 1 or count <= 1:
            return source
        planes, elements, whole = np.frombuffer(source, np.uint8), np.frombuffer(target, np.uint8), count * width
        for byte in range(width):  # Several times quicker than one transposing copy.
            elements[byte:whole:width] = planes[byte * count : (byte + 1) * count]
        elements[whole:] = planes[whole:]
        return target


class Fletcher32Codec(Codec):
    """The codec of the checksum that follows a chunk, which it checks and drops."""

    compresses = False
    added_bytes = 4

    def decode(self, source: Bytes, parameters: tuple[int, ...], target: memoryview) -> Bytes:
        view = memoryview(source)
        body, stored = view[: -self.added_bytes], bytes(view[-self.added_bytes :])
        right = fletcher32(body).to_bytes(self.added_bytes, "little")
        # HDF5 before 1.6.3 swapped the bytes of each half, and HDF5 still accepts that.
        if stored not in (right, right[1::-1] + right[:1:-1]):
            raise damaged_chunk("its Fletcher-32 checksum does not match")
        return body


def fletcher32(data: Bytes) -> int:
    """HDF5's checksum: over big-endian 16-bit words, their sum and the sum of their running sums."""
    count = (len(data) + 1) // 2
    rows = -(-count // _CHECKSUM_ROW)
    # Zeros in front change neither sum, and an odd last byte is the high half of a word.
    padded = np.zeros(rows * _CHECKSUM_ROW * 2, np.uint8)
    padded[len(padded) - 2 * count :][: len(data)] = np.frombuffer(data, np.uint8)
    words = padded.view(">u2").reshape(rows, _CHECKSUM_ROW)
    by_row, by_column = words.sum(axis=1, dtype=np.int64), words.sum(axis=0, dtype=np.int64)
    total = int(by_column.sum())
    if not total:
        return 0
    # A word counts once for itself and for each word after it: those in later rows, and those in its own.
    running = int((by_row % 65535) @ (np.arange(rows)[::-1] % 65535)) * _CHECKSUM_ROW
    running += int(by_column @ np.arange(_CHECKSUM_ROW, 0, -1))
    return ((running - 1) % 65535 + 1) << 16 | ((total - 1) % 65535 + 1)
