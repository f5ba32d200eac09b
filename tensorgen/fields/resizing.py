"""Resampling the leading axes of an array, through Pillow."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorgen.util.arrays import Array, Shape

#: The name of each method's filter in Pillow. Some go by two names, since libraries differ.
METHODS = {
    "nearest": "NEAREST",
    "linear": "BILINEAR",
    "bilinear": "BILINEAR",
    "cubic": "BICUBIC",
    "bicubic": "BICUBIC",
    "area": "BOX",
    "lanczos": "LANCZOS",
}


def resized(values: Array, shape: Shape, method: str) -> Array:
    """The values with their leading axes resampled to `shape`, in the same type. Interpolation is in 32-bit floats."""
    if values.shape[: len(shape)] == shape:
        return values
    if method == "nearest":
        for axis, size in enumerate(shape):
            values = values.take((2 * np.arange(size) + 1) * values.shape[axis] // (2 * size), axis)
        return values
    from PIL import Image

    resample = Image.Resampling[METHODS[method]]
    if values.dtype == np.uint8 and len(shape) == 2 and values.shape[2:] in ((), (1,), (3,)):
        image = Image.fromarray(values.squeeze(2) if values.shape[2:] == (1,) else values)
        return np.asarray(image.resize((shape[1], shape[0]), resample)).reshape(*shape, *values.shape[2:])
    result = values.astype(np.float32)
    for axis, size in enumerate(shape):
        result = _resized_along(result, axis, size, resample)
    if values.dtype.kind in "iu":
        limits = np.iinfo(values.dtype)
        result = np.rint(result, dtype=np.float64).clip(limits.min, limits.max)
    return result.astype(values.dtype)


def _resized_along(values: Array, axis: int, size: int, resample: Any) -> Array:
    """Resample one axis, as the height of an image whose width is all the other axes."""
    from PIL import Image

    if values.shape[axis] == size:
        return values
    moved = np.moveaxis(values, axis, 0)
    width = math.prod(moved.shape[1:])
    image = Image.fromarray(moved.reshape(len(moved), width)).resize((width, size), resample)
    return np.moveaxis(np.asarray(image).reshape(size, *moved.shape[1:]), 0, axis)
