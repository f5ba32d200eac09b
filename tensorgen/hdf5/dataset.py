"""One dataset across all shards, seen as rows. Where a shard is one sample, it has one row."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgen.hdf5.geometry import ChunkGeometry
from tensorgen.hdf5.index import OFFSET, REFERENCE_BYTES, UNWRITTEN, DatasetIndex, DatasetKey
from tensorgen.hdf5.sample_slice import SampleSlice
from tensorgen.util.arrays import Flags, Integers, Shape


@dataclass(frozen=True, eq=False)
class ShardedDataset:
    """One dataset across all shards, with how it is cut into rows and the type that those are delivered in.

    Discovery makes it and workers read through it. Its properties are what the planner asks, each worked out once.
    """

    key: DatasetKey
    index: DatasetIndex
    sample_slice: SampleSlice
    #: The type that is delivered: native, and able to hold every shard's values. `str` for text of any length.
    dtype: np.dtype[Any]
    #: The shape of a row, or None if rows differ in shape or in the length of their text.
    shape: Shape | None
    #: Which `ShardIndex` it is in: 0 for the samples' own files, and others for files that are paired with them.
    index_number: int = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    @property
    def stored_in(self) -> tuple[ShardedDataset, ...]:
        """The datasets that hold its values: itself, unless its rows are split."""
        return (self,)

    @cached_property
    def geometries(self) -> list[ChunkGeometry]:
        return [ChunkGeometry(dataset_format, self.sample_slice) for dataset_format in self.index.formats]

    @cached_property
    def unreadable(self) -> Flags | None:
        """For each shard, whether it has nothing to read. None if that is true of none."""
        return self.index.unreadable if any(dataset_format.fault for dataset_format in self.index.formats) else None

    @cached_property
    def inline_rows(self) -> NDArray[Any] | None:
        """Every shard's one row, if the scan took them all and they are alike."""
        index = self.index
        all_inline = all(each.inline or each.fault for each in index.formats)
        if self.shape is None or self.sample_slice != SampleSlice(None) or not all_inline:
            return None
        rows = np.zeros((len(index.format_ids), *self.shape), self.dtype)
        for format_id, dataset_format in enumerate(index.formats):
            if dataset_format.inline and (size := self.geometries[format_id].row_bytes):
                shards = np.flatnonzero(index.format_ids == format_id)
                stored = index.inline_bytes[index.inline_starts[shards, np.newaxis] + np.arange(size)]
                rows[shards] = stored.view(dataset_format.dtype).reshape(-1, *self.shape)
        return rows

    @property
    def has_variable_length(self) -> bool:
        """Whether in any shard its elements are HDF5's variable-length sequences."""
        return any(each.variable_length for each in self.index.formats)

    @cached_property
    def heap_references(self) -> ShardedDataset | None:
        """Its references as a dataset of their own, if in every shard they lead to values of the delivered type."""
        readable = [geometry for geometry in self.geometries if not geometry.format.fault]
        shapes = {geometry.row_shape for geometry in readable}
        if len(shapes) != 1 or not all(
            g.format.in_heap and (g.format.is_text or g.format.dtype == self.dtype) for g in readable
        ):
            return None
        index = replace(self.index, formats=tuple(each.of_references() for each in self.index.formats))
        return replace(self, index=index, dtype=REFERENCE_BYTES, shape=shapes.pop())

    @cached_property
    def row_shapes(self) -> Integers | None:
        """For each format, the shape of a row. None if they differ in rank, or hold anything but numbers."""
        shapes = [geometry.row_shape for geometry in self.geometries]
        if len(set(map(len, shapes))) > 1 or (self.dtype.kind not in "biufc" and not self.dtype.names):
            return None
        return np.array(shapes, np.int64)

    @cached_property
    def with_repeated_chunks(self) -> ShardedDataset | None:
        """Itself, or its heap references, if samples share their compressed chunks and yet no block holds those.

        That is so for patches, and for rows that differ in shape.
        """
        stored = self.heap_references or self
        for geometry in stored.geometries:
            is_shared = self.sample_slice.patch or (self.shape is None and geometry.rows_decoded_together > 1)
            if is_shared and geometry.has_table and geometry.format.filters:
                return stored
        return None

    @cached_property
    def row_bytes(self) -> int:
        """The bytes of a delivered row; of the largest, if they differ."""
        return max(math.prod(geometry.row_shape) for geometry in self.geometries) * max(self.dtype.itemsize, 1)

    @cached_property
    def chunk_rows(self) -> Integers:
        """For each shard, the rows in a chunk."""
        return self.index.per_shard([geometry.chunks[0] for geometry in self.geometries])

    @cached_property
    def plain_types(self) -> list[tuple[ChunkGeometry, Integers]]:
        """For each type that plain rows are stored in: one such geometry, and a flag for each shard."""
        examples = {geometry.format.dtype: geometry for geometry in self.geometries if geometry.plain}
        return [
            (like, self.index.per_shard([g.plain and g.format.dtype == dtype for g in self.geometries]))
            for dtype, like in examples.items()
        ]

    @cached_property
    def plain_alike(self) -> bool:
        """Whether the rows are plain in every shard, and of one type."""
        return len(self.plain_types) == 1 and all(geometry.plain for geometry in self.geometries)

    @cached_property
    def base_offsets(self) -> Integers | None:
        """Where the dataset starts in each shard, if in all of them it is one written stretch."""
        offsets = self.index.chunk_table[:, OFFSET]
        return offsets.copy() if (np.diff(self.index.table_starts) == 1).all() and UNWRITTEN not in offsets else None

    @cached_property
    def has_chunk_per_row(self) -> bool:
        """Whether, in every shard, each row is one filtered chunk of the delivered type and shape."""
        return self.shape is not None and all(
            g.chunks == (1, *self.shape) and g.format.dtype == self.dtype and g.direct and not g.plain
            for g in self.geometries
        )

    @cached_property
    def rows_decoded_together(self) -> Integers:
        """For each shard, how many rows must be decoded to get one."""
        return self.index.per_shard([geometry.rows_decoded_together for geometry in self.geometries])

    def geometry(self, shard: int) -> ChunkGeometry:
        return self.geometries[self.index.format_ids.item(shard)]
