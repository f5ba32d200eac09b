"""Memory maps of local files, from which rows are copied with no system call.

Touching a mapped file that has shrunk raises SIGBUS, so only a worker, which can be replaced, maps files.
"""

from __future__ import annotations

import contextlib
import mmap

import numpy as np

from tensorgen.storage.open_files import OpenFiles, descriptor_limit
from tensorgen.util.arrays import Integers

_MOST_MAPS = 8192


def most_maps() -> int:
    return min(descriptor_limit() // 2, _MOST_MAPS)  # Each map holds a descriptor.


class MappedFiles:
    """Memory maps of files by their numbers, each made when it is first needed."""

    def __init__(self, open_files: OpenFiles, sizes: Integers, file_count: int) -> None:
        #: The bytes of each file that has been mapped.
        self.views: dict[int, memoryview] = {}
        self._open_files = open_files
        self._sizes = sizes
        self._file_count = file_count
        self._tried = np.zeros(len(sizes), bool)

    def of(self, file: int) -> memoryview | None:
        """A file's bytes, or None if it cannot be mapped."""
        if not self._tried[file]:
            self._tried[file] = True
            with contextlib.suppress(OSError, ValueError):  # It is then read with pread, which will say why not.
                descriptor = self._open_files.descriptor(file)
                self.views[file] = memoryview(mmap.mmap(descriptor, self._sizes.item(file), access=mmap.ACCESS_READ))
        return self.views.get(file)

    def has_all(self, files: Integers) -> bool:
        """Whether each of these files can be mapped, and so is in `views`."""
        if len(self.views) == self._file_count:
            return True
        return all(self.of(file) is not None for file in set(files.tolist()) - self.views.keys())

    def forget(self, file: int) -> None:
        self.views.pop(file, None)
        self._tried[file] = False

    def close(self) -> None:
        self.views.clear()
