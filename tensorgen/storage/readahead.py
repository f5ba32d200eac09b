"""Telling the kernel what is about to be read, so that slow storage has many reads in flight."""

from __future__ import annotations

import contextlib
import os
import resource
from collections.abc import Iterable, Iterator

import numpy as np

from tensorgen.storage.base import ByteRanges
from tensorgen.storage.open_files import OpenFiles
from tensorgen.util.sizes import KiB

# Reading across a gap this small costs less than another request.
_GAP = 16 * KiB
# Linux silently shortens a request to the device's largest, which is seldom below this.
_LARGEST_REQUEST = 256 * KiB
# Where all the data fits in memory, its neighbours will be wanted this epoch and will still be there.
_GRAIN = 256 * KiB
_WARM_READS = 4


def merge(ranges: ByteRanges, grain: int = 1) -> list[tuple[int, int, int]]:
    """Sorted, disjoint (file, start, stop) that cover the ranges, widened to multiples of `grain`."""
    if not len(ranges.files):
        return []
    order = np.lexsort((ranges.offsets, ranges.files))
    files, offsets, sizes = (column[order] for column in ranges)
    starts, stops = offsets // grain * grain, -(-(offsets + sizes) // grain) * grain
    is_new_file = np.diff(files, prepend=-1) > 0
    # With each file shifted past the one before it, one running maximum gives how far the earlier ranges reach.
    shifts = np.cumsum(is_new_file) * (stops.max() + _GAP + 1)
    reach = np.maximum.accumulate(stops + shifts)
    firsts = np.flatnonzero(np.append(True, (starts + shifts)[1:] > reach[:-1] + _GAP))
    columns = files[firsts], starts[firsts], np.maximum.reduceat(stops, firsts)
    return list(zip(*(column.tolist() for column in columns), strict=True))


class ReadAhead:
    """Read-ahead through `posix_fadvise`. It pauses while reads do not wait, since hints then cost more than reads."""

    def __init__(self, open_files: OpenFiles, *, fits_in_memory: bool) -> None:
        self._open_files = open_files
        self._grain = _GRAIN if fits_in_memory else 1
        self._possible = hasattr(os, "posix_fadvise") and hasattr(resource, "RUSAGE_THREAD")
        self._warm_reads = 0

    @contextlib.contextmanager
    def reading(self, ranges: Iterable[ByteRanges]) -> Iterator[None]:
        """Advise on the ranges if recent reads have waited, and note whether those in the `with` block do."""
        if not self._possible:
            yield
            return
        waits = _waits()
        if self._warm_reads < _WARM_READS and (listed := list(ranges)):
            self._advise(ByteRanges(*(np.concatenate(columns) for columns in zip(*listed, strict=True))))
        yield
        self._warm_reads = self._warm_reads + 1 if _waits() == waits else 0

    def _advise(self, ranges: ByteRanges) -> None:
        for file, start, stop in merge(ranges, self._grain):
            with contextlib.suppress(OSError):  # The read itself will say what is wrong.
                descriptor = self._open_files.descriptor(file)
                for at in range(start, stop, _LARGEST_REQUEST):
                    os.posix_fadvise(descriptor, at, min(stop - at, _LARGEST_REQUEST), os.POSIX_FADV_WILLNEED)


def _waits() -> int:
    """A number that grows when this thread reads from a device, or sleeps as it does on a network."""
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_inblock + usage.ru_majflt + usage.ru_nvcsw
