"""Reading rows through h5py, for whatever the direct reader does not fully understand."""

from __future__ import annotations

import math
from collections import OrderedDict
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.hdf5.bit_fields import readable
from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.hdf5.finder import dataset_path, stored_path
from tensorgen.hdf5.index import DatasetKey, H5pyReason, ShardIndex
from tensorgen.hdf5.links import open_dataset
from tensorgen.hdf5.opening import open_hdf5
from tensorgen.hdf5.plugins import load_plugins
from tensorgen.hdf5.regions import Region
from tensorgen.storage.open_files import descriptor_limit, descriptors_in_use
from tensorgen.util.axis_indices import AxisIndices, as_slice, bounds, pick
from tensorgen.util.counters import DECODE, OPEN, READ, ReadCounters
from tensorgen.util.string_arrays import as_text

_MOST_FILES = 32
_MOST_DATASETS_A_FILE = 512
_SPARE_DESCRIPTORS = 16

_Datasets = dict[tuple[int, DatasetKey], h5py.Dataset]


class H5pyReader:
    """One process's reader of shards through h5py. It keeps up to `capacity` files open, with their datasets."""

    def __init__(self, index: ShardIndex, capacity: int, counters: ReadCounters, *, isolated: bool) -> None:
        self._index = index
        self._capacity = min(capacity, _MOST_FILES)
        self._counters = counters
        self._isolated = isolated
        self._open: OrderedDict[int, tuple[h5py.File, _Datasets]] = OrderedDict()

    def read_rows(self, dataset: ShardedDataset, region: Region) -> None:
        """Fill a region of whole stored rows, or of some of their bands. All rows between its ends are read."""
        geometry, shard, bands, out = region.geometry, region.shard, region.bands, region.out
        start, stop = int(region.rows[0]), int(region.rows[-1]) + 1
        selection = [slice(start, stop)]
        if bands is not None:
            selection.append(slice(bands.start * geometry.chunks[1], bands.stop * geometry.chunks[1]))
            out = out[:, selection[1]]
        if geometry.axis is None:
            rows = self._read(dataset, shard, (...,))[np.newaxis]
        else:
            rows = self._read_box(dataset, shard, selection)
        chunks = 0
        if geometry.format.chunks:
            slabs = (stop - 1) // geometry.chunks[0] - start // geometry.chunks[0] + 1
            share = geometry.bands if bands is None else len(bands)
            chunks = slabs * geometry.slab_chunks * share // geometry.bands
        rows = self._count_and_convert(dataset, shard, rows, chunks)
        out[...] = rows if stop - start == len(region.rows) else rows[np.subtract(region.rows, start)]

    def read_box(self, dataset: ShardedDataset, shard: int, box: list[AxisIndices]) -> Any:
        """Read a box of the dataset.

        h5py takes one ascending list in a selection. Along any other axis with a list, all between is read.
        """
        chunks = dataset.index.format_of(shard).chunks
        selection: list[Any] = []
        within: list[AxisIndices] = []
        listed = False
        for axis in box:
            if isinstance(axis, range):
                selection.append(as_slice(axis))
                within.append(range(len(axis)))
            elif not listed:
                listed = True
                distinct, inverse = np.unique(axis, return_inverse=True)
                selection.append(distinct)
                within.append(inverse)
            else:
                low, high = bounds(axis)
                selection.append(slice(low, high + 1))
                within.append(axis - low)
        chunk_count = 0
        if chunks:
            along_axes = (len(np.unique(np.asarray(axis) // size)) for axis, size in zip(box, chunks, strict=True))
            chunk_count = math.prod(along_axes)
        values = self._read_box(dataset, shard, selection)
        return pick(self._count_and_convert(dataset, shard, values, chunk_count), within)

    def group(self, shard: int) -> Any:
        """The shard as h5py has it: its file, or a group or a dataset in that."""
        phase = self._counters.enter_phase(OPEN)
        file, group = self._file(shard)[0], self._index.groups[shard]
        opened = file[group] if group else file
        self._counters.enter_phase(phase)
        return opened

    def forget(self, file: int) -> None:
        if file in self._open:
            self._open.pop(file)[0].close()

    def close(self) -> None:
        for file in list(self._open):
            self.forget(file)

    def _count_and_convert(
        self, dataset: ShardedDataset, shard: int, values: NDArray[Any], chunks: int
    ) -> NDArray[Any]:
        """Add a read to the counters, and give its values, with text as `str`."""
        dataset_format = dataset.index.format_of(shard)
        self._counters.chunks_decoded += chunks
        if dataset_format.filters:
            self._counters.bytes_gained += max(chunks * dataset.geometry(shard).chunk_bytes - values.nbytes, 0)
        values = as_text(values) if dataset_format.is_text else values
        self._counters.bytes_read += (
            sum(each.nbytes for each in values.flat) if dataset_format.variable_length else values.nbytes
        )
        return values

    def _read_box(self, dataset: ShardedDataset, shard: int, selection: list[Any]) -> NDArray[Any]:
        """Read a selection, by halves if it is virtual and draws on more files than may be open."""
        try:
            values: NDArray[Any] = self._read(dataset, shard, tuple(selection))
        except _OutOfDescriptors:
            first, *rest = selection
            rows = range(first.start, first.stop, first.step or 1) if isinstance(first, slice) else range(0)
            if len(rows) < 2:
                raise
            halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
            return np.concatenate([self._read_box(dataset, shard, [as_slice(half), *rest]) for half in halves])
        return values

    def _read(self, dataset: ShardedDataset, shard: int, selection: tuple[Any, ...]) -> Any:
        if dataset.geometry(shard).format.needs_h5py is not H5pyReason.VIRTUAL:
            return self._timed_read(dataset, shard, selection)
        # HDF5 keeps each source open, and silently reads fill values for one that it had no descriptor for.
        limit = descriptor_limit()
        for _ in range(2 if self._open else 1):
            values = self._timed_read(dataset, shard, selection)
            taken = descriptors_in_use()
            if taken > limit * 3 // 4 or taken > limit - _SPARE_DESCRIPTORS:
                self.close()
            if taken <= limit - _SPARE_DESCRIPTORS:
                return values
        raise _OutOfDescriptors(
            Cause(
                FaultKind.UNREADABLE,
                f"it is virtual, and one sample needs more open files than the limit of {limit} (ulimit -n)",
            )
        )

    def _timed_read(self, dataset: ShardedDataset, shard: int, selection: tuple[Any, ...]) -> Any:
        """Read a selection. h5py reads and decodes in one call, which is timed as decoding if there is a filter."""
        phase = self._counters.enter_phase(OPEN)
        opened = self._dataset(dataset, shard)
        self._counters.enter_phase(DECODE if dataset.index.format_of(shard).filters else READ)
        values = _select(opened, dataset.key, selection)
        self._counters.enter_phase(phase)
        return values

    def _file(self, shard: int) -> tuple[h5py.File, _Datasets]:
        file = self._index.file_of_shard.item(shard)
        if file in self._open and self._open[file][0]:  # A user's function may have closed it.
            self._open.move_to_end(file)
        else:
            if len(self._open) >= self._capacity:
                self.forget(next(iter(self._open)))
            self._index.require_unchanged(file)
            load_plugins()
            # An old HDF5 opens a virtual source with the usual locking, and gives fill values if it is open without.
            must_lock = bool(self._index.linked_files) and h5py.version.hdf5_version_tuple < (1, 14, 6)
            self._open[file] = open_hdf5(self._index.paths[file], isolated=self._isolated and not must_lock), {}
        return self._open[file]

    def _dataset(self, dataset: ShardedDataset, shard: int) -> h5py.Dataset:
        file, datasets = self._file(shard)
        key = shard, dataset.key
        if key not in datasets:
            if len(datasets) >= _MOST_DATASETS_A_FILE:
                del datasets[next(iter(datasets))]
            path = dataset_path(file, self._index.groups[shard], dataset.key)
            path = stored_path(path, dataset.index.format_of(shard).stored_at)
            datasets[key] = readable(open_dataset(file, path))
        return datasets[key]


def _select(dataset: h5py.Dataset, key: DatasetKey, selection: tuple[Any, ...]) -> Any:
    """Index a dataset. The axes of an array type count as its last, though h5py cannot select along them."""
    outer, inner = selection[: dataset.ndim], selection[dataset.ndim :]
    if selection and selection[0] is ...:
        outer, inner = selection, ()
    values = dataset[outer or ...] if key.member is None else dataset[outer or ...][key.member]
    if key.is_read_as_bytes(values.dtype):
        values = values[..., np.newaxis].view(np.uint8)
    return values[(*[slice(None)] * dataset.ndim, *inner)] if inner else values


class _OutOfDescriptors(ReadError):
    """The error for a selection of a virtual dataset that has more source files than may be open at once."""
