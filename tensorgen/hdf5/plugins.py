"""HDF5's filter plugins, which h5py needs for the datasets that it reads."""

from __future__ import annotations

import contextlib
import functools

import h5py

from tensorgen.faults import Cause, FaultKind, ReadError


@functools.cache
def load_plugins() -> None:
    with contextlib.suppress(ImportError):
        import hdf5plugin  # noqa: F401  (importing it registers its filters)


def hdf5_has_filter(code: int) -> bool:
    """Whether HDF5 can undo this filter, with hdf5plugin's help if that is installed."""
    if not h5py.h5z.filter_avail(code):
        load_plugins()
    return bool(h5py.h5z.filter_avail(code))


def missing_filter(code: int, name: str) -> ReadError:
    label = f"{name} (filter {code})" if name else f"filter {code}"
    return ReadError(
        Cause(
            FaultKind.UNREADABLE,
            f"it is stored with {label}, which is not installed. For Blosc, LZ4, Zstandard, bitshuffle and more, run: "
            "pip install hdf5plugin imagecodecs. For any other filter, put its plugin on HDF5_PLUGIN_PATH.",
        )
    )
