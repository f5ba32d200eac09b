"""Cropping and padding arrays whose first axis runs over the samples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.fields.array_spec import PartialShape
from tensorgen.util.arrays import Array


def crop(values: Array, shape: PartialShape | None) -> Array:
    """Cut each axis at its end, to at most `shape`. Last axes of length one are added or dropped to match it."""
    if shape is None or values.shape[1:] == shape:
        return values
    stored = values.shape[1:]
    if any(size != 1 for size in (*stored[len(shape) :], *shape[len(stored) :])):
        raise ReadError(Cause(FaultKind.SHAPE, f"it has shape {stored}, which cannot be padded or cropped to {shape}"))
    values = values.reshape(len(values), *stored[: len(shape)], *shape[len(stored) :])
    return values[(slice(None), *map(slice, shape))]


def padded(values: Array, shape: Sequence[int], fill: Any, out: Array | None = None) -> Array:
    """Lengthen each axis at its end to `shape`, with `fill` or else zeros, in `out` if that is given."""
    if out is None:
        if values.shape[1:] == tuple(shape):
            return values
        dtype = np.result_type(values, np.array(fill)) if isinstance(fill, str) else values.dtype
        out = np.empty((len(values), *shape), dtype)
    if values.shape != out.shape:
        out[...] = np.zeros((), out.dtype) if fill is None else fill
    out[tuple(map(slice, values.shape))] = values
    return out


def stack_to_longest(samples: Sequence[Array], fill: Any) -> Array:
    """Stack samples of one rank into a batch, padding each axis to the longest."""
    shape = [max(sizes) for sizes in zip(*(sample.shape for sample in samples), strict=True)]
    types = {sample.dtype for sample in samples} | ({np.array(fill).dtype} if isinstance(fill, str) else set())
    out = np.empty((len(samples), *shape), np.result_type(*types))
    for batch_row, sample in enumerate(samples):
        padded(sample[np.newaxis], shape, fill, out[batch_row : batch_row + 1])
    return out


def spread(flags: Array, like: Array) -> Array:
    """Flags for the leading axes of an array, repeated along its others."""
    return np.broadcast_to(flags.reshape(flags.shape + (1,) * (like.ndim - flags.ndim)), like.shape)
