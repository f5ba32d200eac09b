"""Memory maps of the shards, from which rows are copied with no system call.

Touching a mapped file that has shrunk raises SIGBUS, so only a worker, which can be replaced, maps files.
"""

from __future__ import annotations

import contextlib
import math
import mmap
from types import SimpleNamespace

import numpy as np
from numpy.typing import NDArray

from tensorgen.hdf5.handles import OpenFiles, descriptor_limit
from tensorgen.storage.local import FileVersion
from tensorgen.util.arrays import Array, Integers

_MOST_MAPS = 8192
_SMALLEST_CELL = 256


def most_maps() -> int:
    return min(descriptor_limit() // 2, _MOST_MAPS)  # Each map holds a descriptor.


class MappedFiles:
    """Maps each file when it is first needed.

    Views that span all the maps make a batch one NumPy call, however many shards it touches. They also span
    the gaps between maps, so every address must lie in one: the scan has checked each offset against its
    file's size.
    """

    def __init__(self, handles: OpenFiles) -> None:
        #: Whether every file is mapped.
        self.complete = False
        self._handles = handles
        self._file_of_shard = handles.index.file_of_shard
        self._maps: dict[int, NDArray[np.uint8]] = {}
        self._addresses = np.zeros(len(handles.index), np.int64)
        self._tried = np.zeros(len(handles.index), bool)
        self._low = self._high = 0
        self._lattices: dict[int, _StridedGather | None] = {}

    def of(self, shard: int) -> NDArray[np.uint8] | None:
        file = self._file_of_shard.item(shard)
        if not self._tried[file]:
            self._map(file)
        return self._maps.get(file)

    def gather(self, shards: Integers, offsets: Integers, size: int) -> Array | None:
        """`size` bytes from each place, or None if one of the shards cannot be mapped."""
        files = self._file_of_shard[shards]
        if not self.complete:
            for file in np.unique(files[~self._tried[files]]).tolist():
                self._map(file)
            if not self._addresses[files].all():
                return None
        # An element starts at every byte.
        anywhere = _view(self._low, self._high - self._low - size + 1, size, 1)
        gathered: Array = anywhere[self._addresses[files] - self._low + offsets]
        return gathered

    def take(self, base_offsets: Integers, shards: Integers, rows: Integers, out: Array) -> bool:
        """Copy rows of a dataset that starts at `base_offsets` straight into `out`, if they lie on a lattice.

        This saves the second copy that `gather` leads to. It usually works where shards were written alike.
        """
        if not self.complete:
            return False
        if id(base_offsets) not in self._lattices:
            starts, size = self._addresses[self._file_of_shard] + base_offsets, out.nbytes // len(out)
            cell = math.gcd(size, *(starts - starts.min()).tolist())
            usable = cell >= min(size, _SMALLEST_CELL)
            self._lattices[id(base_offsets)] = _StridedGather(starts, self._high, size, cell) if usable else None
        lattice = self._lattices[id(base_offsets)]
        if lattice is not None:
            lattice.take(shards, rows, out)
        return lattice is not None

    def forget(self, file: int) -> None:
        self._addresses[file], self.complete = 0, False
        self._maps.pop(file, None)

    def close(self) -> None:
        for file in list(self._maps):
            self.forget(file)

    def _map(self, file: int) -> None:
        self._tried[file] = True
        size = FileVersion(*self._handles.index.versions[file].tolist()).size
        with contextlib.suppress(OSError, ValueError):  # It is then read with pread, which will say why not.
            mapped = mmap.mmap(self._handles.descriptor(file), size, access=mmap.ACCESS_READ)
            self._maps[file] = np.frombuffer(mapped, np.uint8)
            self._addresses[file] = address = self._maps[file].ctypes.data
            self._low, self._high = min(self._low or address, address), max(self._high, address + size)
            self.complete = len(self._maps) == len(self._handles.index.files)


class _StridedGather:
    """Memory as cells of one size, such that every row of a dataset is a whole number of them."""

    def __init__(self, starts: Integers, end: int, row_bytes: int, cell: int) -> None:
        base = int(starts.min())
        self._cells = _view(base, (end - base) // cell, cell, cell)
        self._firsts = (starts - base) // cell
        self._steps = np.arange(row_bytes // cell)

    def take(self, shards: Integers, rows: Integers, out: Array) -> None:
        if len(self._steps) == 1:
            cells = self._firsts[shards] + rows
        else:
            cells = ((self._firsts[shards] + rows * len(self._steps))[:, np.newaxis] + self._steps).ravel()
        self._cells.take(cells, out=np.ndarray(len(cells), self._cells.dtype, out), mode="clip")


def _view(address: int, count: int, size: int, stride: int) -> Array:
    interface = {"data": (address, True), "shape": (count,), "strides": (stride,), "typestr": f"|V{size}", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
