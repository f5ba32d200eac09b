"""A field bound to the data: the shape and the type that it gives, or why it cannot give any."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from tensorgen.errors import ConfigError, ReadError
from tensorgen.fields.array_spec import ArraySpec, PartialShape, common_shape
from tensorgen.fields.casting import TEXT, holds, promote
from tensorgen.fields.processing_spec import ProcessingSpec
from tensorgen.util.arrays import DType, Shape
from tensorgen.util.positions import Part, narrow_to_part

# A field with up to so many values in a sample, or with up to so many classes, is summed up each epoch.
_SMALL, _FEW_CLASSES = 16, 256


class SummarySpec(NamedTuple):
    """What the statistics are told of each sample: its values, its class, or its count of each class."""

    kind: Literal["values", "class", "counts"]
    shape: Shape

    @property
    def width(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class BoundField:
    name: str
    steps: ProcessingSpec
    #: The origins that it is made from, and the member of each if they are records.
    pieces: tuple[tuple[int, str | None], ...]
    stacked: bool
    #: What is left to take of each piece, where the reader has not done so.
    parts: tuple[Part, ...]
    #: The stored values, side by side.
    stored: ArraySpec
    #: Whether a sample's first axis is the rows of a window.
    windowed: bool = False
    #: Whether every piece is one array for a whole batch, with a value for each sample.
    complete: bool = True

    @classmethod
    def of(
        cls,
        name: str,
        steps: ProcessingSpec,
        pieces: Sequence[tuple[int, str | None, ArraySpec]],
        *,
        stacked: bool,
        parts: Sequence[Part],
        windowed: bool,
        complete: bool,
    ) -> BoundField:
        forms = [
            _part_of(name, _member_of(name, form, member), part, windowed)
            for (_, member, form), part in zip(pieces, parts, strict=True)
        ]
        stored = _side_by_side(name, forms, windowed) if stacked else forms[0]
        tensor = cls(
            name, steps, tuple(piece[:2] for piece in pieces), stacked, tuple(parts), stored, windowed, complete
        )
        tensor._require_sense()
        return tensor

    def with_steps(self, **changes: Any) -> BoundField:
        tensor = replace(self, steps=replace(self.steps, **changes))
        tensor._require_sense()
        return tensor

    def presence(self) -> BoundField | None:
        """A flag for each sample that has any value, or None if one that has none fails."""
        if self.steps.gives != "values" or (self.steps.missing is None and not self.steps.sentinels):
            return None
        return replace(self, steps=replace(self.steps, gives="mask", mask_axes=0))

    @cached_property
    def untouched(self) -> bool:
        """Whether it is its one origin just as that is read."""
        steps = self.steps
        idle = steps.classes is None and not (steps.standardize or steps.sentinels or steps.validate or steps.augment)
        alone = self.complete and not (self.stacked or self.parts[0]) and self.pieces[0][1] is None
        return idle and alone and steps.gives == "values" and self.form.fixed and self.form == self.stored

    @cached_property
    def fitted(self) -> PartialShape | None:
        """The shape of the stored values once they are padded or cropped."""
        stored, wanted = self.stored.shape, self.steps.shape
        if wanted is None:
            # A label stored as a column is one label, as it is for Keras's to_categorical.
            column = stored is not None and stored[self.windowed :][-1:] == (1,)
            return stored[:-1] if stored is not None and column and self.steps.classes is not None else stored
        if stored is None:
            return wanted
        if any(axis != 1 for axis in (*stored[len(wanted) :], *wanted[len(stored) :])):
            raise ConfigError(
                f"{self.name!r} has shape={wanted}, but a sample of it is {stored}. "
                "shape pads and crops axes, and does not add or remove any."
            )
        return tuple(stored[axis] if size is None else size for axis, size in enumerate(wanted))

    @cached_property
    def form(self) -> ArraySpec:
        steps, shape = self.steps, self.fitted
        if steps.gives == "lengths":
            return ArraySpec((), np.dtype(np.int64))
        if steps.gives == "mask":
            return ArraySpec(shape if shape is None else shape[: steps.mask_axes], np.dtype(bool))
        if steps.classes is not None and steps.one_hot and shape is not None:
            shape = (*shape, len(steps.classes))
        return ArraySpec(shape, self.dtype_for(self.stored.dtype))

    @property
    def to_longest(self) -> bool:
        """Whether it is padded to the longest in its batch."""
        return None in (self.steps.shape or ()) and self.steps.gives != "lengths"

    @cached_property
    def watch(self) -> SummarySpec | None:
        steps, shape, dtype = self.steps, ArraySpec(self.fitted, None).whole_shape, self.stored.dtype
        if steps.gives != "values":
            return None
        if steps.channels is not None or (steps.classes is not None and shape is not None and math.prod(shape) == 1):
            return SummarySpec("class", ())
        if steps.classes is not None:
            return SummarySpec("counts", (len(steps.classes) + 1,)) if len(steps.classes) <= _FEW_CLASSES else None
        dtype = steps.dtype if dtype is None else dtype
        numeric = dtype is not None and dtype.kind in "biuf"
        return (
            SummarySpec("values", shape) if numeric and shape is not None and 0 < math.prod(shape) <= _SMALL else None
        )

    @property
    def padding(self) -> Any:
        """What it is padded with, or None for zeros."""
        return self.steps.pad if self.steps.gives == "values" else None

    def dtype_for(self, stored: DType | None) -> DType | None:
        """The type that it is delivered in, given the stored one."""
        steps = self.steps
        if steps.dtype is None and steps.classes is not None:
            return np.dtype(np.float32 if steps.one_hot else np.int64)
        if steps.dtype is None and steps.standardize:
            return None if stored is None else np.dtype(np.float64 if stored == np.float64 else np.float32)
        dtype = stored if steps.dtype is None else steps.dtype
        words = [value for value in (steps.pad, steps.missing) if isinstance(value, str)]
        if stored is None or dtype is None or stored.kind not in "SU" or not (dtype.kind == "U" or words):
            return dtype
        width = stored.itemsize // (4 if stored.kind == "U" else 1)
        return np.dtype((str, max(width, *map(len, words), 1))) if width and dtype.kind in "SU" else dtype

    def _require_sense(self) -> None:
        steps, stored, dtype = self.steps, self.stored, self.form.dtype
        if steps.gives == "lengths" and self.fitted == ():
            raise ConfigError(f"{self.name!r} is a scalar, which has no length. Its mask() says if it is there.")
        if steps.gives != "values":
            return
        kind = "f" if stored.dtype is None else stored.dtype.kind
        if kind not in "biufcSU" and (steps.dtype is not None or steps.classes or steps.standardize or steps.sentinels):
            raise ConfigError(f"{self.name!r} holds {stored.dtype}, not numbers or text. Choose from it with member=.")
        if (steps.standardize or steps.bins is not None) and kind not in "biuf":
            raise ConfigError(f"{self.name!r} holds {stored.dtype}, but standardize and bins need real numbers.")
        if steps.standardize and dtype is not None and dtype.kind != "f":
            raise ConfigError(f"{self.name!r} is standardized, so its dtype must be a float, not {dtype}.")
        for value in steps.sentinels if stored.dtype is not None else ():
            if isinstance(value, str) != (kind in "SU"):
                raise ConfigError(f"{self.name!r} holds {stored.dtype}, which never equals sentinel={value!r}.")
        for argument, value in ("pad", steps.pad), ("missing", steps.missing):
            named = argument == "missing" and isinstance(value, str) and value in (steps.classes or ())
            if value is not None and dtype is not None and not named and not holds(dtype, value):
                raise ConfigError(
                    f"{self.name!r} is delivered as {dtype}, which cannot hold {argument}={value!r}. "
                    "Give it another value, or another dtype."
                )
        if steps.classes is not None and steps.one_hot and isinstance(steps.missing, int | float) and steps.missing > 0:
            raise ConfigError(
                f"{self.name!r} is one-hot, so missing={steps.missing} would fill every class. "
                "Pass 0, or name the classes and pass one of the names."
            )
        shape = self.fitted
        if steps.standardize.startswith("channels") and shape is not None:
            axis = 0 if steps.standardize == "channels_first" else -1
            if not shape or shape[axis] is None:
                raise ConfigError(f"{self.name!r} is {stored}, which has no axis of channels to standardize.")
        for figure in steps.figures or () if shape is not None else ():
            pairs = zip(figure.shape[::-1], (shape or ())[::-1], strict=False)
            if figure.ndim > len(shape or ()) or any(size not in (1, own) for size, own in pairs):
                raise ConfigError(f"{self.name!r} is {stored}, which figures of shape {figure.shape} do not fit.")


def _member_of(name: str, form: ArraySpec, member: str | None) -> ArraySpec:
    if member is None or form.dtype is None:
        return form
    if member not in (form.dtype.names or ()):
        has = ", ".join(map(repr, form.dtype.names)) if form.dtype.names else f"plain values of {form.dtype}"
        raise ConfigError(f"{name!r}: there is no member {member!r}. It has {has}.")
    dtype = form.dtype[member]
    return ArraySpec(None if form.shape is None else form.shape + dtype.shape, dtype.base)


def _part_of(name: str, form: ArraySpec, part: Part, windowed: bool) -> ArraySpec:
    if not part or form.shape is None:
        return form
    axes = [range(size or 0) for size in form.shape[windowed:]]
    try:
        shape = narrow_to_part(axes, part)[1] if None not in form.shape else None
    except ReadError as error:
        raise ConfigError(f"{name!r}: {error}.") from None
    return ArraySpec(None if shape is None else form.shape[:windowed] + shape, form.dtype)


def _column_shape(shape: PartialShape, windowed: bool) -> PartialShape:
    """Without a last axis of one, which a dataset of one column has."""
    return shape[:-1] if shape[windowed:][-1:] == (1,) else shape


def _side_by_side(name: str, forms: list[ArraySpec], windowed: bool) -> ArraySpec:
    shapes = [None if form.shape is None else _column_shape(form.shape, windowed) for form in forms]
    types = [TEXT if form.dtype is None else form.dtype for form in forms]
    dtype = promote(types)
    if dtype is None and all(each.kind in "biuf" for each in types):
        dtype = np.dtype(np.float64)  # Each integer is checked as it is cast.
    outline = common_shape(shapes)
    clash = outline is not None and any(
        len(set(sizes) - {None}) > 1 for sizes in zip(*filter(None, shapes), strict=True)
    )
    if clash or dtype is None or (outline is None and None not in shapes):
        raise ConfigError(f"{name!r} cannot be stacked, since it is made of {', '.join(sorted(set(map(str, forms))))}.")
    return ArraySpec(None if outline is None else (*outline, len(forms)), dtype)
