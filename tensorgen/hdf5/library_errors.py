"""The few errors of the HDF5 library that are told apart.

h5py passes on no error codes, so this is the one place that reads a message. Should HDF5 reword one, the error is
still reported, in HDF5's own words.
"""

from __future__ import annotations

from enum import Enum

import h5py

from tensorgen.faults import Cause, FaultKind


class LibraryError(Enum):
    """An error of HDF5's, by the words that it is known by."""

    NOT_HDF5 = "file signature not found"
    TRUNCATED = "truncated file"
    OPEN_FOR_WRITING = "already open for write"
    LOCKING = "lock"
    LINK_CYCLE = "too many links"
    UNKNOWN_VERSION = "bad version number"
    UNKNOWN_SUPERBLOCK = "bad superblock version"

    def matches(self, error: Exception) -> bool:
        return self.value in str(error)


def newer_format(error: Exception) -> Cause | None:
    """The cause, if an error says that something is stored in a version of the format that this HDF5 does not know."""
    if not (LibraryError.UNKNOWN_VERSION.matches(error) or LibraryError.UNKNOWN_SUPERBLOCK.matches(error)):
        return None
    return Cause(
        FaultKind.UNREADABLE,
        f"it cannot be opened ({error}): it is damaged, or was written by an HDF5 newer than h5py's "
        f"{h5py.version.hdf5_version}",
        "For the latter, upgrade h5py: pip install --upgrade h5py",
    )


def why_unopened(error: Exception) -> Cause:
    """The cause, for a dataset that is there but does not open."""
    return newer_format(error) or Cause(FaultKind.UNREADABLE, f"it cannot be opened ({error})")
