"""Keeping decoded chunks that several samples need, where the order does not bring those samples together."""

from __future__ import annotations

from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.util.arrays import Array, Bytes, Flags, Integers

_NO_ROW = -1


class SharedChunks(NamedTuple):
    """Shared memory with a fixed row for each of some chunks of one dataset.

    Any worker may fill a row, and nothing is evicted: in a shuffled order, no choice of chunks is better than another.
    Two workers that fill one row write the same bytes, and one that is killed has not set its flag, so none locks.
    """

    #: For each shard, the row of its first chunk, which the others follow. Chunks past the last row have none.
    first_rows: Integers
    rows: Array
    #: For each row, whether it holds its chunk.
    is_filled: Array


class RecentChunks:
    """The chunks that one process has used last, up to `capacity` bytes, for samples that are read in order."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._chunks: OrderedDict[tuple[ShardedDataset, int], bytes] = OrderedDict()
        self._bytes = 0

    def __contains__(self, key: tuple[ShardedDataset, int]) -> bool:
        return key in self._chunks

    def get(self, key: tuple[ShardedDataset, int]) -> bytes | None:
        if key not in self._chunks:
            return None
        self._chunks.move_to_end(key)
        return self._chunks[key]

    def put(self, key: tuple[ShardedDataset, int], chunk: Bytes) -> None:
        if len(chunk) <= self.capacity:
            self._chunks[key] = bytes(chunk)
            self._bytes += len(chunk)
            while self._bytes > self.capacity:
                self._bytes -= len(self._chunks.popitem(last=False)[1])


class ChunkCache:
    """One process's cache of one dataset's decoded chunks, each known by its line in the chunk table."""

    def __init__(self, dataset: ShardedDataset, shared: SharedChunks | None, recent: RecentChunks) -> None:
        self._dataset = dataset
        self._shared = shared
        self._recent = recent
        #: The shared rows that this process has filled, and of which the others do not know yet.
        self._unpublished: set[int] = set()

    def shared_rows(self, lines: Integers) -> Integers:
        """What `get` and `put` need besides each of these lines: its chunk's row in shared memory, if it has one."""
        if self._shared is None:
            return np.full(len(lines), _NO_ROW)
        table_starts = self._dataset.index.table_starts
        shards = table_starts.searchsorted(lines, "right") - 1
        rows = self._shared.first_rows[shards] + lines - table_starts[shards]
        return np.where(rows < len(self._shared.rows), rows, _NO_ROW)

    def has(self, lines: Integers) -> Flags:
        """For each of these lines, whether its chunk is cached now."""
        rows = self.shared_rows(lines)
        found = np.array([(self._dataset, line) in self._recent for line in lines.tolist()], bool)
        if self._shared is not None:
            is_shared = rows != _NO_ROW
            found[is_shared] = self._shared.is_filled[rows[is_shared]] > 0
        found |= np.isin(rows, list(self._unpublished))
        return found

    def get(self, line: int, shared_row: int, size: int) -> Bytes | None:
        if self._shared is None or shared_row == _NO_ROW:
            return self._recent.get((self._dataset, line))
        if self._shared.is_filled[shared_row] or shared_row in self._unpublished:
            return self._shared.rows[shared_row, :size].data
        return None

    def put(self, line: int, shared_row: int, chunk: Bytes) -> None:
        if self._shared is None or shared_row == _NO_ROW:
            self._recent.put((self._dataset, line), chunk)
        else:
            self._shared.rows[shared_row].data[: len(chunk)] = chunk
            self._unpublished.add(shared_row)

    def publish(self, *, is_confirmed: bool) -> None:
        """Let other workers use the rows filled since the last call, if their files have been found unchanged."""
        if self._shared is not None and self._unpublished and is_confirmed:
            self._shared.is_filled[list(self._unpublished)] = True
        self._unpublished.clear()
