"""Reading a few stored rows with no read plan, whose array operations cost more than such a read does."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from tensorgen.hdf5.chunk_cache import RecentChunks
from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.hdf5.index import OFFSET, UNWRITTEN, ShardIndex
from tensorgen.storage.base import ReadOptions
from tensorgen.util.arrays import Array, Bytes, Shape
from tensorgen.util.counters import ReadCounters

#: A function from a shard and a row to a new array of the rows that begin there.
ReadRows = Callable[[int, int], Array]


class SingleReader:
    """One process's reader of a row, or a run of rows, at a time.

    It blames no sample and explains no fault: whoever meets an error reads those rows again with a `ShardReader`.
    Nothing that it has read may be used unless `is_unchanged` then holds for the shard.
    """

    def __init__(self, index: ShardIndex, reader_count: int, recent: RecentChunks) -> None:
        self._index = index
        self._files = index.range_reader(ReadOptions(False, reader_count), ReadCounters())
        self._recent = recent

    def rows_of(self, dataset: ShardedDataset, count: int, shape: Shape) -> ReadRows | None:
        """The function that reads `count` rows of a dataset, in this shape. None if only a `ShardReader` can."""
        if dataset.key.is_split or dataset.index_number or dataset.shape is None:
            return None
        if (inline_rows := dataset.inline_rows) is not None:
            return lambda shard, _: inline_rows[shard, ...].copy()
        if UNWRITTEN in dataset.index.chunk_table[:, OFFSET] or not all(
            g.direct and g.row_bytes and (g.plain or 2 * g.slab_chunks * g.chunk_bytes <= self._recent.capacity)
            for g in dataset.geometries
        ):
            return None
        bases, dtype, row_bytes = dataset.base_offsets, dataset.dtype, dataset.row_bytes
        if bases is None or not dataset.plain_alike or dataset.geometries[0].format.dtype != dtype:
            return partial(self._read_slabs, dataset, count, shape)
        read_range, files, size = self._files.read_range, self._index.file_of_shard, count * row_bytes

        def read_stretch(shard: int, row: int) -> Array:
            stored = np.empty(size, np.uint8)
            read_range(files.item(shard), bases.item(shard) + row * row_bytes, stored.data)
            return np.ndarray(shape, dtype, stored)

        return read_stretch

    def is_unchanged(self, shard: int) -> bool:
        """Whether a shard's file is just as it was scanned, and so needs no closer look."""
        return not self._index.changed_file(shard) and not self._index.watch.accepted

    def close(self) -> None:
        self._files.close()

    def _read_slabs(self, dataset: ShardedDataset, count: int, shape: Shape, shard: int, row: int) -> Array:
        geometry, table = dataset.geometry(shard), dataset.index.chunk_table
        slab_rows, stored_type = geometry.chunks[0], geometry.format.dtype
        out, done = np.empty((count, *geometry.row_shape), dataset.dtype), 0
        while done < count:
            slab, first = divmod(row + done, slab_rows)
            target = out[done : done + slab_rows - first]
            first_line = dataset.index.table_starts.item(shard) + slab * geometry.slab_chunks
            if geometry.plain:
                offset = table.item(first_line, OFFSET) + first * geometry.row_bytes
                stored = self._read(shard, offset, len(target) * geometry.row_bytes)
                target[...] = np.ndarray(target.shape, stored_type, stored)
            else:
                rows = slice(first, first + len(target))
                for line, (place, inside) in enumerate(geometry.tiles, first_line):
                    chunk: Array = np.ndarray(
                        geometry.chunks, stored_type, self._chunk(dataset, shard, line, count > 1)
                    )
                    target[(slice(None), *place)] = chunk[(rows, *inside)]
            done += len(target)
        return out.reshape(shape)

    def _chunk(self, dataset: ShardedDataset, shard: int, line: int, is_window: bool) -> Bytes:
        """The decoded bytes of the chunk on this line of the chunk table. They are kept if others need them."""
        if (kept := self._recent.get((dataset, line))) is not None:
            return kept
        geometry, (offset, size, filter_mask) = dataset.geometry(shard), dataset.index.chunk_table[line].tolist()
        scratch = np.empty(geometry.chunk_bytes, np.uint8).data
        decoded = geometry.decoder.decode(self._read(shard, offset, size), filter_mask, scratch)
        if geometry.rows_decoded_together > 1 or is_window:
            self._recent.put((dataset, line), decoded)
        return decoded

    def _read(self, shard: int, offset: int, size: int) -> memoryview:
        stored = np.empty(size, np.uint8).data
        self._files.read_range(self._index.file_of_shard.item(shard), offset, stored)
        return stored
