"""Reading rows from the offsets that the scan found, without HDF5."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorgen.errors import ReadError
from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.hdf5.filters import Bytes, decode
from tensorgen.hdf5.geometry import ChunkGeometry
from tensorgen.hdf5.handles import OpenFiles
from tensorgen.hdf5.index import OFFSET, UNWRITTEN
from tensorgen.hdf5.maps import MappedFiles
from tensorgen.util.arrays import Array, Integers
from tensorgen.util.counters import DECODE, READ, ReadCounters
from tensorgen.util.sizes import GiB, KiB

# Larger rows are copied one by one, which is never more than once.
_LARGEST_GATHERED_ROW = 16 * KiB
_LARGEST_READ = 1 * GiB


def plain_offsets(source: ShardedDataset, shards: Integers, rows: Integers, size: int | Integers) -> Integers:
    """Where each of these plain rows of `size` bytes lies in its file, or `UNWRITTEN`."""
    if source.origins is not None:
        return source.origins[shards] + rows * size
    chunks, rows = np.divmod(rows, source.chunk_rows[shards])
    starts = source.column.table[:, OFFSET][source.column.first[shards] + chunks]
    return np.where(starts == UNWRITTEN, UNWRITTEN, starts + rows * size)


class DirectReader:
    def __init__(self, handles: OpenFiles, maps: MappedFiles | None, tally: ReadCounters) -> None:
        self._handles = handles
        self._maps = maps
        self._tally = tally

    def gather(self, source: ShardedDataset, like: ChunkGeometry, shards: Integers, rows: Integers, out: Array) -> bool:
        """Small plain rows, all stored as `like` is, from memory maps. False if that cannot be done."""
        size, stored = like.row_bytes, like.storage.dtype
        if self._maps is None or not 0 < size <= _LARGEST_GATHERED_ROW:
            return False
        origins = source.origins if source.plain_alike and stored == out.dtype else None
        if origins is None or not self._maps.take(origins, shards, rows, out):
            offsets = plain_offsets(source, shards, rows, size)
            if source.origins is None and UNWRITTEN in offsets:
                return False
            gathered = self._maps.gather(shards, offsets, size)
            if gathered is None:
                return False
            out[...] = gathered.view(stored).reshape(out.shape)
        self._tally.bytes_read += size * len(rows)
        return True

    def read_row_chunks(
        self, source: ShardedDataset, shards: Integers, rows: Integers, out: Array, note: Callable[[int], None]
    ) -> list[int]:
        """Rows that are a chunk each. `note` is told each place as it is begun.

        This is `read_slab` with nothing in its loop but the work. Any place where something is unusual is
        left for that, and returned.
        """
        column, size, descriptor = source.column, source.row_bytes, self._handles.descriptor
        lines = column.table[column.first[shards] + rows].tolist()
        pipelines = [column.storages[kind].filters for kind in column.kind[shards].tolist()]
        target = out.reshape(-1).view(np.uint8).data
        left, enter, before = [], self._tally.enter, self._tally.bytes_read
        stage = enter(READ)
        for place, shard in enumerate(shards.tolist()):
            offset, stored, skipped = lines[place]
            note(place)
            try:
                enter(READ)
                data: Bytes = os.pread(descriptor(shard), stored, offset)
                enter(DECODE)
                data = decode(data, pipelines[place], skipped, size)
            except (ReadError, OSError):
                left.append(place)
                continue
            target[place * size : (place + 1) * size] = data
            self._tally.bytes_read += stored
        self._tally.chunks_decoded += len(lines) - len(left)
        self._tally.inflation += (len(lines) - len(left)) * size - (self._tally.bytes_read - before)
        enter(stage)
        return left

    def read_plain(self, geometry: ChunkGeometry, shard: int, offset: int, out: Array) -> None:
        """Consecutive plain rows, straight into `out` if it has the stored type."""
        storage = geometry.storage
        if offset == UNWRITTEN:
            out[...] = np.frombuffer(storage.fill, storage.dtype)[0]
            return
        mapped = self._maps.of(shard) if self._maps is not None else None
        if mapped is not None and out.size:
            out[...] = np.ndarray(out.shape, storage.dtype, mapped, offset)
            self._tally.bytes_read += out.size * storage.dtype.itemsize
            return
        target: Any = out if out.dtype == storage.dtype else np.empty(out.shape, storage.dtype)
        descriptor = self._handles.descriptor(shard)
        stage = self._tally.enter(READ)
        if target.nbytes > _LARGEST_READ or os.preadv(descriptor, [target], offset) != target.nbytes:
            read_fully(descriptor, offset, target.reshape(-1).view(np.uint8).data)
        self._tally.enter(stage)
        self._tally.bytes_read += target.nbytes
        if target is not out:
            out[...] = target

    def read_slab(
        self, source: ShardedDataset, shard: int, slab: int, rows: slice | Integers, out: Array, bands: range | None
    ) -> None:
        """Decode a slab's chunks, or those of some bands, and put its `rows` into `out`."""
        geometry = source.geometry(shard)
        storage, count = geometry.storage, geometry.slab_chunks
        first = source.column.first.item(shard) + slab * count
        low, high = 0, count
        if bands is not None:
            low, high = bands.start * count // geometry.bands, bands.stop * count // geometry.bands
        descriptor = self._handles.descriptor(shard)
        lines = source.column.table[first + low : first + high].tolist()
        tally = self._tally
        stage = tally.enter(READ)
        for (offset, size, skipped), (place, inside) in zip(lines, geometry.tiles[low:high], strict=True):
            target = out if count == 1 else out[(slice(None), *place)]
            if offset == UNWRITTEN:
                target[...] = np.frombuffer(storage.fill, storage.dtype)[0]
                continue
            tally.enter(READ)
            stored: bytes | memoryview = os.pread(descriptor, min(size, _LARGEST_READ), offset)
            if len(stored) != size:
                stored = read_fully(descriptor, offset, memoryview(bytearray(size)))
            tally.enter(DECODE if storage.filters else READ)
            data = decode(stored, storage.filters, skipped, geometry.chunk_bytes)
            tally.inflation += geometry.chunk_bytes - size
            tally.bytes_read += size
            tally.chunks_decoded += 1
            chunk = np.ndarray(geometry.chunks, storage.dtype, data)
            if geometry.whole_rows:
                target[...] = chunk[rows]
            else:
                _copy_tile(target, chunk[(rows, *inside)])
        tally.enter(stage)


def read_fully(descriptor: int, offset: int, into: memoryview) -> memoryview:
    done = 0
    while done < len(into):
        count = os.preadv(descriptor, [into[done : done + _LARGEST_READ]], offset + done)
        if not count:
            raise ReadError("the file is truncated")
        done += count
    return into


def _copy_tile(target: Array, tile: Array) -> None:
    """Copy a chunk into its place. NumPy is slow over many short runs, so they are made single elements."""
    run = tile.shape[-1]
    if target.dtype == tile.dtype and run > 1:
        element = np.dtype((np.void, run * tile.itemsize))
        target.view(element)[...] = tile.view(element)
    else:
        target[...] = tile
