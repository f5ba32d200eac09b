"""Reading rows from the offsets that the scan found, without HDF5."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorgen.faults import (
    Cause,
    FaultKind,
    ReadError,
)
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


def plain_offsets(dataset: ShardedDataset, shards: Integers, rows: Integers, size: int | Integers) -> Integers:
    """Where each of these plain rows of `size` bytes lies in its file, or `UNWRITTEN`."""
    if dataset.base_offsets is not None:
        return dataset.base_offsets[shards] + rows * size
    chunks, rows = np.divmod(rows, dataset.chunk_rows[shards])
    starts = dataset.index.chunk_table[:, OFFSET][dataset.index.table_starts[shards] + chunks]
    return np.where(starts == UNWRITTEN, UNWRITTEN, starts + rows * size)


class DirectReader:
    def __init__(self, handles: OpenFiles, maps: MappedFiles | None, counters: ReadCounters) -> None:
        self._handles = handles
        self._maps = maps
        self._counters = counters

    def gather(
        self, dataset: ShardedDataset, like: ChunkGeometry, shards: Integers, rows: Integers, out: Array
    ) -> bool:
        """Small plain rows, all stored as `like` is, from memory maps. False if that cannot be done."""
        size, stored = like.row_bytes, like.format.dtype
        if self._maps is None or not 0 < size <= _LARGEST_GATHERED_ROW:
            return False
        base_offsets = dataset.base_offsets if dataset.plain_alike and stored == out.dtype else None
        if base_offsets is None or not self._maps.take(base_offsets, shards, rows, out):
            offsets = plain_offsets(dataset, shards, rows, size)
            if dataset.base_offsets is None and UNWRITTEN in offsets:
                return False
            gathered = self._maps.gather(shards, offsets, size)
            if gathered is None:
                return False
            out[...] = gathered.view(stored).reshape(out.shape)
        self._counters.bytes_read += size * len(rows)
        return True

    def read_row_chunks(
        self, dataset: ShardedDataset, shards: Integers, rows: Integers, out: Array, note: Callable[[int], None]
    ) -> list[int]:
        """Rows that are a chunk each. `note` is told each place as it is begun.

        This is `read_slab` with nothing in its loop but the work. Any place where something is unusual is
        left for that, and returned.
        """
        dataset_index, size, descriptor = dataset.index, dataset.row_bytes, self._handles.descriptor
        lines = dataset_index.chunk_table[dataset_index.table_starts[shards] + rows].tolist()
        pipelines = [dataset_index.formats[kind].filters for kind in dataset_index.format_ids[shards].tolist()]
        target = out.reshape(-1).view(np.uint8).data
        left, enter, before = [], self._counters.enter_phase, self._counters.bytes_read
        phase = enter(READ)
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
            self._counters.bytes_read += stored
        self._counters.chunks_decoded += len(lines) - len(left)
        self._counters.inflation += (len(lines) - len(left)) * size - (self._counters.bytes_read - before)
        enter(phase)
        return left

    def read_plain(self, geometry: ChunkGeometry, shard: int, offset: int, out: Array) -> None:
        """Consecutive plain rows, straight into `out` if it has the stored type."""
        dataset_format = geometry.format
        if offset == UNWRITTEN:
            out[...] = np.frombuffer(dataset_format.fill, dataset_format.dtype)[0]
            return
        mapped = self._maps.of(shard) if self._maps is not None else None
        if mapped is not None and out.size:
            out[...] = np.ndarray(out.shape, dataset_format.dtype, mapped, offset)
            self._counters.bytes_read += out.size * dataset_format.dtype.itemsize
            return
        target: Any = out if out.dtype == dataset_format.dtype else np.empty(out.shape, dataset_format.dtype)
        descriptor = self._handles.descriptor(shard)
        phase = self._counters.enter_phase(READ)
        if target.nbytes > _LARGEST_READ or os.preadv(descriptor, [target], offset) != target.nbytes:
            read_fully(descriptor, offset, target.reshape(-1).view(np.uint8).data)
        self._counters.enter_phase(phase)
        self._counters.bytes_read += target.nbytes
        if target is not out:
            out[...] = target

    def read_slab(
        self, dataset: ShardedDataset, shard: int, slab: int, rows: slice | Integers, out: Array, bands: range | None
    ) -> None:
        """Decode a slab's chunks, or those of some bands, and put its `rows` into `out`."""
        geometry = dataset.geometry(shard)
        dataset_format, count = geometry.format, geometry.slab_chunks
        first = dataset.index.table_starts.item(shard) + slab * count
        low, high = 0, count
        if bands is not None:
            low, high = bands.start * count // geometry.bands, bands.stop * count // geometry.bands
        descriptor = self._handles.descriptor(shard)
        lines = dataset.index.chunk_table[first + low : first + high].tolist()
        counters = self._counters
        phase = counters.enter_phase(READ)
        for (offset, size, skipped), (place, inside) in zip(lines, geometry.tiles[low:high], strict=True):
            target = out if count == 1 else out[(slice(None), *place)]
            if offset == UNWRITTEN:
                target[...] = np.frombuffer(dataset_format.fill, dataset_format.dtype)[0]
                continue
            counters.enter_phase(READ)
            stored: bytes | memoryview = os.pread(descriptor, min(size, _LARGEST_READ), offset)
            if len(stored) != size:
                stored = read_fully(descriptor, offset, memoryview(bytearray(size)))
            counters.enter_phase(DECODE if dataset_format.filters else READ)
            data = decode(stored, dataset_format.filters, skipped, geometry.chunk_bytes)
            counters.inflation += geometry.chunk_bytes - size
            counters.bytes_read += size
            counters.chunks_decoded += 1
            chunk = np.ndarray(geometry.chunks, dataset_format.dtype, data)
            if geometry.whole_rows:
                target[...] = chunk[rows]
            else:
                _copy_tile(target, chunk[(rows, *inside)])
        counters.enter_phase(phase)


def read_fully(descriptor: int, offset: int, into: memoryview) -> memoryview:
    done = 0
    while done < len(into):
        count = os.preadv(descriptor, [into[done : done + _LARGEST_READ]], offset + done)
        if not count:
            raise ReadError(Cause(FaultKind.UNREADABLE, "the file is truncated"))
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
