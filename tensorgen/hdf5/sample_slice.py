"""Which elements of a dataset make a sample."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum

import numpy as np

from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.util.arrays import Flags, Shape
from tensorgen.util.axis_indices import AxisIndices, Part, as_axis_indices, narrow_to_part


class RowUnit(Enum):
    """What a dataset has one row for. Only shards that hold several episodes have any but the first."""

    ROW = "row of its shard"
    EPISODE = "episode"
    STEP = "step of time, which the episodes share"


@dataclass(frozen=True)
class SampleSlice:
    """The rule that cuts a dataset into rows, and a row into what a sample takes of it."""

    #: The axis that runs over the rows, or None if the whole dataset is one row.
    axis: int | None = 0
    #: A field's `part`.
    part: Part = ()
    #: Where a row is cut into patches: for each axis a patch's size, or None if the axis is taken whole.
    patch: tuple[int | None, ...] = ()
    #: Whether the axes before `axis` run over the rows too, as if they and it were reshaped into one.
    flattens: bool = False
    unit: RowUnit = RowUnit.ROW

    def split(self, shape: Shape) -> tuple[int, Shape]:
        """The number of rows in a dataset, and the shape of one as it is stored."""
        if self.axis is None:
            return 1, shape
        if not -len(shape) <= self.axis < len(shape):
            raise ReadError(
                Cause(FaultKind.SHAPE, f"it has shape {shape}, and so no axis {self.axis} to run over the samples")
            )
        axis = self.axis % len(shape)
        if self.flattens:
            return math.prod(shape[: axis + 1]), shape[axis + 1 :]
        return shape[axis], shape[:axis] + shape[axis + 1 :]

    def box(self, row_shape: Shape, corner: Shape = ()) -> tuple[list[AxisIndices], Shape]:
        """What is taken along each axis of a row, and the shape that this is delivered in.

        Where a patch is larger than the row, the last element is taken again. The field's steps make that padding.
        """
        box, shape = self._whole_box(row_shape, corner)
        for axis in self._short_axes(row_shape):
            box[axis] = as_axis_indices(np.minimum(np.asarray(box[axis], np.int64), row_shape[axis] - 1))
        return box, shape

    def padding(self, row_shape: Shape) -> Flags | None:
        """For each element of a patch, whether it lies past the row's end. None if a patch fits in the row.

        It is the same for all of a row's patches, since each starts at 0 along an axis that is too short.
        """
        if not (short_axes := self._short_axes(row_shape)):
            return None
        box, shape = self._whole_box(row_shape, ())
        flags = np.zeros(tuple(map(len, box)), bool)
        for axis in short_axes:
            np.moveaxis(flags, axis, 0)[np.asarray(box[axis]) >= row_shape[axis]] = True
        return flags.reshape(shape)

    def _short_axes(self, row_shape: Shape) -> list[int]:
        return [axis for axis, size in enumerate(self.patch) if size is not None and size > row_shape[axis]]

    def _whole_box(self, row_shape: Shape, corner: Shape) -> tuple[list[AxisIndices], Shape]:
        axes = [range(size) for size in row_shape]
        if self.patch:
            if len(self.patch) != len(axes):
                raise ReadError(
                    Cause(FaultKind.SHAPE, f"it has shape {row_shape}, where {len(self.patch)} axes are expected")
                )
            starts = iter(corner)
            for axis, size in enumerate(self.patch):
                if size is not None:
                    axes[axis] = range(start := next(starts, 0), start + size)
        return narrow_to_part(axes, self.part)
