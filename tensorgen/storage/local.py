"""Files on a file system that this machine has mounted."""

from __future__ import annotations

import fcntl
import os
import stat
from collections.abc import Hashable, Iterable, Iterator

from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.storage.base import FileList, FileVersion, RangeReader, ReadOptions, Storage
from tensorgen.storage.local_fetcher import LocalFetcher
from tensorgen.storage.local_listing import list_local_files
from tensorgen.storage.local_reader import LocalRangeReader
from tensorgen.storage.span_reader import SpanReader
from tensorgen.util.counters import ReadCounters

_63_BITS = (1 << 63) - 1


class FileLocked(ReadError):
    """The error for a file that an HDF5 program holds its write lock on."""

    def __init__(self) -> None:
        advice = "If its lock is stale, set HDF5_USE_FILE_LOCKING=FALSE"
        super().__init__(Cause(FaultKind.UNREADABLE, self.words("another program"), advice))

    @staticmethod
    def words(writer: str) -> str:
        return f"{writer} has the file open for writing; wait until it is closed"


class LocalStorage(Storage):
    """The storage of plain paths: local disks, and network file systems that are mounted."""

    def list_files(self, pattern: str) -> list[str]:
        return list_local_files(pattern)

    def version(self, path: str) -> FileVersion:
        return _version_of(os.stat(path))

    def source_for_h5py(self, path: str) -> str:
        return path

    def range_reader(self, files: FileList, options: ReadOptions, counters: ReadCounters) -> RangeReader:
        if options.read_size:
            return SpanReader(LocalFetcher(files.paths), files.sizes, options.read_size)
        return LocalRangeReader(files, options, counters)

    def check_readable(self, path: str) -> FileVersion:
        """It must be a regular file that no HDF5 program has locked for writing, unless locks are turned off."""
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise ReadError(Cause(FaultKind.UNREADABLE, "it is not a regular file"))
            try:
                if _uses_locks():
                    fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FileLocked from None
            except OSError:
                pass  # This file system has no locks.
            return _version_of(status)
        finally:
            os.close(descriptor)

    def stretches_to_checksum(self, path: str, offsets: Iterable[int], size: int) -> Iterator[bytes]:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            for offset in offsets:
                yield os.pread(descriptor, size, offset)
        finally:
            os.close(descriptor)

    def is_listed(self, path: str) -> bool:
        return os.path.lexists(path)

    def is_readable(self, path: str) -> bool:
        return os.access(path, os.R_OK)

    def identity(self, path: str) -> Hashable:
        return file_identity(path)


def file_identity(file: str | int) -> Hashable:
    """The device and the inode of a path or of an open descriptor."""
    status = os.stat(file)
    return status.st_dev, status.st_ino


def _uses_locks() -> bool:
    """False if the user has turned off HDF5's locks, as for a file system on which they do not work."""
    return os.environ.get("HDF5_USE_FILE_LOCKING", "").upper() not in ("FALSE", "0")


def _version_of(status: os.stat_result) -> FileVersion:
    return FileVersion(
        status.st_ino & _63_BITS, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_nlink
    )
