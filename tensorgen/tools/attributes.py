"""Reading HDF5 attributes as values that can be compared across files and written again."""

from __future__ import annotations

from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5a, h5d

from tensorgen.faults import READ_ERRORS
from tensorgen.util.sizes import KiB

# An object's header has room for 64 KiB an attribute.
_MOST_BYTES = 60 * KiB
# These tie a dataset to others of its file, as dimension scales, and would mislead in another.
_DIMENSION_SCALE_NAMES = "CLASS", "NAME", "_Netcdf4Dimid", "_Netcdf4Coordinates"


class AttributeValue(NamedTuple):
    """The value of one attribute, which unlike an array can be compared with `==`.

    The inventory uses it to find the attributes that are the same in every file, and `repack` copies those.
    """

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    #: The bytes, or each of the strings if those vary in length.
    items: bytes | tuple[bytes, ...]

    def array(self) -> np.ndarray[Any, Any]:
        if isinstance(self.items, bytes):
            return np.frombuffer(self.items, self.dtype).reshape(self.shape)
        return np.array(self.items, self.dtype).reshape(self.shape)


def attribute_names(holder: Any) -> list[str]:
    """Return the names of the attributes of a group or a dataset, which is given as a low-level h5py id."""
    names: list[bytes] = []
    if h5a.get_num_attrs(holder):
        h5a.iterate(holder, names.append)
    return [name.decode(errors="surrogateescape") for name in names]


def attribute_value(dataset: h5d.DatasetID, name: str) -> AttributeValue | None:
    """Read an attribute. Return None unless it is numbers or text that can be written elsewhere unchanged."""
    try:
        attribute = h5a.open(dataset, name.encode())
        dtype, shape = attribute.dtype, attribute.shape
        is_plain = not (dtype.hasobject or dtype.shape) or h5py.check_string_dtype(dtype)
        if name in _DIMENSION_SCALE_NAMES or shape is None or 0 in shape or not is_plain:
            return None
        if attribute.get_storage_size() > _MOST_BYTES:
            return None
        values = np.zeros(shape, dtype)
        attribute.read(values)
    except READ_ERRORS:
        return None
    items = tuple(values.ravel().tolist()) if dtype.hasobject else values.tobytes()
    return AttributeValue(dtype, shape, items)
