"""A field bound to the data: the shape and the type that it gives, or why it cannot give any."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.faults import (
    ReadError,
)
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
    processing: ProcessingSpec
    #: The origins that it is made from, and the member of each if they are records.
    source_refs: tuple[tuple[int, str | None], ...]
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
        processing: ProcessingSpec,
        pieces: Sequence[tuple[int, str | None, ArraySpec]],
        *,
        stacked: bool,
        parts: Sequence[Part],
        windowed: bool,
        complete: bool,
    ) -> BoundField:
        specs = [
            _part_of(name, _member_of(name, spec, member), part, windowed)
            for (_, member, spec), part in zip(pieces, parts, strict=True)
        ]
        stored = _side_by_side(name, specs, windowed) if stacked else specs[0]
        field = cls(
            name, processing, tuple(piece[:2] for piece in pieces), stacked, tuple(parts), stored, windowed, complete
        )
        field._require_sense()
        return field

    def with_processing(self, **changes: Any) -> BoundField:
        field = replace(self, processing=replace(self.processing, **changes))
        field._require_sense()
        return field

    def presence(self) -> BoundField | None:
        """A flag for each sample that has any value, or None if one that has none fails."""
        if self.processing.gives != "values" or (self.processing.missing is None and not self.processing.sentinels):
            return None
        return replace(self, processing=replace(self.processing, gives="mask", mask_axes=0))

    @cached_property
    def is_as_stored(self) -> bool:
        """Whether it is its one origin just as that is read."""
        processing = self.processing
        idle = processing.classes is None and not (
            processing.standardize or processing.sentinels or processing.validate or processing.augment
        )
        alone = self.complete and not (self.stacked or self.parts[0]) and self.source_refs[0][1] is None
        return idle and alone and processing.gives == "values" and self.spec.fixed and self.spec == self.stored

    @cached_property
    def fitted(self) -> PartialShape | None:
        """The shape of the stored values once they are padded or cropped."""
        stored, wanted = self.stored.shape, self.processing.shape
        if wanted is None:
            # A label stored as a column is one label, as it is for Keras's to_categorical.
            column = stored is not None and stored[self.windowed :][-1:] == (1,)
            return stored[:-1] if stored is not None and column and self.processing.classes is not None else stored
        if stored is None:
            return wanted
        if any(axis != 1 for axis in (*stored[len(wanted) :], *wanted[len(stored) :])):
            raise ConfigError(
                f"{self.name!r} has shape={wanted}, but a sample of it is {stored}. "
                "shape pads and crops axes, and does not add or remove any."
            )
        return tuple(stored[axis] if size is None else size for axis, size in enumerate(wanted))

    @cached_property
    def spec(self) -> ArraySpec:
        processing, shape = self.processing, self.fitted
        if processing.gives == "lengths":
            return ArraySpec((), np.dtype(np.int64))
        if processing.gives == "mask":
            return ArraySpec(shape if shape is None else shape[: processing.mask_axes], np.dtype(bool))
        if processing.classes is not None and processing.one_hot and shape is not None:
            shape = (*shape, len(processing.classes))
        return ArraySpec(shape, self.dtype_for(self.stored.dtype))

    @property
    def to_longest(self) -> bool:
        """Whether it is padded to the longest in its batch."""
        return None in (self.processing.shape or ()) and self.processing.gives != "lengths"

    @cached_property
    def summary_spec(self) -> SummarySpec | None:
        processing, shape, dtype = self.processing, ArraySpec(self.fitted, None).whole_shape, self.stored.dtype
        if processing.gives != "values":
            return None
        if processing.channels is not None or (
            processing.classes is not None and shape is not None and math.prod(shape) == 1
        ):
            return SummarySpec("class", ())
        if processing.classes is not None:
            return (
                SummarySpec("counts", (len(processing.classes) + 1,))
                if len(processing.classes) <= _FEW_CLASSES
                else None
            )
        dtype = processing.dtype if dtype is None else dtype
        numeric = dtype is not None and dtype.kind in "biuf"
        return (
            SummarySpec("values", shape) if numeric and shape is not None and 0 < math.prod(shape) <= _SMALL else None
        )

    @property
    def padding(self) -> Any:
        """What it is padded with, or None for zeros."""
        return self.processing.pad if self.processing.gives == "values" else None

    def dtype_for(self, stored: DType | None) -> DType | None:
        """The type that it is delivered in, given the stored one."""
        processing = self.processing
        if processing.dtype is None and processing.classes is not None:
            return np.dtype(np.float32 if processing.one_hot else np.int64)
        if processing.dtype is None and processing.standardize:
            return None if stored is None else np.dtype(np.float64 if stored == np.float64 else np.float32)
        dtype = stored if processing.dtype is None else processing.dtype
        words = [value for value in (processing.pad, processing.missing) if isinstance(value, str)]
        if stored is None or dtype is None or stored.kind not in "SU" or not (dtype.kind == "U" or words):
            return dtype
        width = stored.itemsize // (4 if stored.kind == "U" else 1)
        return np.dtype((str, max(width, *map(len, words), 1))) if width and dtype.kind in "SU" else dtype

    def _require_sense(self) -> None:
        processing, stored, dtype = self.processing, self.stored, self.spec.dtype
        if processing.gives == "lengths" and self.fitted == ():
            raise ConfigError(f"{self.name!r} is a scalar, which has no length. Its mask() says if it is there.")
        if processing.gives != "values":
            return
        kind = "f" if stored.dtype is None else stored.dtype.kind
        if kind not in "biufcSU" and (
            processing.dtype is not None or processing.classes or processing.standardize or processing.sentinels
        ):
            raise ConfigError(f"{self.name!r} holds {stored.dtype}, not numbers or text. Choose from it with member=.")
        if (processing.standardize or processing.bins is not None) and kind not in "biuf":
            raise ConfigError(f"{self.name!r} holds {stored.dtype}, but standardize and bins need real numbers.")
        if processing.standardize and dtype is not None and dtype.kind != "f":
            raise ConfigError(f"{self.name!r} is standardized, so its dtype must be a float, not {dtype}.")
        for value in processing.sentinels if stored.dtype is not None else ():
            if isinstance(value, str) != (kind in "SU"):
                raise ConfigError(f"{self.name!r} holds {stored.dtype}, which never equals sentinel={value!r}.")
        for argument, value in ("pad", processing.pad), ("missing", processing.missing):
            named = argument == "missing" and isinstance(value, str) and value in (processing.classes or ())
            if value is not None and dtype is not None and not named and not holds(dtype, value):
                raise ConfigError(
                    f"{self.name!r} is delivered as {dtype}, which cannot hold {argument}={value!r}. "
                    "Give it another value, or another dtype."
                )
        if (
            processing.classes is not None
            and processing.one_hot
            and isinstance(processing.missing, int | float)
            and processing.missing > 0
        ):
            raise ConfigError(
                f"{self.name!r} is one-hot, so missing={processing.missing} would fill every class. "
                "Pass 0, or name the classes and pass one of the names."
            )
        shape = self.fitted
        if processing.standardize.startswith("channels") and shape is not None:
            axis = 0 if processing.standardize == "channels_first" else -1
            if not shape or shape[axis] is None:
                raise ConfigError(f"{self.name!r} is {stored}, which has no axis of channels to standardize.")
        for figure in processing.figures or () if shape is not None else ():
            pairs = zip(figure.shape[::-1], (shape or ())[::-1], strict=False)
            if figure.ndim > len(shape or ()) or any(size not in (1, own) for size, own in pairs):
                raise ConfigError(f"{self.name!r} is {stored}, which figures of shape {figure.shape} do not fit.")


def _member_of(name: str, spec: ArraySpec, member: str | None) -> ArraySpec:
    if member is None or spec.dtype is None:
        return spec
    if member not in (spec.dtype.names or ()):
        has = ", ".join(map(repr, spec.dtype.names)) if spec.dtype.names else f"plain values of {spec.dtype}"
        raise ConfigError(f"{name!r}: there is no member {member!r}. It has {has}.")
    dtype = spec.dtype[member]
    return ArraySpec(None if spec.shape is None else spec.shape + dtype.shape, dtype.base)


def _part_of(name: str, spec: ArraySpec, part: Part, windowed: bool) -> ArraySpec:
    if not part or spec.shape is None:
        return spec
    axes = [range(size or 0) for size in spec.shape[windowed:]]
    try:
        shape = narrow_to_part(axes, part)[1] if None not in spec.shape else None
    except ReadError as error:
        raise ConfigError(f"{name!r}: {error}.") from None
    return ArraySpec(None if shape is None else spec.shape[:windowed] + shape, spec.dtype)


def _column_shape(shape: PartialShape, windowed: bool) -> PartialShape:
    """Without a last axis of one, which a dataset of one column has."""
    return shape[:-1] if shape[windowed:][-1:] == (1,) else shape


def _side_by_side(name: str, specs: list[ArraySpec], windowed: bool) -> ArraySpec:
    shapes = [None if spec.shape is None else _column_shape(spec.shape, windowed) for spec in specs]
    types = [TEXT if spec.dtype is None else spec.dtype for spec in specs]
    dtype = promote(types)
    if dtype is None and all(each.kind in "biuf" for each in types):
        dtype = np.dtype(np.float64)  # Each integer is checked as it is cast.
    partial_shape = common_shape(shapes)
    clash = partial_shape is not None and any(
        len(set(sizes) - {None}) > 1 for sizes in zip(*filter(None, shapes), strict=True)
    )
    if clash or dtype is None or (partial_shape is None and None not in shapes):
        raise ConfigError(f"{name!r} cannot be stacked, since it is made of {', '.join(sorted(set(map(str, specs))))}.")
    return ArraySpec(None if partial_shape is None else (*partial_shape, len(specs)), dtype)
