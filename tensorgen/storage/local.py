"""Files on a file system of this machine."""

from __future__ import annotations

import fcntl
import os
import stat
from typing import NamedTuple

from tensorgen.faults import (
    Cause,
    FaultKind,
    ReadError,
)


class FileVersion(NamedTuple):
    """What changes whenever a file does. The change time is here because programs can set the other back."""

    inode: int
    size: int
    modified: int
    changed: int


class FileLocked(ReadError):
    """The error for a file that an HDF5 program holds its write lock on."""

    def __init__(self) -> None:
        super().__init__(Cause(FaultKind.UNREADABLE, self.words("another program")))

    @staticmethod
    def words(writer: str) -> str:
        return f"{writer} has the file open for writing; wait until it is closed"


def _numbers(status: os.stat_result) -> tuple[int, int, int, int]:
    return status.st_ino & 0x7FFF_FFFF_FFFF_FFFF, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def is_unchanged(path: str, version: tuple[int, ...]) -> bool:
    try:
        return _numbers(os.stat(path)) == version
    except OSError:
        return False


def check_readable(path: str) -> FileVersion:
    """The stamp of a regular, readable file that no HDF5 program is writing."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise ReadError(Cause(FaultKind.UNREADABLE, "it is not a regular file"))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileLocked from None
        except OSError:
            pass  # This file system has no locks.
        return FileVersion(*_numbers(status))
    finally:
        os.close(descriptor)
