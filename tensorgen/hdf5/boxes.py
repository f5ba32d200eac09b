"""Reading any box of a dataset directly, touching only the chunks or the stretches of bytes that it needs."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tensorgen.hdf5.describe import grid_of
from tensorgen.hdf5.direct import read_fully
from tensorgen.hdf5.filters import decode
from tensorgen.hdf5.handles import OpenFiles
from tensorgen.hdf5.index import OFFSET, UNWRITTEN, DatasetIndex
from tensorgen.hdf5.maps import MappedFiles
from tensorgen.util.arrays import Array, Shape
from tensorgen.util.counters import DECODE, READ, ReadCounters
from tensorgen.util.positions import Positions, as_positions, as_slice, bounds, pick, shifted
from tensorgen.util.sizes import KiB, MiB

# One more read costs about as much as this many more bytes.
_READ_BYTES = 8 * KiB
_SCRATCH_BYTES = 8 * MiB


class BoxReader:
    def __init__(
        self, handles: OpenFiles, maps: MappedFiles | None, counters: ReadCounters, beat: Callable[[], None]
    ) -> None:
        self._handles = handles
        self._maps = maps
        self._counters = counters
        self._beat = beat

    def read(self, dataset_index: DatasetIndex, shard: int, box: list[Positions], out: Array) -> None:
        """Fill `out`, which has an axis for each of the dataset's."""
        phase = self._counters.enter_phase(READ)
        self._read(dataset_index, shard, box, out)
        self._counters.enter_phase(phase)

    def _read(self, dataset_index: DatasetIndex, shard: int, box: list[Positions], out: Array) -> None:
        dataset_format, first = dataset_index.format_of(shard), dataset_index.table_starts.item(shard)
        if dataset_format.chunks is None:
            offset = dataset_index.chunk_table.item(first, OFFSET)
            if offset == UNWRITTEN:
                out[...] = np.frombuffer(dataset_format.fill, dataset_format.dtype)[0]
            else:
                out[...] = self._plain(shard, offset, dataset_format.shape, dataset_format.dtype, box)
            return
        size = math.prod(dataset_format.chunks) * dataset_format.dtype.itemsize
        steps = _strides(grid_of(dataset_format.shape, dataset_format.chunks))
        axes = [list(_by_chunk(*each)) for each in zip(box, dataset_format.chunks, steps, strict=True)]
        for tile in itertools.product(*axes):
            lines, places, inside = zip(*tile, strict=True)
            offset, stored, skipped = dataset_index.chunk_table[first + sum(lines)].tolist()
            if offset == UNWRITTEN:
                values = np.frombuffer(dataset_format.fill, dataset_format.dtype)[0]
            elif not dataset_format.filters:
                values = self._plain(shard, offset, dataset_format.chunks, dataset_format.dtype, list(inside))
            else:
                self._counters.enter_phase(READ)
                data = read_fully(self._handles.descriptor(shard), offset, np.empty(stored, np.uint8).data)
                self._counters.enter_phase(DECODE)
                self._counters.inflation += size - stored
                chunk = np.ndarray(
                    dataset_format.chunks, dataset_format.dtype, decode(data, dataset_format.filters, skipped, size)
                )
                values = pick(chunk, list(inside))
                self._counters.bytes_read += stored
                self._counters.chunks_decoded += 1
            out[_as_index(places)] = values
            self._beat()

    def _plain(self, shard: int, offset: int, shape: Shape, dtype: np.dtype[Any], box: list[Positions]) -> Array:
        """A box of an array that lies in the file as it would in memory."""
        mapped = self._maps.of(shard) if self._maps is not None else None
        if mapped is not None:
            values = pick(np.ndarray(shape, dtype, mapped, offset), box)
            self._counters.bytes_read += values.nbytes
            return values
        strides = [stride * dtype.itemsize for stride in _strides(shape)]
        ends = [bounds(axis) for axis in box]
        outer, span = _cheapest_reads(box, ends, strides, dtype.itemsize)
        starts = np.array([offset + sum(low * s for (low, _), s in zip(ends[outer:], strides[outer:], strict=True))])
        for axis, stride in zip(box[:outer], strides, strict=False):
            starts = (starts[:, np.newaxis] + np.asarray(axis) * stride).ravel()
        hull = [high - low + 1 for low, high in ends[outer:]]
        inner = [shifted(axis, -low) for axis, (low, _) in zip(box[outer:], ends[outer:], strict=True)]
        descriptor, step, parts = self._handles.descriptor(shard), max(_SCRATCH_BYTES // span, 1), []
        for low in range(0, len(starts), step):
            chosen = starts[low : low + step].tolist()
            scratch = np.empty(len(chosen) * span, np.uint8).data
            for number, start in enumerate(chosen):
                into = scratch[number * span : (number + 1) * span]
                if span > _SCRATCH_BYTES or os.preadv(descriptor, [into], start) != span:
                    read_fully(descriptor, start, into)
            values = pick(np.ndarray((len(chosen), *hull), dtype, scratch, 0, (span, *strides[outer:])), inner, 1)
            parts.append(values if len(starts) <= step else values.copy())
            self._beat()
        self._counters.bytes_read += len(starts) * span
        return (parts[0] if len(parts) == 1 else np.concatenate(parts)).reshape([len(axis) for axis in box])


def _strides(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _cheapest_reads(
    box: list[Positions], ends: list[tuple[int, int]], strides: list[int], itemsize: int
) -> tuple[int, int]:
    """How many leading axes get a read for each position, and the bytes of each of those reads."""
    choices = []
    for outer in range(len(box) + 1):
        span = itemsize + sum((high - low) * s for (low, high), s in zip(ends[outer:], strides[outer:], strict=True))
        if span <= max(_SCRATCH_BYTES, 2 * itemsize * math.prod(map(len, box[outer:]))):
            choices.append((math.prod(map(len, box[:outer])) * (span + _READ_BYTES), outer, span))
    return min(choices)[1:]


def _by_chunk(axis: Positions, size: int, lines: int) -> Iterator[tuple[int, Positions, Positions]]:
    """For each chunk that an axis meets: its share of the table's line, and its positions in the box and in it."""
    if not isinstance(axis, range):
        chunks = axis // size
        for chunk in np.unique(chunks).tolist():
            places = np.flatnonzero(chunks == chunk)
            yield chunk * lines, as_positions(places), as_positions(axis[places] - chunk * size)
        return
    low = 0
    while low < len(axis):
        chunk = axis[low] // size
        high = min(-(-((chunk + 1) * size - axis.start) // axis.step), len(axis))
        yield chunk * lines, range(low, high), shifted(axis[low:high], -chunk * size)
        low = high


def _as_index(places: tuple[Positions, ...]) -> tuple[Any, ...]:
    if sum(not isinstance(axis, range) for axis in places) > 1:
        return np.ix_(*map(np.asarray, places))
    return tuple(as_slice(axis) if isinstance(axis, range) else axis for axis in places)
