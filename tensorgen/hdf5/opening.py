"""Opening a user's file read-only, and knowing whether it can be trusted."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Hashable
from typing import cast

import h5py

from tensorgen.faults import READ_ERRORS, Cause, FaultKind, ReadError
from tensorgen.hdf5.library_errors import LibraryError, newer_format
from tensorgen.hdf5.metadata_prefetch import MetadataPrefetcher
from tensorgen.hdf5.other_formats import why_not_hdf5
from tensorgen.storage.local import file_identity
from tensorgen.storage.registry import storage_for
from tensorgen.storage.remote.remote_file import RemoteFile

_CHUNK_CACHE_BYTES = 1 << 20


def open_for_writing_here() -> set[Hashable]:
    """The identity of each file that this program has open for writing through h5py."""
    h5f = h5py.h5f
    identities = set()
    for handle in h5f.get_obj_ids(types=h5f.OBJ_FILE | h5f.OBJ_GROUP | h5f.OBJ_DATASET):
        with contextlib.suppress(*READ_ERRORS):
            file = h5py.h5i.get_file_id(handle)
            if file.get_intent() & h5f.ACC_RDWR:
                on_disk = file.get_access_plist().get_driver() == h5py.h5fd.SEC2
                identities.add(file_identity(file.get_vfd_handle() if on_disk else os.fsdecode(file.name)))
    return identities


def open_hdf5(path: str, *, isolated: bool, for_scan: bool = False) -> h5py.File:
    """Open a file read-only. With `for_scan`, a remote file's metadata is fetched ahead of HDF5's reads.

    HDF5 lets a file be opened again only with the same locking, so in the user's own process the usual setting comes
    first. A worker takes no lock, so as never to stand in a writer's way, unless HDF5 has the file open already:
    1.14.2 locks the sources of a virtual dataset whatever it is told.
    """
    first_error = None
    source = storage_for(path).source_for_h5py(path)
    if for_scan and isinstance(remote := cast(object, source), RemoteFile):
        remote.on_read = MetadataPrefetcher(remote).on_read
    locking_settings = (False, None) if isolated else (None, False, True, "best-effort")
    for locking in locking_settings:
        try:
            return h5py.File(source, "r", locking=locking, rdcc_nbytes=_CHUNK_CACHE_BYTES)
        except OSError as error:
            first_error = first_error or error
            if not LibraryError.LOCKING.matches(error):
                break
    assert first_error is not None
    raise _why_not_opened(path, first_error)


def _why_not_opened(path: str, error: OSError) -> Exception:
    if LibraryError.NOT_HDF5.matches(error):
        return ReadError(Cause(FaultKind.UNREADABLE, why_not_hdf5(path)))
    if cause := newer_format(error):
        return ReadError(cause)
    if LibraryError.TRUNCATED.matches(error):
        return ReadError(Cause(FaultKind.UNREADABLE, f"the file is truncated ({error})"))
    if LibraryError.OPEN_FOR_WRITING.matches(error):
        return ReadError(
            Cause(
                FaultKind.UNREADABLE,
                "another program has the file open for writing, or ended without closing it (in that case, `h5clear "
                "-s` repairs it)",
            )
        )
    return error
