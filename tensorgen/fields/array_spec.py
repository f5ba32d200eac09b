"""What is known of a value's shape and type before it is read."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from tensorgen.fields.casting import TEXT
from tensorgen.util.arrays import DType, Shape

_MOST_MEMBERS_SHOWN = 4


class ArraySpec(NamedTuple):
    """The shape and the dtype of one sample's value, as far as they are known before reading. None is unknown."""

    shape: PartialShape | None
    dtype: DType | None

    @property
    def whole_shape(self) -> Shape | None:
        """The shape, if every axis of it is known."""
        return None if self.shape is None or None in self.shape else tuple(axis or 0 for axis in self.shape)

    @property
    def fixed(self) -> bool:
        """Whether every sample takes the same, known number of bytes."""
        return self.whole_shape is not None and self.dtype is not None and self.dtype != TEXT

    def __str__(self) -> str:
        shape = "(varying shape)" if self.shape is None else str(self.shape)
        if self.dtype is None:
            return f"{shape} of any type"
        if (members := len(self.dtype.names or ())) > _MOST_MEMBERS_SHOWN:
            return f"{shape} records of {members} members"
        return f"{shape} {'text' if self.dtype == TEXT else self.dtype}"


def common_shape(shapes: Collection[PartialShape | None]) -> PartialShape | None:
    """The shape that covers all of these, with None for each axis on which they differ. None if ranks do."""
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes) or len(set(map(len, known))) != 1:
        return None
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*known, strict=True))


#: A shape in which None marks an axis that varies.
PartialShape = tuple[int | None, ...]
