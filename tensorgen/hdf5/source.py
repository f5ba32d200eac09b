"""One dataset across all shards, seen as rows. Where a shard is one sample, it has one row."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgen.hdf5.describe import grid_of
from tensorgen.hdf5.index import OFFSET, UNWRITTEN, Column, Flags, Integers, Shape, Storage, Want
from tensorgen.hdf5.view import Positions, View
from tensorgen.sizes import KiB, MiB

Box = tuple[slice, ...]

# Rows on a later axis of contiguous data lie in thin stripes. So many are read together that a stripe has the
# first size, unless they would take more than the second.
_STRIPE_BYTES, _STRIPED_BYTES = 4 * KiB, 4 * MiB


class Geometry:
    """How the rows of one storage fall into chunks. A slab is the chunks that hold the same rows."""

    def __init__(self, storage: Storage, view: View) -> None:
        if storage.fault:
            view = View(None)
        self.storage = storage
        self.rows, self.stored_shape = view.split(storage.shape)
        self.axis = None if view.axis is None else view.axis % len(storage.shape)
        #: Whether a row is read as a box: it is less than a stored row, or lies along a later axis.
        self.boxed = bool(self.axis or view.part or view.patch)
        #: What is taken along each axis of a stored row.
        self.box: list[Positions]
        self.box, self.row_shape = view.box(self.stored_shape)
        self.row_bytes = math.prod(self.row_shape) * storage.dtype.itemsize
        chunk_rows, chunk_shape = view.split(storage.chunks or tuple(max(size, 1) for size in storage.shape))
        if self.axis and not storage.chunks:
            stripe = math.prod(storage.shape[self.axis + 1 :]) * storage.dtype.itemsize
            chunk_rows = max(min(_STRIPE_BYTES // max(stripe, 1), _STRIPED_BYTES // max(self.row_bytes, 1)), 1)
        self.chunks = (chunk_rows, *chunk_shape)
        self.chunk_bytes = math.prod(self.chunks) * storage.dtype.itemsize
        self.grid = grid_of(self.stored_shape, chunk_shape)
        self.slab_chunks = math.prod(self.grid)
        #: A slab can be decoded in this many pieces, cut along its second axis.
        self.bands = self.grid[0] if self.grid and not self.boxed else 1
        self.whole_rows = chunk_shape == self.stored_shape
        #: Whether whole slabs are read through the chunk table.
        self.direct = not (storage.needs_h5py or storage.held or storage.fault or self.boxed)
        unfiltered = not storage.needs_h5py and not storage.filters and self.whole_rows
        #: Whether each row is one run of plain bytes in the file.
        self.plain = self.direct and unfiltered
        shared = (bool(self.axis) or (storage.chunks is not None and not unfiltered)) and self.row_bytes > 0
        #: How many rows must be decoded to get one.
        self.rows_decoded_together = max(min(chunk_rows, self.rows), 1) if shared else 1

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
    want: Want
    column: Column
    view: View
    #: The type that is delivered: native, and able to hold every shard's values. `str` for text of any length.
    dtype: np.dtype[Any]
    #: The shape of a row, or None if rows differ in shape or in the length of their text.
    shape: Shape | None

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def geometries(self) -> list[Geometry]:
        return [Geometry(storage, self.view) for storage in self.column.storages]

    @cached_property
    def lacking(self) -> Flags | None:
        """For each shard, whether it has nothing to read. None if that is true of none."""
        return self.column.lacking if any(storage.fault for storage in self.column.storages) else None

    @cached_property
    def held(self) -> NDArray[Any] | None:
        """Every shard's one row, if the scan took them all and they are alike."""
        column = self.column
        if self.shape is None or self.view != View(None) or not all(s.held or s.fault for s in column.storages):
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
    def plain_types(self) -> list[tuple[Geometry, Integers]]:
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

    def geometry(self, shard: int) -> Geometry:
        return self.geometries[self.column.kind.item(shard)]
