"""Telling whether a dataset holds the bytes of JPEG or PNG images, and of what shapes, from a few of its values."""

from __future__ import annotations

import math

import h5py
import numpy as np

from tensorgen.fields.images import SIGNATURE_BYTES, declared_shape, is_image
from tensorgen.util.arrays import DType, Shape

# No JPEG or PNG is shorter.
_LEAST_BYTES = 64
_ROWS_LOOKED_AT = 16


def has_byte_axis(dtype: DType) -> bool:
    """Whether an image of this stored type takes up the last axis, and is not one element."""
    return dtype.kind in "iu"


def may_hold_images(dtype: DType, shape: Shape) -> bool:
    """Whether a dataset of this type and shape could be one encoded image, or one in each row."""
    if not math.prod(shape):
        return False
    if has_byte_axis(dtype):
        return dtype.itemsize == 1 and len(shape) in (1, 2) and shape[-1] >= _LEAST_BYTES
    element = h5py.check_vlen_dtype(dtype)
    if isinstance(element, np.dtype):
        return element.itemsize == 1 and len(shape) <= 1
    return dtype.kind in "SV" and not dtype.names and dtype.itemsize >= _LEAST_BYTES and len(shape) <= 1


def image_shapes(dataset: h5py.Dataset) -> frozenset[Shape]:
    """Return the shapes of a few of a dataset's images, evenly spaced, or none if its first value is no image."""
    has_rows = dataset.ndim > has_byte_axis(dataset.dtype)
    first: tuple[int, ...] = (0,) if has_rows else ()
    start = dataset[(*first, slice(SIGNATURE_BYTES))] if has_byte_axis(dataset.dtype) else dataset[first]
    if not is_image(np.asarray(start).tobytes()):
        return frozenset()
    places = [first]
    if has_rows:
        places = [(row,) for row in np.unique(np.linspace(0, len(dataset) - 1, _ROWS_LOOKED_AT).astype(int)).tolist()]
    return frozenset(filter(None, (declared_shape(np.asarray(dataset[place]).tobytes()) for place in places)))
