"""The contract for a kind of storage, such as a file system or an object store."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from tensorgen.storage.memory_maps import MappedFiles
from tensorgen.util.arrays import Bytes, Integers
from tensorgen.util.counters import ReadCounters

NO_CHECKSUM = -1


class FileVersion(NamedTuple):
    """The state of a file, in 63-bit numbers. The first four, its `stamp`, differ whenever its content does.

    They may differ at other times too, and the rest serve to tell those apart. A store may leave them out.
    """

    inode: int
    size: int
    modified: int
    #: When the file last changed, in nanoseconds. It is here because programs can set `modified` back.
    changed: int
    #: How many hard links it has.
    links: int = 0
    #: The CRC-32 of the whole file or of some stretches, which only a scan takes.
    checksum: int = NO_CHECKSUM
    is_checksum_whole: int = False

    @property
    def stamp(self) -> tuple[int, ...]:
        return self[:4]

    @property
    def content(self) -> tuple[int, ...]:
        """As much as stays the same when the file is linked or renumbered, if there is a checksum to go by."""
        return self.stamp if self.checksum == NO_CHECKSUM else (self.size, self.modified, self.checksum)


class ByteRanges(NamedTuple):
    """Ranges of bytes, with an entry in each array for each. A file is known by its number in a `FileList`."""

    files: Integers
    offsets: Integers
    sizes: Integers


class FileList(NamedTuple):
    """The files of a `RangeReader`. A file's number is its place in `paths` and `versions`."""

    paths: Sequence[str]
    #: A row for each path, as `FileVersion` has it.
    versions: Integers
    #: The numbers that are used. Any others repeat one of these files.
    numbers: Integers

    @property
    def sizes(self) -> Integers:
        return self.versions[:, FileVersion._fields.index("size")]


class ReadOptions(NamedTuple):
    """The conditions under which a `RangeReader` will be used."""

    #: Whether it is in a worker, which can be replaced if it crashes, and not in the user's own process.
    isolated: bool
    #: How many readers divide this process's open files among them.
    reader_count: int = 1
    #: Whether each file is read once an epoch, as one sample.
    whole_files: bool = False
    #: The least that one read should fetch.
    read_size: int = 0


class RangeReads(ABC):
    """Reads of many ranges that have been asked for at once. Each range is taken at most once, mostly in order.

    Taking one waits for it, and raises `ReadError` or `OSError` if that range cannot be read.
    """

    @abstractmethod
    def read(self, number: int) -> Bytes:
        """All the bytes of a range."""

    def read_into(self, number: int, target: memoryview) -> None:
        """The same, into a buffer of its size."""
        target[:] = self.read(number)

    def view(self, number: int) -> Bytes:
        """The same, for a caller that may touch only a few of them. From a mapped file they are not copied."""
        return self.read(number)


class RangeReader(ABC):
    """One process's reader of byte ranges in some files. One thread uses it at a time."""

    #: How many files it can have open at once.
    capacity: int
    #: The files' memory maps, where it has any.
    maps: MappedFiles | None = None

    @abstractmethod
    def read_ranges(self, ranges: ByteRanges) -> RangeReads:
        """Ask for many ranges at once. Storage with a long latency should have several in flight."""

    def read_range(self, file: int, offset: int, target: memoryview) -> None:
        """Fill `target` from one range. Storage with a short latency can do that without the arrays."""
        self.read_ranges(ByteRanges(*np.array([[file], [offset], [len(target)]]))).read_into(0, target)

    def prefetch(self, ranges: Iterable[ByteRanges]) -> contextlib.AbstractContextManager[object]:
        """A hint of all that will be read inside the `with` block. `ranges` costs nothing unless it is iterated."""
        return contextlib.nullcontext()

    def release(self) -> None:
        """Let go of any bytes that it has kept for the tasks so far."""
        return

    @abstractmethod
    def forget(self, file: int) -> None:
        """Let go of a file that has changed."""

    @abstractmethod
    def close(self) -> None:
        """Let go of all files."""


class Storage(ABC):
    """A kind of place where HDF5 files are kept. To add one, subclass this and list it in `registry.STORES`."""

    #: Whether each look at a file is a request over a network.
    is_remote = False

    @abstractmethod
    def list_files(self, pattern: str) -> list[str]:
        """The full paths that a file's name, a folder or a glob stands for, in natural order.

        A name stands for itself even if there is no such file. A folder or a glob with no files is a `ConfigError`.
        """

    @abstractmethod
    def version(self, path: str) -> FileVersion:
        """A file's present version. Raises `FileNotFoundError` or another `OSError` where there is none."""

    @abstractmethod
    def source_for_h5py(self, path: str) -> str | BinaryIO:
        """What `h5py.File` takes to open a file, for the scan and for datasets that are not read directly."""

    @abstractmethod
    def range_reader(self, files: FileList, options: ReadOptions, counters: ReadCounters) -> RangeReader:
        """A reader of these files, which opens none until it reads it."""

    def look_up(self, paths: Iterable[str]) -> None:
        """A hint that these files' versions will be asked for, so that a remote store can find many at a time."""
        return

    def check_readable(self, path: str) -> FileVersion:
        """The version of a file that is fit to be scanned. Raises `ReadError` or `OSError` for any other."""
        return self.version(path)

    def stretches_to_checksum(self, path: str, offsets: Iterable[int], size: int) -> Iterable[Bytes] | None:
        """Up to `size` bytes at each offset, or None in a store where only new content gives a file a new stamp."""
        return None

    def exists(self, path: str) -> bool:
        try:
            self.version(path)
        except OSError:
            return False
        return True

    def is_listed(self, path: str) -> bool:
        """Whether anything has this name, even a link that leads nowhere."""
        return self.exists(path)

    def is_readable(self, path: str) -> bool:
        """Whether this process may read a file."""
        return self.exists(path)

    def identity(self, path: str) -> Hashable:
        """A value that two paths share if they lead to one file. Raises `OSError` where there is no file."""
        return path
