"""What a field's steps need to know of each sample of a batch, besides its values."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.fields.op_runner import OpDraws
from tensorgen.fields.processing_spec import Figures
from tensorgen.util.arrays import Array, Flags, Shape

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
    #: For each sample, the elements of its stored patch that lie past the volume's end, if any do.
    patch_padding: list[Flags | None] | None = None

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
            self.patch_padding and self.patch_padding[one],
        )


def aligned_padding(patch_padding: list[Flags | None], shape: Shape) -> Flags:
    """The padding of stored patches, for values of this shape.

    Those may have gained axes, at the end or the start. A patch that was decoded to one number has no padding.
    """
    aligned = np.zeros(shape, bool)
    for batch_row, flags in enumerate(patch_padding):
        sample = aligned[batch_row, ...]
        if flags is None or sample.size == 1 < flags.size:
            continue
        gained = sample.ndim - flags.ndim
        if gained >= 0 and all(size in (1, own) for size, own in zip(flags.shape, sample.shape, strict=False)):
            sample[...] = flags.reshape(flags.shape + (1,) * gained)
        elif gained > 0 and sample.shape[gained:] == flags.shape:
            sample[...] = flags
        else:
            problem = f"a padded patch of {flags.shape} is decoded to {sample.shape}, where its padding is not known"
            raise ReadError(Cause(FaultKind.SHAPE, problem, "Have decode keep the shape, and change it in a transform"))
    return aligned
