"""Reading a few stored rows with no read plan, whose array operations cost more than such a read does."""

from __future__ import annotations

import numpy as np

from tensorgen.hdf5.chunk_cache import RecentChunks
from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.hdf5.geometry import ChunkGeometry
from tensorgen.hdf5.index import OFFSET, UNWRITTEN, ShardIndex
from tensorgen.storage.base import ByteRanges, RangeReads, ReadOptions
from tensorgen.util.arrays import Array, Bytes
from tensorgen.util.counters import ReadCounters


class SingleReader:
    """One process's reader of a row, or a run of rows, at a time. It reads only datasets that it `supports`.

    It blames no sample and explains no fault: whoever meets an error reads those rows again with a `ShardReader`.
    Nothing that it has read may be used unless `is_unchanged` then holds for the shard.
    """

    def __init__(self, index: ShardIndex, reader_count: int, recent: RecentChunks) -> None:
        self._index = index
        self._files = index.range_reader(ReadOptions(False, reader_count), ReadCounters())
        self._recent = recent
        self._file, self._offset, self._size = self._range = ByteRanges(*np.zeros((3, 1), np.int64))

    @staticmethod
    def supports(dataset: ShardedDataset) -> bool:
        """Whether, in every shard, the index has its values or leads to whole rows that were written."""
        if len(dataset.stored_in) > 1 or dataset.key.is_split or dataset.index_number or dataset.shape is None:
            return False
        if dataset.inline_rows is not None:
            return True
        is_direct = all(geometry.direct and geometry.row_bytes for geometry in dataset.geometries)
        return is_direct and UNWRITTEN not in dataset.index.chunk_table[:, OFFSET]

    def read(self, dataset: ShardedDataset, shard: int, row: int, out: Array) -> None:
        """Fill `out` with the rows from `row` on."""
        if dataset.inline_rows is not None:
            out[0] = dataset.inline_rows[shard]
            return
        geometry, table = dataset.geometry(shard), dataset.index.chunk_table
        slab_rows, stored_type = geometry.chunks[0], geometry.format.dtype
        first_line, done = dataset.index.table_starts.item(shard), 0
        while done < len(out):
            slab, first = divmod(row + done, slab_rows)
            target = out[done : done + slab_rows - first]
            line = first_line + slab * geometry.slab_chunks
            if geometry.plain:
                offset = table.item(line, OFFSET) + first * geometry.row_bytes
                reads = self._reads(shard, offset, len(target) * geometry.row_bytes)
                if stored_type == out.dtype and stored_type.kind in "iuf":
                    reads.read_into(0, target.data.cast("B"))
                else:
                    target[...] = np.ndarray(target.shape, stored_type, reads.read(0))
            else:
                rows = slice(first, first + len(target))
                for tile_line, (place, inside) in enumerate(geometry.tiles, line):
                    chunk: Array = np.ndarray(
                        geometry.chunks, stored_type, self._chunk(dataset, geometry, shard, tile_line)
                    )
                    target[(slice(None), *place)] = chunk[(rows, *inside)]
            done += len(target)

    def is_unchanged(self, shard: int) -> bool:
        """Whether a shard's file is just as it was scanned, and so needs no closer look."""
        return not self._index.changed_file(shard) and not self._index.watch.accepted

    def close(self) -> None:
        self._files.close()

    def _chunk(self, dataset: ShardedDataset, geometry: ChunkGeometry, shard: int, line: int) -> Bytes:
        """The decoded bytes of the chunk on this line of the chunk table."""
        if (kept := self._recent.get((dataset, line))) is not None:
            return kept
        offset, size, filter_mask = dataset.index.chunk_table[line].tolist()
        stored = self._reads(shard, offset, size).read(0)
        decoded = geometry.decoder.decode(stored, filter_mask, np.empty(geometry.chunk_bytes, np.uint8).data)
        if geometry.rows_decoded_together > 1:
            self._recent.put((dataset, line), decoded)
        return decoded

    def _reads(self, shard: int, offset: int, size: int) -> RangeReads:
        self._file[0], self._offset[0], self._size[0] = self._index.file_of_shard.item(shard), offset, size
        return self._files.read_ranges(self._range)
