"""Recognising the files that are often taken for HDF5, so that the refusal can name its cure."""

from __future__ import annotations

import numpy as np

from tensorgen.storage.registry import read_file_ranges, storage_for

_OLD_MATLAB = (
    "a MATLAB file older than v7.3. Save it again in MATLAB with save(..., '-v7.3'), "
    "or read it with scipy.io.loadmat and write it with h5py"
)
_WEB_PAGE = "a web page, as a download that failed leaves. Download it again"
#: What a file is, and what to do about it, by the bytes that it begins with.
_BY_SIGNATURE = {
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with `git lfs pull`",
    b"/annex/objects/": "a git-annex pointer. Fetch the file itself with `git annex get` or `datalad get`",
    b"MATLAB 5.0 MAT-file": _OLD_MATLAB,
    **dict.fromkeys(
        [b"CDF\x01", b"CDF\x02", b"CDF\x05"], "a netCDF-3 file. Convert it with `nccopy -k nc4 old.nc new.nc`"
    ),
    b"\x0e\x03\x13\x01": "an HDF4 file. Convert it with `h4toh5`",
    b"\x1f\x8b\x08": "a gzip archive. Unpack it first",
    b"PK\x03\x04": "a zip archive, such as an .npz file. Unpack it, or write its arrays with h5py",
    b"\x93NUMPY": "a NumPy .npy file. Read it with numpy.load and write it with h5py",
    **dict.fromkeys([b"<!DOCTYPE html", b"<!doctype html", b"<html"], _WEB_PAGE),
}


def why_not_hdf5(path: str) -> str:
    """Words for a file in which HDF5 finds no signature: what it is and what to do, where that can be told."""
    size = storage_for(path).version(path).size
    if not size:
        return "the file is empty"
    (stored,) = read_file_ranges(path, np.array([0]), np.array([min(size, max(map(len, _BY_SIGNATURE)))]))
    start = bytes(stored)
    found = next((words for signature, words in _BY_SIGNATURE.items() if start.startswith(signature)), None)
    if found is None and path.lower().endswith(".mat") and not start.startswith(b"MATLAB 7.3"):
        found = _OLD_MATLAB  # Version 4 has no signature.
    return "it is not an HDF5 file" if found is None else f"it is not an HDF5 file, but {found}"
