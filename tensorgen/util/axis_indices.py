"""Indices along an array's axes, as ranges or lists, and taking them from arrays."""

from __future__ import annotations

from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.util.arrays import Integers, Shape

#: The positions that are taken along one axis. A range always ascends.
AxisIndices = range | Integers
#: Axes, each with a list of positions to take along it.
Takes = tuple[tuple[int, Integers], ...]
#: An index as in NumPy, except that each list picks along its own axis.
Part = tuple[int | slice | tuple[int, ...] | EllipsisType, ...]


def narrow_to_part(axes: list[range], part: Part) -> tuple[list[AxisIndices], Shape]:
    """Narrow the axes to a part. In the shape, an axis that a single number picks from is gone."""
    shape = tuple(map(len, axes))
    if not part:
        return list(axes), shape
    entries: list[Any] = list(part) if ... in part else [*part, ...]
    at = entries.index(...)
    if len(entries) - 1 > len(axes):
        raise ReadError(Cause(FaultKind.SHAPE, f"a sample has shape {shape}, which has too few axes for its part"))
    entries[at : at + 1] = [slice(None)] * (len(axes) - len(entries) + 1)
    taken: list[AxisIndices] = []
    for axis, entry in zip(axes, entries, strict=True):
        try:
            if isinstance(entry, slice):
                taken.append(axis[entry] if axis[entry].step > 0 else np.array(axis[entry], np.int64))
            else:
                taken.append(as_axis_indices(np.array([axis[i] for i in np.atleast_1d(entry).tolist()], np.int64)))
        except IndexError:
            raise ReadError(
                Cause(FaultKind.SHAPE, f"a sample has shape {shape}, so its part cannot take position {entry}")
            ) from None
    return taken, tuple(len(axis) for axis, entry in zip(taken, entries, strict=True) if not isinstance(entry, int))


def as_axis_indices(values: Integers) -> AxisIndices:
    """As a range, if they ascend evenly."""
    if len(values) < 2:
        return range(values.item(0), values.item(0) + 1) if len(values) else range(0)
    step = values.item(1) - values.item(0)
    if step > 0 and (np.diff(values) == step).all():
        return range(values.item(0), values.item(-1) + 1, step)
    return values


def as_slice(axis: range) -> slice:
    return slice(axis.start, axis.stop, axis.step)


def as_index(box: Sequence[AxisIndices]) -> tuple[Any, ...]:
    """A NumPy index of these positions along each axis, which can be assigned to."""
    slices, takes = as_slices_and_takes(box)
    if len(takes) > 1:
        return np.ix_(*map(np.asarray, box))
    return (*slices[: takes[0][0]], takes[0][1], *slices[takes[0][0] + 1 :]) if takes else slices


def as_slices_and_takes(box: Sequence[AxisIndices]) -> tuple[tuple[Any, ...], Takes]:
    """An index of the axes that are ranges, and what is left to `take`, which is quicker than indexing by lists."""
    slices: list[Any] = []
    takes: Takes = ()
    for axis in box:
        if isinstance(axis, range):
            slices.append(slice(axis.start, axis.stop, axis.step))
        else:
            takes += ((len(slices), axis),)
            slices.append(slice(None))
    return (*slices, ...), takes


def pick(array: NDArray[Any], box: list[AxisIndices], first_axis: int = 0) -> NDArray[Any]:
    """The elements at these positions of the axes from `first_axis` on."""
    slices, takes = as_slices_and_takes(box)
    array = array[(*[slice(None)] * first_axis, *slices)]
    for axis, positions in takes:
        array = array.take(positions, first_axis + axis)
    return array


def bounds(axis: AxisIndices) -> tuple[int, int]:
    """The lowest and the highest position."""
    return (axis[0], axis[-1]) if isinstance(axis, range) else (int(axis.min()), int(axis.max()))


def shifted(axis: AxisIndices, by: int) -> AxisIndices:
    return range(axis.start + by, axis.stop + by, axis.step) if isinstance(axis, range) else axis + by
