"""Reading rows through h5py, for whatever the direct reader does not fully understand."""

from __future__ import annotations

import os
from collections import OrderedDict
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from tensorgen.hdf5.files import Unreadable, open_hdf5
from tensorgen.hdf5.filters import load_plugins
from tensorgen.hdf5.handles import Handles, descriptor_limit
from tensorgen.hdf5.links import open_dataset
from tensorgen.hdf5.source import Source
from tensorgen.hdf5.tally import Tally

_MOST_FILES = 32
_SPARE_DESCRIPTORS = 16


class LibraryReader:
    def __init__(self, handles: Handles, tally: Tally, *, isolated: bool) -> None:
        self._handles = handles
        self._tally = tally
        self._isolated = isolated
        self._open: OrderedDict[int, tuple[h5py.File, dict[str, h5py.Dataset]]] = OrderedDict()

    def read(self, source: Source, shard: int, start: int, stop: int, bands: range | None = None) -> Any:
        """Rows `start` to `stop`, or some bands of them."""
        geometry = source.geometry(shard)
        rest: tuple[slice, ...] = ()
        if bands is not None:
            rest = (slice(bands.start * geometry.chunks[1], bands.stop * geometry.chunks[1]),)
        if source.whole_file:
            rows = self._read(source, shard, (...,))[np.newaxis]
        else:
            rows = self._read_rows(source, shard, start, stop, rest)
        self._tally.bytes_read += sum(row.nbytes for row in rows) if geometry.storage.variable else rows.nbytes
        if geometry.storage.chunks:
            slabs = (stop - 1) // geometry.chunks[0] - start // geometry.chunks[0] + 1
            share = geometry.bands if bands is None else len(bands)
            self._tally.chunks_decoded += slabs * geometry.slab_chunks * share // geometry.bands
        return rows

    def forget(self, shard: int) -> None:
        if shard in self._open:
            self._open.pop(shard)[0].close()

    def close(self) -> None:
        for shard in list(self._open):
            self.forget(shard)

    def _read_rows(self, source: Source, shard: int, start: int, stop: int, rest: tuple[slice, ...]) -> NDArray[Any]:
        try:
            rows: NDArray[Any] = self._read(source, shard, (slice(start, stop), *rest))
        except _OutOfDescriptors:
            if stop - start == 1:
                raise
            middle = (start + stop) // 2
            halves = (start, middle), (middle, stop)
            return np.concatenate([self._read_rows(source, shard, *half, rest) for half in halves])
        return rows

    def _read(self, source: Source, shard: int, selection: tuple[Any, ...]) -> Any:
        if source.geometry(shard).storage.needs_h5py != "virtual":
            return self._dataset(source, shard)[selection]
        # HDF5 keeps each source open, and silently reads fill values for one that it had no descriptor for.
        limit = descriptor_limit()
        for _ in range(2 if self._open else 1):
            values = self._dataset(source, shard)[selection]
            taken = _descriptors_taken(limit)
            if taken > limit * 3 // 4 or taken > limit - _SPARE_DESCRIPTORS:
                self.close()
            if taken <= limit - _SPARE_DESCRIPTORS:
                return values
        raise _OutOfDescriptors(
            f"it is virtual, and one sample needs more open files than the limit of {limit} (ulimit -n)"
        )

    def _dataset(self, source: Source, shard: int) -> h5py.Dataset:
        if shard in self._open:
            self._open.move_to_end(shard)
        else:
            if len(self._open) >= min(_MOST_FILES, self._handles.capacity):
                self.forget(next(iter(self._open)))
            self._handles.require_unchanged(shard)
            self._open[shard] = open_hdf5(self._handles.index.paths[shard], isolated=self._isolated), {}
        file, datasets = self._open[shard]
        if source.name not in datasets:
            load_plugins()
            datasets[source.name] = h5py.Dataset(open_dataset(file, source.name), readonly=True)
        return datasets[source.name]


class _OutOfDescriptors(Unreadable):
    pass


def _descriptors_taken(limit: int) -> int:
    """At least this many are in use, since they are given lowest first."""
    try:
        lowest_free = os.open(os.devnull, os.O_RDONLY)
    except OSError:
        return limit
    os.close(lowest_free)
    return lowest_free
