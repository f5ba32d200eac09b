"""One dataset across all shards, seen as rows. Where a shard is one sample, it has one row."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgen.hdf5.geometry import ChunkGeometry
from tensorgen.hdf5.index import OFFSET, UNWRITTEN, DatasetIndex, DatasetKey
from tensorgen.hdf5.sample_slice import SampleSlice
from tensorgen.util.arrays import Flags, Integers, Shape


@dataclass(frozen=True)
class ShardedDataset:
    want: DatasetKey
    column: DatasetIndex
    view: SampleSlice
    #: The type that is delivered: native, and able to hold every shard's values. `str` for text of any length.
    dtype: np.dtype[Any]
    #: The shape of a row, or None if rows differ in shape or in the length of their text.
    shape: Shape | None

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardedDataset, tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def geometries(self) -> list[ChunkGeometry]:
        return [ChunkGeometry(storage, self.view) for storage in self.column.storages]

    @cached_property
    def lacking(self) -> Flags | None:
        """For each shard, whether it has nothing to read. None if that is true of none."""
        return self.column.lacking if any(storage.fault for storage in self.column.storages) else None

    @cached_property
    def held(self) -> NDArray[Any] | None:
        """Every shard's one row, if the scan took them all and they are alike."""
        column = self.column
        if self.shape is None or self.view != SampleSlice(None) or not all(s.held or s.fault for s in column.storages):
            return None
        rows = np.zeros((len(column.kind), *self.shape), self.dtype)
        for kind, storage in enumerate(column.storages):
            if storage.held and (size := self.geometries[kind].row_bytes):
                shards = np.flatnonzero(column.kind == kind)
                stored = column.held[column.held_first[shards, np.newaxis] + np.arange(size)]
                rows[shards] = stored.view(storage.dtype).reshape(-1, *self.shape)
        return rows

    @cached_property
    def row_bytes(self) -> int:
        """The bytes of a delivered row; of the largest, if they differ."""
        return max(math.prod(geometry.row_shape) for geometry in self.geometries) * max(self.dtype.itemsize, 1)

    @cached_property
    def chunk_rows(self) -> Integers:
        """For each shard, the rows in a chunk."""
        return self.column.per_shard([geometry.chunks[0] for geometry in self.geometries])

    @cached_property
    def slab_chunks(self) -> Integers:
        """For each shard, the lines that a slab has in the chunk table."""
        return self.column.per_shard([g.slab_chunks if g.direct else 0 for g in self.geometries])

    @cached_property
    def plain(self) -> Integers:
        """For each shard, the bytes of a stored row if its rows are plain, and otherwise 0."""
        return self.column.per_shard([g.row_bytes if g.plain else 0 for g in self.geometries])

    @cached_property
    def plain_types(self) -> list[tuple[ChunkGeometry, Integers]]:
        """For each type that plain rows are stored in: one such geometry, and a flag for each shard."""
        examples = {geometry.storage.dtype: geometry for geometry in self.geometries if geometry.plain}
        return [
            (like, self.column.per_shard([g.plain and g.storage.dtype == dtype for g in self.geometries]))
            for dtype, like in examples.items()
        ]

    @cached_property
    def plain_alike(self) -> bool:
        """Whether the rows are plain in every shard, and of one type."""
        return len(self.plain_types) == 1 and all(geometry.plain for geometry in self.geometries)

    @cached_property
    def origins(self) -> Integers | None:
        """Where the dataset starts in each shard, if in all of them it is one written stretch."""
        offsets = self.column.table[:, OFFSET]
        return offsets.copy() if (np.diff(self.column.first) == 1).all() and UNWRITTEN not in offsets else None

    @cached_property
    def chunk_a_row(self) -> bool:
        """Whether, in every shard, each row is one filtered chunk of the delivered type and shape."""
        return self.shape is not None and all(
            g.chunks == (1, *self.shape) and g.storage.dtype == self.dtype and g.direct and not g.plain
            for g in self.geometries
        )

    @cached_property
    def rows_decoded_together(self) -> Integers:
        return self.column.per_shard([geometry.rows_decoded_together for geometry in self.geometries])

    def geometry(self, shard: int) -> ChunkGeometry:
        return self.geometries[self.column.kind.item(shard)]
