"""Telling the kernel what is about to be read, so that slow storage has many reads in flight."""

from __future__ import annotations

import contextlib
import os
import resource
from collections.abc import Sequence

import numpy as np

from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.hdf5.direct import plain_offsets
from tensorgen.hdf5.handles import OpenFiles
from tensorgen.hdf5.index import OFFSET, SIZE, UNWRITTEN
from tensorgen.util.arrays import Integers, ranges
from tensorgen.util.sizes import KiB

Extents = tuple[Integers, Integers, Integers]

# Reading across a gap this small costs less than another request.
_GAP = 16 * KiB
# Linux silently shortens a request to the device's largest, which is seldom below this.
_LARGEST_REQUEST = 256 * KiB
# Where all the data fits in memory, its neighbours will be wanted this epoch and will still be there.
_GRAIN = 256 * KiB
_WARM_READS = 4
# Windows this long are long reads, for which the kernel reads ahead by itself.
_MOST_ROWS = 1 << 16


def row_extents(dataset: ShardedDataset, shards: Integers, rows: Integers) -> Extents:
    """The shard, offset and size of each stretch that these rows need. Boxes are not foreseen."""
    if rows.ndim > 1:
        shards, rows = shards.repeat(rows.shape[1]), rows.ravel()
        if len(rows) > _MOST_ROWS:
            shards, rows = shards[:0], rows[:0]
    sizes = dataset.plain_row_bytes[shards]
    plain = sizes > 0
    offsets = plain_offsets(dataset, shards[plain], rows[plain], sizes[plain])
    chunks = slab_extents(dataset, shards[~plain], rows[~plain], rows[~plain] + 1)
    return _join([(shards[plain], offsets, sizes[plain]), chunks])


def slab_extents(dataset: ShardedDataset, shards: Integers, starts: Integers, stops: Integers) -> Extents:
    """The same for runs of rows, where they are not plain."""
    step = dataset.chunk_rows[shards]
    per_slab = np.where(dataset.plain_row_bytes[shards] > 0, 0, dataset.slab_chunks[shards])
    counts = ((stops - 1) // step - starts // step + 1) * per_slab
    lines = dataset.index.chunk_table[ranges(dataset.index.table_starts[shards] + starts // step * per_slab, counts)]
    return np.repeat(shards, counts), lines[:, OFFSET], lines[:, SIZE]


def merge(extents: Extents, grain: int = 1) -> list[tuple[int, int, int]]:
    """Sorted, disjoint (shard, start, stop) that cover the extents, widened to multiples of `grain`."""
    shards, offsets, sizes = (array[extents[1] != UNWRITTEN] for array in extents)
    order = np.lexsort((offsets, shards))
    starts, stops = offsets // grain * grain, -(-(offsets + sizes) // grain) * grain
    merged: list[tuple[int, int, int]] = []
    for shard, start, stop in zip(*(array[order].tolist() for array in (shards, starts, stops)), strict=True):
        if merged and merged[-1][0] == shard and start <= merged[-1][2] + _GAP:
            merged[-1] = shard, merged[-1][1], max(stop, merged[-1][2])
        else:
            merged.append((shard, start, stop))
    return merged


def _join(extents: Sequence[Extents]) -> Extents:
    shards, offsets, sizes = (np.concatenate(arrays) for arrays in zip(*extents, strict=True))
    return shards, offsets, sizes


class ReadAhead:
    """Advises while reads have to wait for storage. On cached data, advice would cost more than reading."""

    def __init__(self, handles: OpenFiles, *, fits_in_memory: bool) -> None:
        self._handles = handles
        self._grain = _GRAIN if fits_in_memory else 1
        self._possible = hasattr(os, "posix_fadvise") and hasattr(resource, "RUSAGE_THREAD")
        self._warm_reads = 0
        self._waits = 0

    def begin(self) -> bool:
        """Note that reading starts, and say whether it should be advised."""
        if not self._possible:
            return False
        self._waits = _waits()
        return self._warm_reads < _WARM_READS

    def end(self) -> None:
        if self._possible:
            self._warm_reads = self._warm_reads + 1 if _waits() == self._waits else 0

    def advise(self, extents: Sequence[Extents]) -> None:
        for shard, start, stop in merge(_join(extents), self._grain):
            with contextlib.suppress(OSError):  # The read itself will say what is wrong.
                descriptor = self._handles.descriptor(shard)
                for at in range(start, stop, _LARGEST_REQUEST):
                    os.posix_fadvise(descriptor, at, min(stop - at, _LARGEST_REQUEST), os.POSIX_FADV_WILLNEED)


def _waits() -> int:
    """A number that grows when this thread reads from a device, or sleeps as it does on a network."""
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_inblock + usage.ru_majflt + usage.ru_nvcsw
