"""The codecs by their filter ids, and decoding a chunk through a dataset's whole filter pipeline."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorgen.codecs.base import Codec, Filter, damaged_chunk
from tensorgen.codecs.builtin import Fletcher32Codec, GzipCodec, ShuffleCodec
from tensorgen.codecs.compressors import BloscCodec, Lz4Codec, LzfCodec, ZstdCodec
from tensorgen.util.arrays import Bytes

#: By the id that The HDF Group has registered for the filter. A dataset with any other filter is read through h5py.
CODECS: dict[int, Codec] = {
    1: GzipCodec(),
    2: ShuffleCodec(),
    3: Fletcher32Codec(),
    32000: LzfCodec(),
    32001: BloscCodec(),
    32004: Lz4Codec(),
    32015: ZstdCodec(),
}


def can_decode(filters: Sequence[Filter]) -> bool:
    """Whether each filter has a codec. With two that compress, the size of the data between them is unknown."""
    for filter_id, parameters in filters:
        codec = CODECS.get(filter_id)
        if codec is None or not codec.is_available() or not codec.supports(parameters):
            return False
    return sum(CODECS[each.id].compresses for each in filters) <= 1


class ChunkDecoder:
    """The decoder of chunks that went through these filters, for which `can_decode` must hold."""

    def __init__(self, filters: Sequence[Filter]) -> None:
        self.has_filters = bool(filters)
        steps, added = [], 0
        for number, each in enumerate(filters):
            codec = CODECS[each.id]
            steps.append((1 << number, codec, each.parameters, added))
            added += codec.added_bytes
        #: Last filter first: its bit in a chunk's mask, its codec, its parameters, and what earlier filters add.
        self._steps = steps[::-1]

    def decode(self, data: Bytes, filter_mask: int, target: memoryview) -> Bytes:
        """A chunk's decoded bytes, as many as `target` has room for. They may lie in `target`, or elsewhere.

        Bit i of `filter_mask` says that filter i was not applied to this chunk.
        """
        size = len(target)
        for bit, codec, parameters, added in self._steps:
            if filter_mask & bit:
                continue
            room = size + added if codec.compresses else max(len(data) - codec.added_bytes, 0)
            data = codec.decode(data, parameters, target if bit == 1 and room == size else np.empty(room, "u1").data)
        if len(data) != size:
            raise damaged_chunk(f"it holds {len(data):,} bytes instead of {size:,}")
        return data

    def decode_into(self, data: Bytes, filter_mask: int, target: memoryview) -> None:
        """Fill `target` with a chunk's decoded bytes."""
        decoded = self.decode(data, filter_mask, target)
        if decoded is not target:
            target[:] = decoded
