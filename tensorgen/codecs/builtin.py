"""The codecs of the filters that every HDF5 has: gzip, the byte shuffle and the Fletcher-32 checksum."""

from __future__ import annotations

import deflate

from tensorgen import kernels
from tensorgen.codecs.base import Codec, damaged_chunk
from tensorgen.util.arrays import Bytes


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

    def decode(self, source: Bytes, parameters: tuple[int, ...], target: memoryview) -> Bytes:
        # For variable-length types HDF5 lists the filter with no element size, and marks each chunk as not shuffled.
        if not parameters or not parameters[0]:
            raise damaged_chunk("it is shuffled, and the size of its elements is not recorded")
        if parameters[0] == 1:
            return source
        kernels.unshuffle(source, target, parameters[0])
        return target


class Fletcher32Codec(Codec):
    """The codec of the checksum that follows a chunk, which it checks and drops."""

    compresses = False
    added_bytes = 4

    def decode(self, source: Bytes, parameters: tuple[int, ...], target: memoryview) -> Bytes:
        view = memoryview(source)
        body, stored = view[: -self.added_bytes], bytes(view[-self.added_bytes :])
        right = kernels.fletcher32(body).to_bytes(self.added_bytes, "little")
        # HDF5 before 1.6.3 swapped the bytes of each half, and HDF5 still accepts that.
        if stored not in (right, right[1::-1] + right[:1:-1]):
            raise damaged_chunk("its Fletcher-32 checksum does not match")
        return body
