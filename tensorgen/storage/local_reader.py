"""Reading byte ranges of local files, with `pread` or from memory maps."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.storage.base import ByteRanges, FileList, RangeReader, RangeReads, ReadOptions
from tensorgen.storage.memory_maps import MappedFiles, most_maps
from tensorgen.storage.open_files import OpenFiles, descriptor_limit
from tensorgen.storage.readahead import ReadAhead
from tensorgen.util.arrays import Bytes
from tensorgen.util.counters import ReadCounters
from tensorgen.util.sizes import GiB
from tensorgen_workers.resources import usable_memory

_MOST_OPEN_FILES = 4096
# macOS refuses one read of 2 GiB.
_LARGEST_READ = 1 * GiB


class LocalRangeReader(RangeReader):
    """A `RangeReader` of local files. It reads each range when that is taken, and has the kernel read ahead."""

    def __init__(self, files: FileList, options: ReadOptions, counters: ReadCounters) -> None:
        # In the user's own process, most descriptors are not ours to take.
        share = descriptor_limit() // (4 if options.isolated else 16)
        self.capacity = max(min(share, _MOST_OPEN_FILES) // options.reader_count, 1)
        self._open_files = OpenFiles(files.paths, self.capacity, counters)
        self._files = files
        # A map pays only where it is used many times, and its pages stay in memory.
        may_map = options.isolated and len(files.numbers) <= most_maps() // options.reader_count
        if may_map and not options.whole_files and self._fits_in_memory:
            self.maps = MappedFiles(self._open_files, files.sizes, len(files.numbers))

    @cached_property
    def _fits_in_memory(self) -> bool:
        return int(self._files.sizes[self._files.numbers].sum()) <= usable_memory() // 2

    @cached_property
    def _read_ahead(self) -> ReadAhead:
        return ReadAhead(self._open_files, fits_in_memory=self._fits_in_memory)

    def read_ranges(self, ranges: ByteRanges) -> RangeReads:
        return _LocalRangeReads(ranges, self._open_files, self.maps)

    def read_range(self, file: int, offset: int, target: memoryview) -> None:
        size = len(target)
        if size > _LARGEST_READ or os.preadv(self._open_files.descriptor(file), [target], offset) != size:
            super().read_range(file, offset, target)

    def prefetch(self, ranges: Iterable[ByteRanges]) -> contextlib.AbstractContextManager[object]:
        return self._read_ahead.reading(ranges)

    def forget(self, file: int) -> None:
        self._open_files.forget(file)
        if self.maps is not None:
            self.maps.forget(file)

    def close(self) -> None:
        if self.maps is not None:
            self.maps.close()
        self._open_files.close()


class _LocalRangeReads(RangeReads):
    """The `RangeReads` of local files."""

    def __init__(self, ranges: ByteRanges, open_files: OpenFiles, maps: MappedFiles | None) -> None:
        self._ranges: list[tuple[int, int, int]] = list(zip(*(column.tolist() for column in ranges), strict=True))
        self._descriptor = open_files.descriptor
        self._maps = maps

    def read(self, number: int) -> Bytes:
        file, offset, size = self._ranges[number]
        data = os.pread(self._descriptor(file), size, offset) if size <= _LARGEST_READ else b""
        if len(data) == size:
            return data
        target = np.empty(size, np.uint8).data
        read_fully(self._descriptor(file), offset, target)
        return target

    def read_into(self, number: int, target: memoryview) -> None:
        file, offset, size = self._ranges[number]
        if self._maps is not None and (mapped := self._maps.of(file)) is not None:
            target[:] = mapped[offset : offset + size]
        elif size > _LARGEST_READ or os.preadv(self._descriptor(file), [target], offset) != size:
            read_fully(self._descriptor(file), offset, target)

    def view(self, number: int) -> Bytes:
        file, offset, size = self._ranges[number]
        if self._maps is not None and (mapped := self._maps.of(file)) is not None:
            return mapped[offset : offset + size]
        return self.read(number)


def read_fully(descriptor: int, offset: int, target: memoryview) -> None:
    """Fill a target from a file, with as many calls as that takes."""
    done = 0
    while done < len(target):
        count = os.preadv(descriptor, [target[done : done + _LARGEST_READ]], offset + done)
        if not count:
            raise ReadError(Cause(FaultKind.UNREADABLE, "the file is truncated"))
        done += count
