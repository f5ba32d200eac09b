"""Planning the read of any box of a dataset, so that only the chunks or the stretches of bytes that it needs are read.

Windows, patches, a field's `part` and rows along a later axis are all boxes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorgen.hdf5.describe import grid_of
from tensorgen.hdf5.index import OFFSET, UNWRITTEN, DatasetIndex
from tensorgen.hdf5.read_plan import CopyRule, PlanBuilder
from tensorgen.hdf5.regions import Region
from tensorgen.util.arrays import DType, Shape
from tensorgen.util.axis_indices import AxisIndices, as_axis_indices, as_index, as_slices_and_takes, bounds, shifted
from tensorgen.util.sizes import KiB, MiB

# One more read costs about as much as this many more bytes.
_READ_BYTES = 8 * KiB
# The ranges of one piece take at most this, unless it is one range that is mostly wanted.
_PIECE_BYTES = 8 * MiB


class _PlainArray(NamedTuple):
    """An array that lies in a file as it would in memory: a contiguous dataset, or a chunk with no filters."""

    file: int
    offset: int
    shape: Shape
    dtype: DType


def add_box(builder: PlanBuilder, index: DatasetIndex, region: Region, file: int, *, is_mapped: bool) -> None:
    """Add the pieces of a region that has a box."""
    box, target = region.in_dataset_axes()
    sample, stored = region.sample, region.geometry.format
    first, dtype = index.table_starts.item(region.shard), stored.dtype
    builder.set_target(target)
    if stored.chunks is None:
        offset = index.chunk_table.item(first, OFFSET)
        if offset == UNWRITTEN:
            builder.add_fill(sample, CopyRule(dtype, (), 0), stored.fill)
        elif is_mapped:
            _add_view(builder, sample, _PlainArray(file, offset, stored.shape, dtype), box, (...,))
        else:
            target_box: list[AxisIndices] = [range(len(axis)) for axis in box]
            _add_ranges(builder, sample, _PlainArray(file, offset, stored.shape, dtype), box, target_box)
        return
    chunk_bytes = math.prod(stored.chunks) * dtype.itemsize
    line_steps = _strides(grid_of(stored.shape, stored.chunks))
    axes = [list(_by_chunk(*each)) for each in zip(box, stored.chunks, line_steps, strict=True)]
    for tile in itertools.product(*axes):
        lines, tile_target, inside = zip(*tile, strict=True)
        line = first + sum(lines)
        offset, size, filter_mask = index.chunk_table[line].tolist()
        if offset == UNWRITTEN:
            builder.add_fill(sample, CopyRule(dtype, (), 0, target_index=as_index(tile_target)), stored.fill)
        elif stored.filters:
            source_index, source_takes = as_slices_and_takes(inside)
            indexes = source_index, as_index(tile_target)
            fills_box = all(isinstance(axis, range) for axis in tile_target)
            decoder = region.geometry.decoder
            rule = CopyRule(dtype, stored.chunks, chunk_bytes, *indexes, decoder, source_takes, fills_box=fills_box)
            builder.add(sample, rule, file, offset, size, filter_mask, line)
        elif is_mapped:
            _add_view(builder, sample, _PlainArray(file, offset, stored.chunks, dtype), inside, as_index(tile_target))
        else:
            chunk = _PlainArray(file, offset, stored.chunks, dtype)
            _add_ranges(builder, sample, chunk, list(inside), list(tile_target))


def _add_view(
    builder: PlanBuilder, sample: int, array: _PlainArray, box: Sequence[AxisIndices], target_index: tuple[Any, ...]
) -> None:
    """Add a box of a plain array in a mapped file. Its range is the whole array, since only the box is touched."""
    size = math.prod(array.shape) * array.dtype.itemsize
    source_index, source_takes = as_slices_and_takes(box)
    rule = CopyRule(array.dtype, array.shape, size, source_index, target_index, None, source_takes, is_view=True)
    builder.add(sample, rule, array.file, array.offset, size)


def _add_ranges(
    builder: PlanBuilder, sample: int, array: _PlainArray, box: list[AxisIndices], target_box: list[AxisIndices]
) -> None:
    """Add a box of a plain array that must be read, and which goes to `target_box` in the target.

    Each position of its leading `outer` axes is a range, which spans all that is wanted along the other axes.
    """
    itemsize = array.dtype.itemsize
    strides = [stride * itemsize for stride in _strides(array.shape)]
    ends = [bounds(axis) for axis in box]
    outer = _cheapest_outer_axes(box, ends, strides, itemsize)
    span = _span(ends[outer:], strides[outer:], itemsize)
    counts = tuple(len(axis) for axis in box[:outer])
    if math.prod(counts) > 1 and math.prod(counts) * span > _PIECE_BYTES:
        axis = next(axis for axis, count in enumerate(counts) if count > 1)
        for half in slice(counts[axis] // 2), slice(counts[axis] // 2, None):
            halves = ([*each[:axis], each[axis][half], *each[axis + 1 :]] for each in (box, target_box))
            _add_ranges(builder, sample, array, *halves)
        return
    offsets = [array.offset + sum(low * stride for (low, _), stride in zip(ends[outer:], strides[outer:], strict=True))]
    for positions, stride in zip(box[:outer], strides, strict=False):
        offsets = np.add.outer(offsets, np.asarray(positions) * stride).ravel().tolist()
    inner = [shifted(positions, -low) for positions, (low, _) in zip(box[outer:], ends[outer:], strict=True)]
    source_index, source_takes = as_slices_and_takes([*map(range, counts), *inner])
    rule = CopyRule(
        array.dtype,
        shape=(*counts, *(high - low + 1 for low, high in ends[outer:])),
        size=len(offsets) * span,
        source_index=source_index,
        source_takes=source_takes,
        target_index=as_index(target_box),
        strides=(*(stride * span for stride in _strides(counts)), *strides[outer:]),
        range_count=len(offsets),
    )
    builder.add_ranges(sample, rule, array.file, offsets)


def _strides(shape: Shape) -> list[int]:
    """The strides of an array in C order, in elements."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _span(ends: list[tuple[int, int]], strides: list[int], itemsize: int) -> int:
    """The bytes from the first to the last element of a box, given the ends of each of its axes."""
    return itemsize + sum((high - low) * stride for (low, high), stride in zip(ends, strides, strict=True))


def _cheapest_outer_axes(box: list[AxisIndices], ends: list[tuple[int, int]], strides: list[int], itemsize: int) -> int:
    """How many leading axes should get a read for each position."""
    costs = {}
    for outer in range(len(box) + 1):
        span = _span(ends[outer:], strides[outer:], itemsize)
        if span <= max(_PIECE_BYTES, 2 * itemsize * math.prod(map(len, box[outer:]))):
            costs[outer] = math.prod(map(len, box[:outer])) * (span + _READ_BYTES)
    return min(costs, key=costs.__getitem__)


def _by_chunk(axis: AxisIndices, size: int, line_step: int) -> Iterator[tuple[int, AxisIndices, AxisIndices]]:
    """Cut one axis of a box at the chunks' edges.

    For each chunk, this gives what the axis adds to its line number in the chunk table, the positions within the box,
    and the same positions within the chunk.
    """
    if not isinstance(axis, range):
        chunks = axis // size
        for chunk in np.unique(chunks).tolist():
            in_chunk = np.flatnonzero(chunks == chunk)
            yield chunk * line_step, as_axis_indices(in_chunk), as_axis_indices(axis[in_chunk] - chunk * size)
        return
    low = 0
    while low < len(axis):
        chunk = axis[low] // size
        high = min(-(-((chunk + 1) * size - axis.start) // axis.step), len(axis))
        yield chunk * line_step, range(low, high), shifted(axis[low:high], -chunk * size)
        low = high
