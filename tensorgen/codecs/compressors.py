"""The codecs of LZF, Blosc, LZ4 and Zstandard, through imagecodecs. Where that is absent, h5py reads these filters."""

from __future__ import annotations

import functools
import importlib
import struct
from abc import abstractmethod
from types import ModuleType

from tensorgen.codecs.base import Codec, damaged_chunk
from tensorgen.util.arrays import Bytes

# Blosc's header: its versions, flags and element size, the decoded size, the block size, and the stored size.
_BLOSC_HEADER = struct.Struct("<4xI4xI")
# The LZ4 filter's: the decoded size and the block size. Each block then has its stored size before it.
_LZ4_HEADER, _LZ4_BLOCK_HEADER = struct.Struct(">QI"), struct.Struct(">I")


@functools.cache
def _library() -> ModuleType:
    return importlib.import_module("imagecodecs")


class _LibraryCodec(Codec):
    """The base of the codecs that call imagecodecs."""

    compresses = True
    #: What messages call it. In capitals, it is also the name under which imagecodecs says whether it was built.
    name: str

    def is_available(self) -> bool:
        try:
            return bool(getattr(_library(), self.name.upper()).available)
        except ImportError:
            return False

    def decode(self, source: Bytes, parameters: tuple[int, ...], target: memoryview) -> Bytes:
        try:
            size = self._decompress(source, target)
        except (RuntimeError, ValueError, struct.error):
            raise damaged_chunk(f"its {self.name} data does not decompress") from None
        return target if size == len(target) else target[:size]

    @abstractmethod
    def _decompress(self, source: Bytes, target: memoryview) -> int:
        """Decompress into `target`, and give the number of bytes."""


class LzfCodec(_LibraryCodec):
    """The codec of h5py's LZF filter."""

    name = "LZF"

    def _decompress(self, source: Bytes, target: memoryview) -> int:
        return len(_library().lzf_decode(source, header=False, out=target))


class ZstdCodec(_LibraryCodec):
    """The codec of the Zstandard filter, whose chunk is one frame."""

    name = "Zstd"

    def _decompress(self, source: Bytes, target: memoryview) -> int:
        return len(_library().zstd_decode(source, out=target))


class BloscCodec(_LibraryCodec):
    """The codec of the Blosc filter, with any of its compressors and shuffles. Blosc2 is another filter."""

    name = "Blosc"

    def supports(self, parameters: tuple[int, ...]) -> bool:
        # The seventh parameter is the compressor, and imagecodecs is built without Snappy.
        return parameters[6:7] != (3,)

    def _decompress(self, source: Bytes, target: memoryview) -> int:
        size, stored_size = _BLOSC_HEADER.unpack_from(source)
        # Blosc trusts its header, and would read past the end of a chunk that is shorter than that says.
        if not _BLOSC_HEADER.size <= stored_size <= len(source) or size > len(target):
            raise ValueError
        return len(_library().blosc_decode(source, numthreads=1, out=target))


class Lz4Codec(_LibraryCodec):
    """The codec of the LZ4 filter, whose chunk is a header and LZ4 blocks. A block that would not shrink is raw."""

    name = "LZ4"

    def _decompress(self, source: Bytes, target: memoryview) -> int:
        size, block_size = _LZ4_HEADER.unpack_from(source)
        if size > len(target) or not block_size:
            raise ValueError
        rest = memoryview(source)[_LZ4_HEADER.size :]
        for start in range(0, size, block_size):
            block = target[start : min(start + block_size, size)]
            (stored_size,) = _LZ4_BLOCK_HEADER.unpack_from(rest)
            stored, rest = rest[_LZ4_BLOCK_HEADER.size :][:stored_size], rest[_LZ4_BLOCK_HEADER.size + stored_size :]
            if stored_size != len(stored):
                raise ValueError
            if stored_size == len(block):
                block[:] = stored
            elif len(_library().lz4_decode(stored, header=False, out=block)) != len(block):
                raise ValueError
        return int(size)
