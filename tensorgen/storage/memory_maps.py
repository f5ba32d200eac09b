"""Memory maps of local files, from which rows are copied with no system call.

Touching a mapped file that has shrunk raises SIGBUS, so only a worker, which can be replaced, maps files.
"""

from __future__ import annotations

import contextlib
import math
import mmap
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from tensorgen.storage.open_files import OpenFiles, descriptor_limit
from tensorgen.util.arrays import Array, Integers

_MOST_MAPS = 8192
_SMALLEST_CELL = 256


def most_maps() -> int:
    return min(descriptor_limit() // 2, _MOST_MAPS)  # Each map holds a descriptor.


@dataclass(frozen=True, eq=False)
class ContiguousRows:
    """Runs of rows of one size that lie end to end: run i begins at `offsets[i]` of the file `files[i]`."""

    files: Integers
    offsets: Integers
    row_bytes: int


class MappedFiles:
    """Memory maps of files by their numbers, each made when it is first needed.

    Views that span all the maps make a batch one NumPy call, however many files it touches. They also span the gaps
    between maps, so every address must lie in one: the scan has checked each offset against its file's size.
    """

    def __init__(self, open_files: OpenFiles, sizes: Integers, file_count: int) -> None:
        self._open_files = open_files
        self._sizes = sizes
        self._file_count = file_count
        self._all_mapped = False
        self._maps: dict[int, memoryview] = {}
        self._addresses = np.zeros(len(sizes), np.int64)
        self._tried = np.zeros(len(sizes), bool)
        self._low = self._high = 0
        self._gathers: dict[ContiguousRows, _StridedGather | None] = {}

    def of(self, file: int) -> memoryview | None:
        """A file's bytes, or None if it cannot be mapped."""
        if not self._tried[file]:
            self._map(file)
        return self._maps.get(file)

    def has_all(self, files: Integers) -> bool:
        """Whether each of these files can be mapped, as `gather` and `gather_into` need."""
        if self._all_mapped:
            return True
        for file in np.unique(files[~self._tried[files]]).tolist():
            self._map(file)
        return bool(self._addresses[files].all())

    def gather(self, files: Integers, offsets: Integers, size: int) -> Array:
        """An element of `size` bytes from each of these offsets."""
        at_every_byte = _view(self._low, self._high - self._low - size + 1, size, 1)
        gathered: Array = at_every_byte[self._addresses[files] - self._low + offsets]
        return gathered

    def gather_into(self, contiguous: ContiguousRows, runs: Integers, rows: Integers, out: Array) -> bool:
        """Copy row `rows[i]` of run `runs[i]` straight into `out[i]`, or say that this cannot be done.

        This saves the second copy that `gather` leads to. It needs all runs to begin a multiple of some large number
        of bytes apart, as they usually do in files that were written alike.
        """
        if not self._all_mapped:
            return False
        if contiguous not in self._gathers:
            starts, size = self._addresses[contiguous.files] + contiguous.offsets, contiguous.row_bytes
            cell = math.gcd(size, *(starts - starts.min()).tolist())
            usable = cell >= min(size, _SMALLEST_CELL)
            self._gathers[contiguous] = _StridedGather(starts, self._high, size, cell) if usable else None
        gather = self._gathers[contiguous]
        if gather is not None:
            gather.take(runs, rows, out)
        return gather is not None

    def forget(self, file: int) -> None:
        self._addresses[file], self._all_mapped = 0, False
        self._maps.pop(file, None)

    def close(self) -> None:
        for file in list(self._maps):
            self.forget(file)

    def _map(self, file: int) -> None:
        self._tried[file] = True
        size = self._sizes.item(file)
        with contextlib.suppress(OSError, ValueError):  # It is then read with pread, which will say why not.
            mapped = mmap.mmap(self._open_files.descriptor(file), size, access=mmap.ACCESS_READ)
            self._maps[file] = memoryview(mapped)
            self._addresses[file] = address = np.frombuffer(mapped, np.uint8).ctypes.data
            self._low, self._high = min(self._low or address, address), max(self._high, address + size)
            self._all_mapped = len(self._maps) == self._file_count


class _StridedGather:
    """A view of memory as cells of one size, such that every row of some runs is a whole number of them."""

    def __init__(self, starts: Integers, end: int, row_bytes: int, cell: int) -> None:
        base = int(starts.min())
        self._cells = _view(base, (end - base) // cell, cell, cell)
        self._first_cells = (starts - base) // cell
        self._cells_of_row = np.arange(row_bytes // cell)

    def take(self, runs: Integers, rows: Integers, out: Array) -> None:
        if len(self._cells_of_row) == 1:
            cells = self._first_cells[runs] + rows
        else:
            firsts = self._first_cells[runs] + rows * len(self._cells_of_row)
            cells = (firsts[:, np.newaxis] + self._cells_of_row).ravel()
        self._cells.take(cells, out=np.ndarray(len(cells), self._cells.dtype, out), mode="clip")


def _view(address: int, count: int, size: int, stride: int) -> Array:
    interface = {"data": (address, True), "shape": (count,), "strides": (stride,), "typestr": f"|V{size}", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
