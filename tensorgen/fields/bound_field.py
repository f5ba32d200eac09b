"""A field bound to the data: the shape and the type that it gives, or why it cannot give any."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.faults import ReadError
from tensorgen.fields.array_spec import ArraySpec, PartialShape
from tensorgen.fields.casting import holds
from tensorgen.fields.field import Field
from tensorgen.fields.op_runner import moved_axis, output_shape
from tensorgen.fields.operand_specs import column_shape, member_spec, part_spec, stacked_spec
from tensorgen.fields.processing_spec import Figures, ProcessingSpec
from tensorgen.fields.source_spec import Decoding
from tensorgen.fields.standardizing import figures_fit
from tensorgen.fields.stored_mask import StoredMask
from tensorgen.util.arrays import Array, DType, Shape
from tensorgen.util.axis_indices import Part

# A field with up to so many values in a sample, or with up to so many classes, gets a summary each epoch.
_MOST_SUMMARY_VALUES = 16
_MOST_SUMMARY_CLASSES = 256


class SummarySpec(NamedTuple):
    """What a field puts into each sample's summary row: its values, its class, or its count of each class."""

    kind: Literal["values", "class", "counts"]
    shape: Shape

    @property
    def width(self) -> int:
        """How many columns of a summary row it takes."""
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class BoundField:
    """A `Field` tied to the value sources that it reads, so that its shape and its dtype are known.

    Discovery makes it in the trainer, which refuses there any options that do not suit the data. Workers pass it to
    `process_field`. It is made of one or more operands, each a source or one member of a source's records.
    """

    name: str
    processing: ProcessingSpec
    #: For each operand, the id of its source, and the member to take if that holds records.
    source_refs: tuple[tuple[int, str | None], ...]
    #: Whether the operands go side by side, along a new last axis.
    stacked: bool
    #: The `part` that is left to take of each operand, where the reader has not done so.
    parts: tuple[Part, ...]
    #: The spec of the stored values once the operands are stacked, before any processing.
    stored_spec: ArraySpec
    #: Whether a sample's first axis is the rows of a window.
    windowed: bool = False
    #: Whether every operand is one array for a whole batch, with a value for each sample.
    complete: bool = True
    decoding: Decoding = ""
    #: For each op, its number among those of all fields, which keys its random numbers.
    op_numbers: tuple[int, ...] = ()
    #: The arguments that have a convention convert the stored values, such as "decode=cf".
    conversion: str = ""
    where: StoredMask | None = None
    #: Until it has them, the field whose figures it takes: its name in the batch or, if it is in none, itself.
    figures_from: str | Field | None = None

    @classmethod
    def of(
        cls,
        name: str,
        processing: ProcessingSpec,
        operands: Sequence[tuple[int, str | None, ArraySpec]],
        *,
        stacked: bool,
        parts: Sequence[Part],
        windowed: bool,
        complete: bool,
        decoding: Decoding = "",
        op_numbers: tuple[int, ...] = (),
        conversion: str = "",
    ) -> BoundField:
        """Bind a field to its operands, each a source's id, a member and the source's spec, and check it."""
        specs = [
            part_spec(name, member_spec(name, spec, member), part, windowed)
            for (_, member, spec), part in zip(operands, parts, strict=True)
        ]
        # What a function decodes has no known shape or type, stacked or not.
        stored = stacked_spec(name, specs, windowed) if stacked and not decoding else specs[0]
        source_refs = tuple((source_id, member) for source_id, member, _ in operands)
        field = cls(
            name,
            processing,
            source_refs,
            stacked,
            tuple(parts),
            stored,
            windowed,
            complete,
            decoding,
            op_numbers,
            conversion,
        )
        field._check()
        if decoding == "image" and not parts[0] and processing.delivers == "values":
            field._check_image_shape()
        return field

    def with_processing(self, **changes: Any) -> BoundField:
        """A checked copy with these options of `processing` changed."""
        field = replace(self, processing=replace(self.processing, **changes))
        field._check()
        return field

    def with_figures(self, figures: Figures) -> BoundField:
        """A checked copy with these figures. Under `standardize="file"`, their first axis runs over the shards."""
        option = "shard_figures" if self.processing.is_by_file else "figures"
        return replace(self, figures_from=None).with_processing(**{option: figures})

    @cached_property
    def source_ids(self) -> tuple[int, ...]:
        """The ids of the sources of its operands, and then of its mask's."""
        own = tuple(source_id for source_id, _ in self.source_refs)
        return own if self.where is None else own + self.where.field.source_ids

    @property
    def marks_missing(self) -> bool:
        """Whether single values may be missing, by a sentinel or by a mask."""
        return bool(self.processing.sentinels) or self.where is not None

    @property
    def marks_only_with_nan(self) -> bool:
        """Whether it is unpacked, and just its NaNs are missing. Whatever is computed from one is then missing too."""
        has_no_other_marks = self.where is None and all(each != each for each in self.processing.sentinels)
        return self.conversion == "decode=cf" and self.marks_missing and has_no_other_marks

    def presence(self) -> BoundField | None:
        """A field that flags each sample that has any value. None if a sample that has none fails instead."""
        if self.processing.delivers != "values" or (self.processing.missing is None and not self.marks_missing):
            return None
        return replace(self, processing=replace(self.processing, delivers="mask", mask_axes=0))

    @cached_property
    def is_as_stored(self) -> bool:
        """Whether it is its one source just as that is read, and so needs no processing."""
        return (
            self.has_no_steps
            and self.complete
            and self.spec.fixed
            and not (self.processing.validate or self.processing.augment)
        )

    @cached_property
    def has_no_steps(self) -> bool:
        """Whether nothing but a function of the user's could change a value of its one source."""
        processing = self.processing
        changes_values = (
            processing.classes is not None or processing.standardize or self.marks_missing or processing.ops
        )
        is_one_whole_source = not (self.stacked or self.parts[0]) and self.source_refs[0][1] is None
        return (
            not changes_values
            and is_one_whole_source
            and processing.delivers == "values"
            and self.spec == self.stored_spec
        )

    @cached_property
    def image_channels(self) -> int | None:
        """For images, the number of channels that they must have, if its `shape`, figures or classes say so."""
        processing = self.processing
        if self.decoding != "image" or self.parts[0]:
            return None
        axis = moved_axis(processing.ops, 2) - 3
        if processing.shape is not None and len(processing.shape) == 3 + self.windowed and processing.shape[axis]:
            return processing.shape[axis]
        sizes = [figure.shape[axis] for figure in processing.figures or () if figure.ndim >= -axis]
        if sizes and (max(sizes) > 1 or processing.standardize.startswith("channels")):
            return int(max(sizes))
        has_no_channel_axis = processing.shape is not None and len(processing.shape) == 2 + self.windowed
        return 1 if has_no_channel_axis or processing.classes is not None else None

    def resize_method(self, stored: Array) -> str | None:
        """How to resize a batch of these values, where an op does not say. None if no op may interpolate them."""
        processing = self.processing
        if processing.classes is None and self.marks_only_with_nan:
            return "nearest"  # Unpacked labels are floats too.
        if processing.classes is not None or self.marks_missing or stored.dtype.kind not in "iuf":
            return None
        is_colour = stored.dtype.kind == "u" and stored.ndim == 4 + self.windowed and stored.shape[-1] in (3, 4)
        return "linear" if stored.dtype.kind == "f" or processing.standardize or is_colour else "nearest"

    @cached_property
    def fitted_shape(self) -> PartialShape | None:
        """The shape of the stored values once they are padded or cropped."""
        stored = self.stored_spec.shape
        wanted = self.processing.shape
        if stored is not None:
            stored = stored if self.image_channels is None else (*stored[:-1], self.image_channels)
            try:
                stored = output_shape(self.processing.ops, stored, self.windowed)
            except ReadError as error:
                may_be_images = stored[self.windowed :] == (None,) and self.stored_spec.dtype == np.uint8
                hint = " If these are the bytes of images, pass decode='image'." if may_be_images else ""
                raise ConfigError(f"{self.name!r}: {error}.{hint}") from None
        if wanted is None:
            if stored is None or self.processing.classes is None:
                return stored
            # A label stored as a column is one label, as it is for Keras's to_categorical.
            return column_shape(stored, self.windowed)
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
        """The shape and the dtype of one sample, as it is delivered."""
        processing = self.processing
        shape = self.fitted_shape
        if processing.delivers == "lengths":
            return ArraySpec((), np.dtype(np.int64))
        if processing.delivers == "mask":
            return ArraySpec(shape if shape is None else shape[: processing.mask_axes], np.dtype(bool))
        if processing.classes is not None and processing.one_hot and shape is not None:
            shape = (*shape, len(processing.classes))
        return ArraySpec(shape, self.dtype_for(self.stored_spec.dtype))

    @property
    def to_longest(self) -> bool:
        """Whether it is padded to the longest in its batch."""
        return None in (self.processing.shape or ()) and self.processing.delivers != "lengths"

    @cached_property
    def summary_spec(self) -> SummarySpec | None:
        """What it adds to each epoch's summary. None if it is too large, or is neither numbers nor classes."""
        processing = self.processing
        shape = ArraySpec(self.fitted_shape, None).whole_shape
        if processing.delivers != "values" or processing.where_of is not None:
            return None
        if processing.one_hot_names is not None:
            return SummarySpec("class", ())
        if processing.classes is not None:
            if shape is not None and math.prod(shape) == 1:
                return SummarySpec("class", ())
            if len(processing.classes) > _MOST_SUMMARY_CLASSES:
                return None
            return SummarySpec("counts", (len(processing.classes) + 1,))  # The last counts what is missing.
        dtype = processing.dtype if self.stored_spec.dtype is None else self.stored_spec.dtype
        numeric = dtype is not None and dtype.kind in "biuf"
        if numeric and shape is not None and 0 < math.prod(shape) <= _MOST_SUMMARY_VALUES:
            return SummarySpec("values", shape)
        return None

    @property
    def padding(self) -> Any:
        """What it is padded with, or None for zeros."""
        return self.processing.pad if self.processing.delivers == "values" else None

    def dtype_for(self, stored: DType | None) -> DType | None:
        """The type that it is delivered in, given the stored one."""
        processing = self.processing
        if processing.dtype is None and processing.classes is not None:
            return np.dtype(np.float32 if processing.one_hot else np.int64)
        if processing.dtype is None and processing.standardize:
            if stored is None and self.decoding != "image":
                return None
            return np.dtype(np.float64 if stored is not None and stored == np.float64 else np.float32)
        dtype = stored if processing.dtype is None else processing.dtype
        fillers = [value for value in (processing.pad, processing.missing) if isinstance(value, str)]
        if stored is None or dtype is None or stored.kind not in "SU" or not (dtype.kind == "U" or fillers):
            return dtype
        # Text must be wide enough for the stored values, and for what pads or replaces them.
        width = stored.itemsize // (4 if stored.kind == "U" else 1)
        return np.dtype((str, max(width, *map(len, fillers), 1))) if width and dtype.kind in "SU" else dtype

    def _check(self) -> None:
        """Refuse processing options that do not suit the stored values."""
        spec = self.spec  # This also refuses a `shape` with the wrong number of axes.
        if self.processing.delivers == "lengths" and self.fitted_shape == ():
            raise ConfigError(f"{self.name!r} is a scalar, which has no length. Its mask() says if it is there.")
        if self.processing.delivers == "values":
            self._check_types(spec.dtype)
            self._check_fillers(spec.dtype)
            self._check_standardize_shape()

    def _check_image_shape(self) -> None:
        """Refuse a `shape` that would pad grey images with black channels."""
        shape = self.processing.shape
        if shape is not None and self.image_channels is None and not self.processing.standardize.startswith("channels"):
            raise ConfigError(
                f"{self.name!r} has shape={shape}, but the channels of an image cannot be padded. "
                "Give their number: 3 makes every image RGB, and 1 makes it grey."
            )

    def _check_types(self, delivered: DType | None) -> None:
        processing = self.processing
        stored = self.stored_spec.dtype
        kind = "f" if stored is None else stored.kind
        if kind not in "biufcSU" and (
            processing.dtype is not None or processing.classes or processing.standardize or self.marks_missing
        ):
            raise ConfigError(f"{self.name!r} holds {stored}, not numbers or text. Choose from it with member=.")
        if processing.ops and kind not in "biufc":
            raise ConfigError(f"{self.name!r} holds {stored}, but ops need numbers. For images, pass decode='image'.")
        if (processing.standardize or processing.bins is not None) and kind not in "biuf":
            raise ConfigError(f"{self.name!r} holds {stored}, but standardize and bins need real numbers.")
        if processing.standardize and delivered is not None and delivered.kind != "f":
            raise ConfigError(f"{self.name!r} is standardized, so its dtype must be a float, not {delivered}.")
        if stored is not None:
            for value in processing.sentinels:
                if isinstance(value, str) != (kind in "SU"):
                    raise ConfigError(f"{self.name!r} holds {stored}, which never equals sentinel={value!r}.")

    def _check_fillers(self, delivered: DType | None) -> None:
        """Refuse a `pad` or a `missing` that cannot be delivered."""
        processing = self.processing
        for argument, value in ("pad", processing.pad), ("missing", processing.missing):
            names_a_class = argument == "missing" and isinstance(value, str) and value in (processing.classes or ())
            if value is not None and delivered is not None and not names_a_class and not holds(delivered, value):
                raise ConfigError(
                    f"{self.name!r} is delivered as {delivered}, which cannot hold {argument}={value!r}. "
                    "Give it another value, or another dtype."
                )
        is_one_hot = processing.classes is not None and processing.one_hot
        if is_one_hot and isinstance(processing.missing, int | float) and processing.missing > 0:
            raise ConfigError(
                f"{self.name!r} is one-hot, so missing={processing.missing} would fill every class. "
                "Pass 0, or name the classes and pass one of the names."
            )

    def _check_standardize_shape(self) -> None:
        """Refuse a shape that has no axis of channels, or that the normalisation statistics do not broadcast to."""
        processing = self.processing
        shape, stored = self.fitted_shape, (self.stored_spec.shape or ())[self.windowed :]
        has_channels_last = len(stored) > 2 and (self.decoding == "image" or stored[-1] in (1, 3, 4))
        last = len(stored) - 1
        if processing.standardize == "channels" and has_channels_last and moved_axis(processing.ops, last) == 0:
            raise ConfigError(
                f"{self.name!r} is standardized after its Transpose, which puts the channels first. "
                "Pass standardize='channels_first'."
            )
        if shape is None or self.decoding:  # Each sample is checked as it is decoded.
            return
        if processing.standardize.startswith("channels"):
            axis = int(self.windowed and len(shape) > 1) if processing.standardize == "channels_first" else -1
            if not shape or shape[axis] is None:
                raise ConfigError(f"{self.name!r} is {self.stored_spec}, which has no axis of channels to standardize.")
        figures = processing.figures or [table[0, ...] for table in processing.shard_figures or ()]
        for figure in figures:
            if not figures_fit((figure, figure), shape):
                after = f" They must broadcast to {shape}, its shape after the ops." if processing.ops else ""
                raise ConfigError(
                    f"{self.name!r} is {self.stored_spec}, which a mean and deviation of shape {figure.shape} do not "
                    f"fit.{after}"
                )
