"""The few errors of the HDF5 library that are told apart.

h5py passes on no error codes, so this is the one place that reads a message. Should HDF5 reword one, the error is
still reported, in HDF5's own words.
"""

from __future__ import annotations

from enum import Enum


class LibraryError(Enum):
    """An error of HDF5's, by the words that it is known by."""

    NOT_HDF5 = "file signature not found"
    TRUNCATED = "truncated file"
    OPEN_FOR_WRITING = "already open for write"
    LOCKING = "lock"
    LINK_CYCLE = "too many links"

    def matches(self, error: Exception) -> bool:
        return self.value in str(error)
