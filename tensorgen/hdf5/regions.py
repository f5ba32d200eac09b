"""Cutting a request into regions, each of which lies in one shard and has one array to fill. It reads nothing."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tensorgen.faults import READ_ERRORS, Cause, cause_of
from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.hdf5.geometry import ChunkGeometry
from tensorgen.hdf5.requests import RowRequest, RunRequest
from tensorgen.util.arrays import Array, Integers, Shape
from tensorgen.util.axis_indices import AxisIndices, as_axis_indices
from tensorgen.util.string_arrays import as_text


class Region(NamedTuple):
    """Some rows of a dataset in one shard, and the array that they go to."""

    #: The first row of the request's `out` that it is for, which is blamed for it.
    sample: int
    shard: int
    geometry: ChunkGeometry
    #: Ascending rows of one slab or, if there is a `box`, any rows.
    rows: AxisIndices
    out: Array
    #: What is taken along each axis of a row. It is None where whole stored rows are read.
    box: list[AxisIndices] | None
    #: The bands of the slab that are read, unless all are.
    bands: range | None = None
    #: Where several axes run over the rows, what it takes along each of those. `as_boxes` sets it.
    row_box: list[AxisIndices] | None = None

    def as_boxes(self) -> list[Region]:
        """Itself or, where several axes run over the rows, pieces that are each one box of the dataset."""
        if not self.geometry.row_axes:
            return [self]
        pieces, low = [], 0
        for row_box in _boxes_of(self.rows, self.geometry.row_axes):
            taken = slice(low, low := low + math.prod(map(len, row_box)))
            pieces.append(self._replace(rows=self.rows[taken], out=self.out[taken], row_box=row_box))
        return pieces

    def in_dataset_axes(self) -> tuple[list[AxisIndices], Array]:
        """What is taken along each axis of the dataset, and a view of `out` with those axes."""
        assert self.box is not None
        box, axis = self.box, self.geometry.axis
        if self.row_box is not None:
            box = [*self.row_box, *box]
            return box, self.out.reshape(*map(len, box))
        out = self.out.reshape(len(self.rows), *map(len, box))  # It gains only axes of length one, so this is a view.
        if axis is None:
            return box, out[0, ...]
        return [*box[:axis], self.rows, *box[axis:]], np.moveaxis(out, 0, axis) if axis else out


class _SharedRows(NamedTuple):
    """Rows that are read into an array of their own, since several samples share them or `out` holds objects."""

    values: Array
    #: Rows of the request's `out`, and what each takes from `values`.
    samples: list[int]
    picks: list[int | slice]


class BatchRegions:
    """The regions of a `RowRequest`. Where a shard lacks the dataset, `out` gets zeros, or None, and has no region."""

    def __init__(self, request: RowRequest, shards: Integers, samples: Iterable[int]) -> None:
        """`samples` is the rows of `out` that are left to fill."""
        self.regions: list[Region] = []
        self._dataset, self._out = request.dataset, request.out
        self._shared: list[_SharedRows] = []
        if request.rows.ndim == 1:
            self._add_rows(shards, request.rows, samples)
        else:
            self._add_windows_or_patches(shards, request.rows, samples)

    def finish(self, failures: dict[int, Cause]) -> None:
        """Once the regions are read, hand out the shared rows, and add to `failures` all who shared a failed one."""
        for values, samples, picks in self._shared:
            cause = failures.get(samples[0])
            try:
                if cause is None:
                    for sample, pick in zip(samples, picks, strict=True):
                        self._out[sample] = self._as_value(values[pick, ...], is_shared=len(samples) > 1)
            except READ_ERRORS as error:
                cause = cause_of(error)
            if cause is not None:
                failures.update(dict.fromkeys(samples, cause))

    def _add_rows(self, shards: Integers, rows: Integers, samples: Iterable[int]) -> None:
        """Each row is a region, except that those of one slab are decoded together."""
        dataset, out = self._dataset, self._out
        format_ids, shard_of, row_of = dataset.index.format_ids[shards].tolist(), shards.tolist(), rows.tolist()
        slabs: dict[tuple[int, int], list[int]] = {}
        for sample in samples:
            together = dataset.geometries[format_ids[sample]].rows_decoded_together
            slabs.setdefault((shard_of[sample], row_of[sample] // together), []).append(sample)
        for (shard, _), sharing in sorted(slabs.items()):
            sample = sharing[0]
            geometry: ChunkGeometry = dataset.geometries[format_ids[sample]]
            if geometry.format.fault:
                out[sharing] = _blank(dataset)
                continue
            wanted: AxisIndices = range(row_of[sample], row_of[sample] + 1)
            target = out[sample : sample + 1]
            if len(sharing) > 1:
                distinct, picks = np.unique(rows[sharing], return_inverse=True)
                wanted = as_axis_indices(distinct)
                target = self._add_shared_rows(geometry, len(distinct), sharing, picks.tolist())
            elif dataset.shape is None:
                target = self._add_shared_rows(geometry, 1, sharing, [0])
            self.regions.append(_slab_region(sample, shard, geometry, wanted, target, None))

    def _add_windows_or_patches(self, shards: Integers, rows: Integers, samples: Iterable[int]) -> None:
        dataset, out = self._dataset, self._out
        is_patch = bool(dataset.sample_slice.patch)
        first_rows, is_run = rows[:, 0].tolist(), (np.diff(rows) == 1).all(axis=1).tolist()
        for sample in samples:
            shard = shards.item(sample)
            geometry = dataset.geometry(shard)
            if geometry.format.fault:
                out[sample] = _blank(dataset)
                continue
            wanted: AxisIndices
            if is_patch:  # A volume is one row.
                wanted, box = range(1), dataset.sample_slice.box(geometry.stored_shape, rows[sample].tolist())[0]
            elif is_run[sample]:
                wanted, box = range(first_rows[sample], first_rows[sample] + rows.shape[1]), geometry.box
            else:
                wanted, box = as_axis_indices(rows[sample]), geometry.box
            if dataset.shape is None:
                target = self._add_shared_rows(geometry, len(wanted), [sample], [0 if is_patch else slice(None)])
            else:
                target = out[sample : sample + 1] if is_patch else out[sample]
            self.regions.append(Region(sample, shard, geometry, wanted, target, box))

    def _add_shared_rows(
        self, geometry: ChunkGeometry, count: int, samples: list[int], picks: list[int | slice]
    ) -> Array:
        is_unsized = geometry.format.variable_length or not self._dataset.dtype.itemsize
        values = np.empty((count, *geometry.row_shape), object if is_unsized else self._dataset.dtype)
        self._shared.append(_SharedRows(values, samples, picks))
        return values

    def _as_value(self, values: Array, *, is_shared: bool) -> Array:
        """What `out` takes for one sample. If that holds objects, it is an array that no other sample shares."""
        dataset = self._dataset
        if dataset.shape is not None:
            return values
        if not dataset.dtype.itemsize:
            return as_text(values)
        if values.dtype.hasobject:
            return np.array(values.item(), dataset.dtype)
        return values.copy() if is_shared else values


def block_regions(request: RunRequest, band: int, band_count: int) -> Iterator[Region]:
    """A region for each slab of each run. Where `band_count` tasks share the runs, each takes some bands of a slab."""
    dataset, out = request.dataset, request.out
    for shard, rows, first in request.runs:
        geometry = dataset.geometry(shard)
        if geometry.format.fault:
            out[first : first + len(rows)] = _blank(dataset)
            continue
        bands = geometry.bands_of_task(band, band_count)
        some_bands = None if len(bands) == geometry.bands else bands
        slab_rows, low = geometry.chunks[0], 0
        while bands and low < len(rows):
            next_slab = (int(rows[low]) // slab_rows + 1) * slab_rows
            high = bisect.bisect_left(rows, next_slab, low)  # type: ignore[arg-type,unused-ignore]
            yield _slab_region(
                first + low, shard, geometry, rows[low:high], out[first + low : first + high], some_bands
            )
            low = high


def _slab_region(
    sample: int, shard: int, geometry: ChunkGeometry, rows: AxisIndices, out: Array, bands: range | None
) -> Region:
    has_gaps = geometry.plain and rows[-1] - rows[0] + 1 != len(rows)
    as_box = geometry.boxed or geometry.format.inline or has_gaps
    return Region(sample, shard, geometry, rows, out, geometry.box if as_box else None, bands)


def _boxes_of(rows: AxisIndices, shape: Shape) -> Iterator[list[AxisIndices]]:
    """Boxes of an array of `shape` that together hold the elements with these flat numbers, in their order."""
    if len(shape) == 1:
        yield [rows]
        return
    size = math.prod(shape[1:])
    outer, inner = np.divmod(rows, size)
    edges = [0, *(np.flatnonzero(np.diff(outer)) + 1).tolist(), len(rows)]
    pieces = [(outer.item(low), inner[low:high]) for low, high in itertools.pairwise(edges)]
    for _, alike in itertools.groupby(pieces, key=lambda piece: piece[1].tobytes()):
        positions, (within, *_) = zip(*alike, strict=True)
        boxes = list(_boxes_of(as_axis_indices(within), shape[1:]))
        if len(boxes) == 1:
            yield [as_axis_indices(np.array(positions)), *boxes[0]]
        else:
            yield from ([range(position, position + 1), *box] for position in positions for box in boxes)


def _blank(dataset: ShardedDataset) -> Array | None:
    """What a sample gets where its shard lacks the dataset."""
    return None if dataset.shape is None else np.zeros((), dataset.dtype)
