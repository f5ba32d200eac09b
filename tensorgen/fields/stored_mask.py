"""A field's `where`: the stored mask that says which of its values are real."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.fields.array_spec import ArraySpec, PartialShape
from tensorgen.util.arrays import Array, Flags, Shape

if TYPE_CHECKING:
    from tensorgen.fields.bound_field import BoundField


class StoredMask(NamedTuple):
    """A mask that is bound to its sources, and how it lines up with the values of the field whose `where` it is."""

    field: BoundField
    #: How many of the values' first axes it lacks: a window's time, or the channels of a patch.
    skipped_axes: int
    #: Whether it covers the values before their `part` is taken, and so is cut with them.
    is_cut: bool

    @classmethod
    def of(cls, owner: BoundField, mask: BoundField, skipped_axes: int, uncut: ArraySpec | None) -> StoredMask:
        """Line a mask up with its owner, or raise. `uncut` is the owner's spec before a `part` that the mask lacks."""
        dtype = mask.spec.dtype
        if dtype is not None and dtype.kind not in "biuf":
            cure = "Choose from it with member=" if dtype.names else "Make one with where=Field(..., decode=function)"
            raise ConfigError(
                f"{owner.name!r} has where={mask.name!r}, which is {mask.spec}, but a mask holds flags or numbers. "
                f"{cure}."
            )
        for spec in filter(None, (uncut, owner.stored_spec)):
            stored_mask = cls(mask, skipped_axes, is_cut=spec is uncut)
            if mask.spec.shape is None or spec.shape is None or stored_mask._covers(mask.spec.shape, spec.shape):
                return stored_mask
        raise ConfigError(
            f"{owner.name!r} is {uncut or owner.stored_spec}, and its mask {mask.name!r} is {mask.spec}. A mask must "
            "have the shape of a sample, or of its first axes. To take less of it, pass where=Field(..., part=...). "
            "To give it a first axis, as for a map that covers every level, pass its Field decode=lambda m: m[None]."
        )

    def __str__(self) -> str:
        inner = self.field.where
        return self.field.name if inner is None else f"{self.field.name} where={inner}"

    def ruled_out(self, masks: Array, shape: Shape) -> Flags:
        """For a batch of values of this shape, those at which the samples' masks are False, 0 or NaN."""
        name = self.field.name
        if masks.dtype.kind not in "biuf":
            raise ReadError(Cause(FaultKind.VALUE, f"its mask {name!r} holds {masks.dtype}, not flags or numbers"))
        if not self._covers(masks.shape[1:], shape[1:]):
            problem = f"it has shape {shape[1:]}, whose first axes its mask {name!r}, of {masks.shape[1:]}, must have"
            raise ReadError(Cause(FaultKind.SHAPE, problem))
        flags = masks == 0
        if masks.dtype.kind == "f":
            flags |= np.isnan(masks)
        aligned = (len(masks), *[1] * self.skipped_axes, *masks.shape[1:], *[1] * len(shape))[: len(shape)]
        return np.broadcast_to(flags.reshape(aligned), shape)

    def _covers(self, mask_shape: PartialShape, shape: PartialShape) -> bool:
        """Whether a mask fits a sample. An axis of one stands for any length, unless it is a ragged row's."""
        shape = shape[self.skipped_axes :]
        declared = () if self.field.decoding else self.field.spec.shape or ()
        ragged_axes = {axis for axis, size in enumerate(declared) if size is None}
        spare_sizes = (1, None) if self.field.decoding else (1,)  # An image may turn out to be grey.
        return all(size in spare_sizes for size in mask_shape[len(shape) :]) and all(
            size is None or wanted in (size, None) or (size == 1 and axis not in ragged_axes)
            for axis, (size, wanted) in enumerate(zip(mask_shape, shape, strict=False))
        )
