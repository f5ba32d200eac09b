"""What a field's steps need to know of each sample of a batch, besides its values."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tensorgen.faults import Cause
from tensorgen.fields.op_runner import OpDraws
from tensorgen.fields.processing_spec import Figures
from tensorgen.util.arrays import Array, Flags

#: Runs the field's validator on the value of one batch row, and gives the cause if that is refused.
Validator = Callable[[int, Array], Cause | None]


class WindowPadding(NamedTuple):
    """The rows of each sample's window that lie outside its episode, and what becomes of them."""

    #: For each sample and each row of its window, whether that is outside.
    outside: Flags
    #: Whether those rows get the field's `pad` value. Otherwise they repeat the nearest row.
    blank: bool

    def within(self, values: Array) -> Flags:
        """`outside`, for only as many rows as `values` has left after cropping."""
        if self.outside.ndim == 1 or values.ndim == 1:
            return self.outside.reshape(len(values), -1)[:, 0]
        return self.outside[:, : values.shape[1]]


class SampleSteps(NamedTuple):
    """The padding, the validator, the random numbers, the masks and the figures of some samples, for one field."""

    window_padding: WindowPadding | None
    validator: Validator
    op_draws: OpDraws
    #: The values of its `where`. Masks that differ in shape are objects, with None for a sample that has none.
    masks: Array | None = None
    #: Under `standardize="file"`, each sample's figures, along a first axis.
    figures: Figures | None = None

    def alone(self, batch_row: int) -> SampleSteps:
        """The same for one sample, as a batch of its own."""
        one, padding = slice(batch_row, batch_row + 1), self.window_padding
        masks = None if self.masks is None else self.masks[one]
        if masks is not None and masks.dtype.hasobject:
            masks = None if masks[0] is None else masks[0][None]
        return SampleSteps(
            padding and WindowPadding(padding.outside[one], padding.blank),
            lambda _, value: self.validator(batch_row, value),
            [None if draws is None else draws[one] for draws in self.op_draws],
            masks,
            self.figures and (self.figures[0][one], self.figures[1][one]),
        )
