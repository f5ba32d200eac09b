"""How the rows of one dataset fall into its chunks."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from functools import cached_property

from tensorgen.codecs.registry import ChunkDecoder
from tensorgen.hdf5.describe import grid_of
from tensorgen.hdf5.index import DatasetFormat
from tensorgen.hdf5.sample_slice import SampleSlice
from tensorgen.util.arrays import Shape
from tensorgen.util.axis_indices import AxisIndices
from tensorgen.util.sizes import KiB, MiB

Box = tuple[slice, ...]
# Rows on a later axis of contiguous data lie in thin stripes. So many are read together that a stripe has the
# first size, unless they would take more than the second.
_STRIPE_BYTES, _STRIPED_BYTES = 4 * KiB, 4 * MiB


class ChunkGeometry:
    """The way in which the rows of one dataset format fall into its chunks.

    A slab is the chunks that hold the same rows, and a tile is one of those. A band is the tiles of a slab that lie at
    one position along its second axis.
    """

    def __init__(self, dataset_format: DatasetFormat, sample_slice: SampleSlice) -> None:
        if dataset_format.fault:
            sample_slice = SampleSlice(None)
        if sample_slice.flattens and (flat_format := _flattened(dataset_format, sample_slice)):
            dataset_format, sample_slice = flat_format, replace(sample_slice, axis=0, flattens=False)
        self.format = dataset_format
        self.rows, self.stored_shape = sample_slice.split(dataset_format.shape)
        self.axis = None if sample_slice.axis is None else sample_slice.axis % len(dataset_format.shape)
        #: If several axes run over the rows, their lengths.
        self.row_axes: Shape = dataset_format.shape[: (self.axis or 0) + 1] if sample_slice.flattens else ()
        #: Whether a row is read as a box: it is less than a stored row, or lies along a later axis.
        self.boxed = bool(self.axis or sample_slice.part or sample_slice.patch)
        #: What is taken along each axis of a stored row.
        self.box: list[AxisIndices]
        self.box, self.row_shape = sample_slice.box(self.stored_shape)
        self.row_bytes = math.prod(self.row_shape) * dataset_format.dtype.itemsize
        chunk_rows, chunk_shape = sample_slice.split(
            dataset_format.chunks or tuple(max(size, 1) for size in dataset_format.shape)
        )
        if self.axis and not dataset_format.chunks and not self.row_axes:
            stripe = math.prod(dataset_format.shape[self.axis + 1 :]) * dataset_format.dtype.itemsize
            chunk_rows = max(min(_STRIPE_BYTES // max(stripe, 1), _STRIPED_BYTES // max(self.row_bytes, 1)), 1)
        self.chunks = (chunk_rows, *chunk_shape)
        self.chunk_bytes = math.prod(self.chunks) * dataset_format.dtype.itemsize
        self.grid = grid_of(self.stored_shape, chunk_shape)
        self.slab_chunks = math.prod(self.grid)
        #: The number of bands in a slab, which several tasks can share.
        self.bands = self.grid[0] if self.grid and not self.boxed else 1
        #: Whether a chunk holds whole rows.
        self.whole_rows = chunk_shape == self.stored_shape
        #: Whether the chunk table leads to the values themselves.
        self.has_table = not (dataset_format.needs_h5py or dataset_format.in_heap or dataset_format.inline)
        #: Whether whole slabs are read through the chunk table.
        self.direct = self.has_table and not (dataset_format.fault or self.boxed)
        is_encoded = dataset_format.needs_h5py or dataset_format.in_heap or dataset_format.filters
        unfiltered = not is_encoded and self.whole_rows
        #: Whether each row is one run of plain bytes in the file.
        self.plain = self.direct and unfiltered
        is_striped = bool(self.axis) and not self.row_axes
        shared = (is_striped or (dataset_format.chunks is not None and not unfiltered)) and self.row_bytes > 0
        if self.row_axes and dataset_format.chunks:
            chunk_rows = _rows_spanned(self.row_axes, dataset_format.chunks)
            # A slab is whole episodes, since rows of one chunk need not be neighbours.
            self.chunks = (max(chunk_rows, self.row_axes[-1], 1), *chunk_shape)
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
            (tuple(in_row for in_row, _ in tile), tuple(inside for _, inside in tile))
            for tile in itertools.product(*axes)
        ]

    @cached_property
    def decoder(self) -> ChunkDecoder:
        """The decoder of its chunks. Only a dataset that is read directly has one."""
        return ChunkDecoder(self.format.filters)

    def bands_of_task(self, task: int, task_count: int) -> range:
        """The bands of a slab that fall to one of several tasks."""
        return range(self.bands * task // task_count, self.bands * (task + 1) // task_count)


def _flattened(dataset_format: DatasetFormat, sample_slice: SampleSlice) -> DatasetFormat | None:
    """The format with all its axes of rows as one, if its chunk table serves for that too."""
    shape, chunks = dataset_format.shape, dataset_format.chunks
    rows, row_shape = sample_slice.split(shape)
    if dataset_format.needs_h5py or dataset_format.in_heap or dataset_format.inline:
        return None
    if chunks is None:
        return replace(dataset_format, shape=(rows, *row_shape))
    count = len(shape) - len(row_shape)
    first = next((axis for axis in range(count) if chunks[axis] > 1), count - 1)
    is_aligned = shape[first] % chunks[first] == 0 or math.prod(shape[:first]) == 1
    if not is_aligned or chunks[first + 1 : count] != shape[first + 1 : count]:
        return None
    return replace(dataset_format, shape=(rows, *row_shape), chunks=(math.prod(chunks[:count]), *chunks[count:]))


def _rows_spanned(row_axes: Shape, chunks: Shape) -> int:
    """Where several axes run over the rows, how many consecutive rows make up whole chunks."""
    steps = [min(step, size) for step, size in zip(chunks, row_axes, strict=False)]
    first = next((axis for axis, step in enumerate(steps) if step > 1), len(steps) - 1)
    return steps[first] * math.prod(row_axes[first + 1 :])
