"""One dataset across all shards, seen as rows. Where a file is one sample, it has one row."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tensorgen.hdf5.describe import grid_of
from tensorgen.hdf5.index import OFFSET, UNWRITTEN, Column, Integers, Shape, Storage

Box = tuple[slice, ...]


class Geometry:
    """How the rows of one storage fall into chunks. A slab is the chunks that hold the same rows."""

    def __init__(self, storage: Storage, whole_file: bool) -> None:
        lead = (1,) if whole_file else ()
        shape = lead + storage.shape
        self.storage = storage
        self.rows = shape[0]
        self.row_shape = shape[1:]
        self.row_bytes = math.prod(self.row_shape) * storage.dtype.itemsize
        self.chunks = lead + storage.chunks if storage.chunks else tuple(max(size, 1) for size in shape)
        self.chunk_bytes = math.prod(self.chunks) * storage.dtype.itemsize
        self.grid = grid_of(shape, self.chunks)[1:]
        self.slab_chunks = math.prod(self.grid)
        #: A slab can be decoded in this many pieces, cut along its second axis.
        self.bands = self.grid[0] if self.grid else 1
        self.whole_rows = self.chunks[1:] == self.row_shape
        #: Whether each row is one run of plain bytes in the file.
        self.plain = not storage.needs_h5py and not storage.filters and self.whole_rows
        shared = storage.chunks is not None and not self.plain and self.row_bytes > 0
        #: How many rows must be decoded to get one.
        self.rows_decoded_together = max(min(self.chunks[0], self.rows), 1) if shared else 1

    @cached_property
    def tiles(self) -> list[tuple[Box, Box]]:
        """For each chunk of a slab, where it goes in a row, and how much of it lies inside the dataset."""
        axes = [
            [(slice(at, min(at + step, size)), slice(min(step, size - at))) for at in range(0, size, step)]
            for size, step in zip(self.row_shape, self.chunks[1:], strict=True)
        ]
        return [
            (tuple(place for place, _ in tile), tuple(inside for _, inside in tile))
            for tile in itertools.product(*axes)
        ]

    def band(self, part: int, parts: int) -> range:
        """The bands of a slab that fall to one of several tasks."""
        return range(self.bands * part // parts, self.bands * (part + 1) // parts)


@dataclass(frozen=True)
class Source:
    name: str
    column: Column
    whole_file: bool
    #: The type that is delivered: native, and able to hold every shard's values.
    dtype: np.dtype[Any]
    #: The shape of a sample, or None if samples differ in shape.
    shape: Shape | None

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, (self.name, self.column, self.whole_file, self.dtype, self.shape)

    @cached_property
    def geometries(self) -> list[Geometry]:
        return [Geometry(storage, self.whole_file) for storage in self.column.storages]

    @cached_property
    def row_bytes(self) -> int:
        """The bytes of a delivered sample; of the largest, if they differ."""
        return max(math.prod(geometry.row_shape) for geometry in self.geometries) * self.dtype.itemsize

    @cached_property
    def chunk_rows(self) -> Integers:
        """For each shard, the rows in a chunk."""
        return self.column.per_file([geometry.chunks[0] for geometry in self.geometries])

    @cached_property
    def slab_chunks(self) -> Integers:
        """For each shard, the lines that a slab has in the chunk table."""
        return self.column.per_file([0 if g.storage.needs_h5py else g.slab_chunks for g in self.geometries])

    @cached_property
    def plain(self) -> Integers:
        """For each shard, the bytes of a stored row if its rows are plain, and otherwise 0."""
        return self.column.per_file([g.row_bytes if g.plain else 0 for g in self.geometries])

    @cached_property
    def plain_types(self) -> list[tuple[Geometry, Integers]]:
        """For each type that plain rows are stored in: one such geometry, and a flag for each shard."""
        examples = {geometry.storage.dtype: geometry for geometry in self.geometries if geometry.plain}
        return [
            (like, self.column.per_file([g.plain and g.storage.dtype == dtype for g in self.geometries]))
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
            g.chunks == (1, *self.shape) and g.storage.dtype == self.dtype and not (g.plain or g.storage.needs_h5py)
            for g in self.geometries
        )

    @cached_property
    def rows_decoded_together(self) -> Integers:
        return self.column.per_file([geometry.rows_decoded_together for geometry in self.geometries])

    def geometry(self, shard: int) -> Geometry:
        return self.geometries[self.column.kind.item(shard)]
