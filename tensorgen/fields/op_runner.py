"""Applying a field's ops to a batch. Neighbouring crops and flips become one pass over it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorgen import kernels
from tensorgen.fields.array_spec import PartialShape
from tensorgen.fields.op_classes import CenterCrop, Op, RandomFlip, ResizingOp, Transpose
from tensorgen.fields.resizing import resized
from tensorgen.util.arrays import Array, Floats, Integers, Shape

#: For each op, its uniform random numbers with a row for each sample. None where it draws none, or none may be drawn.
OpDraws = Sequence[Floats | None]


def output_shape(ops: Sequence[Op], shape: PartialShape, time_axes: int) -> PartialShape:
    """The shape that ops make of a sample's, past its `time_axes` axes of time. Raises `ReadError` if they cannot."""
    for op in ops:
        shape = (*shape[:time_axes], *op._output_shape(shape[time_axes:]))
    return shape


def moved_axis(ops: Sequence[Op], axis: int) -> int:
    """Where an axis of a sample is after these ops."""
    for op in ops:
        if isinstance(op, Transpose) and axis in op.axes:
            axis = op.axes.index(axis)
    return axis


def apply_ops(ops: Sequence[Op], values: Array, draws: OpDraws, time_axes: int, method: str | None) -> Array:
    """Apply ops to an array whose first axis runs over the samples. Padding is zeros. The result may be a view.

    Args:
        ops: The steps.
        values: The samples.
        draws: The steps' random numbers.
        time_axes: How many axes of time follow the first. They are left as they are.
        method: How to resize where an op does not say. None takes the nearest value, whatever an op says.
    """
    leading = values.shape[: 1 + time_axes]
    rows_per_sample = math.prod(leading[1:])
    view = _BoxView(values.reshape(math.prod(leading), *values.shape[len(leading) :]))
    for op, sample_draws in zip(ops, draws, strict=True):
        row_draws = None if sample_draws is None else sample_draws.repeat(rows_per_sample, axis=0)
        shape: Any = op._output_shape(view.shape)
        if isinstance(op, CenterCrop):
            view = view.cropped(op._starts(view.shape, row_draws), op.shape)
        elif isinstance(op, RandomFlip) and row_draws is not None:
            view.flip(op.axis, row_draws[:, 0] < 0.5)
        elif isinstance(op, Transpose):
            axes = (*op.axes, *range(len(op.axes), len(shape)))
            view = _BoxView(view.array().transpose(0, *(axis + 1 for axis in axes)))
        elif isinstance(op, ResizingOp):
            rows = view.array()
            result = np.empty((len(rows), *shape), rows.dtype)
            for number, row in enumerate(rows):
                box = op._box(row.shape, None if row_draws is None else row_draws[number])
                result[number] = resized(row[box], op.shape, "nearest" if method is None else op.method or method)
            view = _BoxView(result)
    return view.array().reshape(*leading, *view.shape)


class _BoxView:
    """A box of each row of an array, perhaps reversed along some axes, which is copied only when it is asked for."""

    def __init__(self, rows: Array) -> None:
        self.shape: Shape = rows.shape[1:]
        self._rows = rows
        self._starts = np.zeros((len(rows), len(self.shape)), np.int64)
        self._flips = np.zeros_like(self._starts)

    def flip(self, axis: int, chosen: Array) -> None:
        self._flips[:, axis] ^= chosen

    def cropped(self, starts: Integers, shape: Shape) -> _BoxView:
        """A box within this one, along its leading axes."""
        axes = len(shape)
        spare = np.subtract(self.shape[:axes], shape)
        leaves_box = (starts < 0).any() or (starts > spare).any()
        is_cropped = self.shape != self._rows.shape[1:] or self._starts.any()
        # What an earlier crop has cut away must not come back as this one's padding.
        view = _BoxView(self.array()) if leaves_box and is_cropped else self
        view._starts[:, :axes] += np.where(view._flips[:, :axes], spare - starts, starts)
        view.shape = (*shape, *view.shape[axes:])
        return view

    def array(self) -> Array:
        rows = self._rows
        is_changed = self._starts.any(axis=0) | self._flips.any(axis=0) | np.not_equal(self.shape, rows.shape[1:])
        if not is_changed.any():
            return rows
        # The axes after the last that changes are copied together, as one element.
        axes = int(np.flatnonzero(is_changed)[-1]) + 1
        result = np.empty((len(rows), *self.shape), rows.dtype)
        element_size = math.prod(self.shape[axes:])

        def as_bytes(array: Array) -> Array:
            return np.ascontiguousarray(array).reshape(*array.shape[: 1 + axes], element_size).view(np.uint8)

        starts, flips = self._starts[:, :axes].copy(), self._flips[:, :axes].copy()
        kernels.crop_flip(as_bytes(rows), starts, flips, as_bytes(result))
        return result
