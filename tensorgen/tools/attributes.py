"""Attributes' values in a form that can be compared across files and written again."""

from __future__ import annotations

from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5a, h5d

from tensorgen.faults import (
    READ_ERRORS,
)
from tensorgen.util.sizes import KiB

# An object's header has room for 64 KiB an attribute.
_MOST_BYTES = 60 * KiB
# These tie a dataset to others of its file, as dimension scales, and would mislead in another.
_STRUCTURAL = "CLASS", "NAME", "_Netcdf4Dimid", "_Netcdf4Coordinates"


class AttributeValue(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    #: The bytes, or each of the strings if those vary in length.
    items: bytes | tuple[bytes, ...]

    def array(self) -> np.ndarray[Any, Any]:
        if isinstance(self.items, bytes):
            return np.frombuffer(self.items, self.dtype).reshape(self.shape)
        return np.array(self.items, self.dtype).reshape(self.shape)


def names_of(holder: Any) -> list[str]:
    names: list[bytes] = []
    if h5a.get_num_attrs(holder):
        h5a.iterate(holder, names.append)
    return [name.decode(errors="surrogateescape") for name in names]


def value_of(dataset: h5d.DatasetID, name: str) -> AttributeValue | None:
    """None unless it is numbers or text that can be written elsewhere as it is."""
    try:
        attribute = h5a.open(dataset, name.encode())
        dtype, shape = attribute.dtype, attribute.shape
        plain = not (dtype.hasobject or dtype.shape) or h5py.check_string_dtype(dtype)
        if name in _STRUCTURAL or shape is None or 0 in shape or not plain:
            return None
        if attribute.get_storage_size() > _MOST_BYTES:
            return None
        values = np.zeros(shape, dtype)
        attribute.read(values)
    except READ_ERRORS:
        return None
    return AttributeValue(dtype, shape, tuple(values.ravel().tolist()) if dtype.hasobject else values.tobytes())
