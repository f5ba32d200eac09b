"""The steps that make a field's array from stored values of one shape, for many samples at once."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.fields.bound_field import BoundField
from tensorgen.fields.casting import cast, holds, is_safe
from tensorgen.fields.classes import class_numbers, one_hot
from tensorgen.fields.images import with_channels
from tensorgen.fields.op_classes import RandomCrop
from tensorgen.fields.op_runner import apply_ops
from tensorgen.fields.sample_steps import SampleSteps, aligned_padding
from tensorgen.fields.shapes import crop, padded, spread
from tensorgen.fields.stacking import stacked_members
from tensorgen.fields.standardizing import standardized, standardized_by_sample
from tensorgen.fields.summary import observe_classes, observe_values
from tensorgen.util.arrays import Array, Flags, Shape
from tensorgen.util.axis_indices import Part, narrow_to_part, pick

_NO_VALUE = Cause(FaultKind.NO_VALUE, "it has no value. To deliver the sample all the same, give its Field missing=")


class DenseValues(NamedTuple):
    """The stored values of one operand of a field, for some samples of one shape."""

    #: Its first axis runs over the samples.
    values: Array
    #: For each sample, whether it has no value.
    absent: Flags | None = None
    #: Whether something else is made from the same values, so that they must not be delivered without a copy.
    is_shared: bool = True


class FieldProcessor:
    """One run of a field's processing steps, on arrays whose first axis runs over the samples.

    `process_field` makes one for a whole batch or, where that cannot be done, one for each sample. A value that is
    refused fails only its sample, and is noted in `causes`. A `ReadError` ends the run.
    """

    def __init__(self, field: BoundField, steps: SampleSteps, summary_rows: Array) -> None:
        #: The first cause of failure of each batch row that has one.
        self.causes: dict[int, Cause] = {}
        self._field = field
        self._processing = field.processing
        self._window_padding, self._validator, self._op_draws, self._masks, self._figures, self._patches = steps
        self._summary_rows = summary_rows

    def run(self, operands: Sequence[DenseValues], out: Array | None) -> Array:
        """Stack and validate the operands, apply the ops, and then crop, convert and pad."""
        field, processing = self._field, self._processing
        values, absent = self._stacked(operands, None if processing.standardize or processing.ops else out)
        missing_samples = np.zeros(len(values), bool)
        if absent is not None:
            flags = absent.reshape(len(values), -1)
            missing_samples[:] = flags.all(axis=1)
            if processing.missing is None:
                self.causes.update(dict.fromkeys(np.flatnonzero(flags.any(axis=1)).tolist(), _NO_VALUE))
        if processing.validate and processing.delivers == "values":
            for batch_row in np.flatnonzero(~missing_samples).tolist():
                if cause := self._validator(batch_row, values[batch_row, ...].copy()):
                    self.causes.setdefault(batch_row, cause)
        if field.image_channels is not None and not missing_samples.all():
            values = self._with_image_channels(values, field.image_channels)
        patch_padding = None if missing_samples.all() else self._patch_padding(values, operands)
        values, missing_elements, crop_padding = self._after_ops(values, absent, operands)
        wanted = processing.shape if processing.shape is not None else field.fitted_shape
        values = crop(values, wanted)
        if missing_elements is not None:
            missing_elements = crop(missing_elements, wanted)
        outside = None if self._window_padding is None else spread(self._window_padding.within(values), values)
        blank = outside if self._window_padding is not None and self._window_padding.blank else None
        if (padding := _either(crop_padding, patch_padding)) is not None:
            outside, blank = (_either(flags, crop(padding, wanted)) for flags in (outside, blank))
        if wanted is None:
            shape = list(values.shape[1:])
        else:
            shape = [size if goal is None else goal for size, goal in zip(values.shape[1:], wanted, strict=False)]
        if processing.delivers != "values":
            return padded(*self._mask_or_lengths(values, missing_elements, outside, missing_samples, shape), None, out)
        result = self._converted(values, missing_elements, outside, _either(missing_elements, blank), out)
        if blank is not None:
            pad = np.array(processing.pad).astype(result.dtype) if processing.pad else np.zeros((), result.dtype)
            result = np.where(spread(blank, result), pad, result)
        is_shared = any(operand.is_shared for operand in operands) or not result.flags.c_contiguous
        if out is None and is_shared and np.may_share_memory(result, values):
            result = result.copy()  # Another field may be made from the same values.
        result = padded(result, [*shape, *result.shape[1 + len(shape) :]], field.padding, out)
        if missing_samples.any() and processing.missing is not None and list(values.shape[1:]) != shape:
            result[missing_samples] = self._filler(result)
        return result

    def _with_image_channels(self, images: Array, channels: int) -> Array:
        if self._processing.classes is not None and images.shape[-1] > 2 and channels == 1:
            cure = "Store the classes as a grey PNG or one with a palette, or map the colours with decode=function"
            raise ReadError(Cause(FaultKind.VALUE, "its image holds colours, and not classes", cure))
        return with_channels(images, channels)

    def _patch_padding(self, values: Array, operands: Sequence[DenseValues]) -> Flags | None:
        """For each element that the ops will make of these values, whether it lies past its volume's end."""
        if self._patches is None:
            return None
        if any(self._field.parts):
            uncut, part = self._uncut(operands)
            flags = spread(self._cut(aligned_padding(self._patches, uncut), part), values)
        else:
            flags = aligned_padding(self._patches, values.shape)
        return apply_ops(self._processing.ops, flags, self._op_draws, 0, None)

    def _uncut(self, operands: Sequence[DenseValues]) -> tuple[Shape, Part]:
        """The shape of the first operand that has values, and the `part` that is still to be taken of it."""
        number = next(n for n, each in enumerate(operands) if each.absent is None or not each.absent.all())
        values, (_, member) = operands[number].values, self._field.source_refs[number]
        return values.shape if member is None else values[member].shape, self._field.parts[number]

    def _after_ops(
        self, values: Array, absent: Flags | None, operands: Sequence[DenseValues]
    ) -> tuple[Array, Flags | None, Flags | None]:
        """The values after the field's ops, which of them are missing, and which are a crop's padding.

        Padding is left as stored zeros, and not flagged, unless it is to become something else.
        """
        field, processing = self._field, self._processing
        missing_elements = self._missing_elements(values, absent)
        if self._masks is not None and (absent is None or not absent.all()):
            missing_elements = _either(missing_elements, self._ruled_out(self._masks, values, operands))
        if not processing.ops:
            return values, missing_elements, None
        if values.dtype.kind not in "biufc":
            raise ReadError(Cause(FaultKind.VALUE, f"it holds {values.dtype}, but ops need numbers"))
        if absent is not None and absent.all():  # There is only a stand-in, of any shape.
            values = np.zeros((len(values), *(size or 0 for size in field.fitted_shape or ())), values.dtype)
            return values, np.ones(values.shape, bool), None
        apply = partial(apply_ops, processing.ops, draws=self._op_draws, time_axes=int(field.windowed))
        if missing_elements is not None:
            missing_elements = apply(missing_elements, method=None)
        crop_padding = None
        needs_flags = processing.pad is not None or processing.classes is not None or processing.delivers == "mask"
        if needs_flags and any(isinstance(op, RandomCrop) and any(op._padding) for op in processing.ops):
            crop_padding = ~apply(np.ones(values.shape, bool), method=None)
        values = apply(values, method=field.resize_method(values))
        if missing_elements is not None and field.marks_only_with_nan:
            missing_elements = missing_elements | np.isnan(values)
        return values, missing_elements, crop_padding

    def _stacked(self, operands: Sequence[DenseValues], out: Array | None) -> tuple[Array, Flags | None]:
        """The operands side by side, and which of them are absent, in a shape that broadcasts to theirs.

        The result may lie in `out`.
        """
        field = self._field
        if len(self._summary_rows) == 1 and all(
            operand.absent is not None and operand.absent[0] for operand in operands
        ):
            partial_shape = field.stored_spec.shape if field.stored_spec.shape is not None else field.fitted_shape or ()
            dtype = self._stand_in_type() if field.stored_spec.dtype is None else field.stored_spec.dtype
            stand_in = np.zeros((1, *(size or 0 for size in partial_shape)), dtype)
            return stand_in, np.ones([1] * stand_in.ndim, bool)
        if field.stacked and (members := self._members_of_one_record(operands, out)) is not None:
            return members, None
        arrays = [self._operand(number, operand) for number, operand in enumerate(operands)]
        flags = [
            np.zeros(len(self._summary_rows), bool) if operand.absent is None else operand.absent
            for operand in operands
        ]
        if not field.stacked:
            return arrays[0], flags[0].reshape(-1, *[1] * (arrays[0].ndim - 1)) if flags[0].any() else None
        present = [array for array, flag in zip(arrays, flags, strict=True) if not flag.all()] or arrays
        dtype = np.result_type(*present) if field.stored_spec.dtype is None else field.stored_spec.dtype
        shape: Any = field.stored_spec.shape
        shape = present[0].shape[1:] if shape is None else present[0].shape[1 : len(shape)]
        if len({array.shape[1 : len(shape) + 1] for array in present}) > 1 or any(
            array.size != present[0].size for array in present
        ):
            raise ReadError(
                Cause(
                    FaultKind.UNREADABLE,
                    f"it cannot be stacked from the shapes {sorted({array.shape[1:] for array in present})}",
                )
            )
        columns = [
            self._cast(array, dtype, None).reshape(len(array), *shape)
            if not flag.all()
            else np.zeros((len(array), *shape), dtype)
            for array, flag in zip(arrays, flags, strict=True)
        ]
        absent = np.stack(flags, axis=-1).reshape(len(self._summary_rows), *[1] * len(shape), -1)
        return np.stack(columns, axis=-1), absent if absent.any() else None

    def _members_of_one_record(self, operands: Sequence[DenseValues], out: Array | None) -> Array | None:
        """The operands stacked in one pass, if they are whole members of the same records, and all there."""
        field, (records, absent, _) = self._field, operands[0]
        source_ids, members = zip(*field.source_refs, strict=True)
        shape = field.stored_spec.shape
        if (
            len(set(source_ids)) > 1
            or any(field.parts)
            or absent is not None
            or shape is None
            or len(shape) != records.ndim
        ):
            return None
        return stacked_members(records, members, out)

    def _stand_in_type(self) -> Any:
        """The dtype to assume where a function gave nothing, and so no type."""
        return np.asarray(0.0 if self._processing.missing is None else self._processing.missing).dtype

    def _operand(self, number: int, operand: DenseValues) -> Array:
        """An operand's values, with its member and its `part` taken."""
        _, member = self._field.source_refs[number]
        part = self._field.parts[number]
        if self._field.stacked and operand.absent is not None and operand.absent.all():
            return operand.values
        values = operand.values if member is None else operand.values[member]
        return self._cut(values, part) if part else values

    def _cut(self, values: Array, part: Part) -> Array:
        leading_axes = 2 if self._field.windowed else 1
        box, shape = narrow_to_part([range(size) for size in values.shape[leading_axes:]], part)
        return pick(values, box, leading_axes).reshape(values.shape[:leading_axes] + shape)

    def _ruled_out(self, masks: Array, values: Array, operands: Sequence[DenseValues]) -> Flags | None:
        """For each element, whether the field's `where` rules it out. None if it rules out none."""
        where = self._field.where
        assert where is not None
        if where.is_cut:
            shape, part = self._uncut(operands)
            flags = spread(self._cut(where.ruled_out(masks, shape), part), values)
        else:
            flags = where.ruled_out(masks, values.shape)
        return flags if flags.any() else None

    def _missing_elements(self, values: Array, absent: Flags | None) -> Flags | None:
        """For each element, whether it is absent or equals a sentinel. None if none is."""
        missing_elements = None if absent is None else np.broadcast_to(absent, values.shape)
        for sentinel in self._processing.sentinels:
            if values.dtype.kind in "SU":
                missing_elements = _either(
                    missing_elements, values == (str(sentinel).encode() if values.dtype.kind == "S" else str(sentinel))
                )
            elif sentinel != sentinel:  # NaN.
                missing_elements = _either(missing_elements, np.isnan(values))
            elif holds(values.dtype, sentinel):
                missing_elements = _either(missing_elements, values == np.array(sentinel).astype(values.dtype))
        return missing_elements if missing_elements is not None and missing_elements.any() else None

    def _mask_or_lengths(
        self,
        values: Array,
        missing_elements: Flags | None,
        outside: Flags | None,
        missing_samples: Flags,
        shape: list[int],
    ) -> tuple[Array, list[int]]:
        """The mask or the lengths, and the shape to pad that to."""
        if self._processing.delivers == "lengths":
            if values.ndim == 1:
                raise ReadError(Cause(FaultKind.UNREADABLE, "it is a scalar, which has no length"))
            padding = self._window_padding
            padded_rows = padding.within(values).sum(axis=1) if padding and self._field.windowed else 0
            if self._patches is not None and outside is not None:
                padded_rows = outside.all(axis=tuple(range(2, outside.ndim))).sum(axis=1)
            lengths = values.shape[1] - padded_rows
            return np.where(missing_samples, 0, lengths).astype(np.int64), []
        axes = min(self._processing.mask_axes, len(shape))
        masked_out = _either(missing_elements, outside)
        if masked_out is None:
            return spread(~missing_samples, np.empty(values.shape[: 1 + axes], bool)).copy(), shape[:axes]
        return np.asarray(~masked_out.all(axis=tuple(range(1 + axes, values.ndim)))), shape[:axes]

    def _converted(
        self,
        values: Array,
        missing_elements: Flags | None,
        outside: Flags | None,
        ignored: Flags | None,
        out: Array | None,
    ) -> Array:
        """The values in the delivered type, with what is missing filled in. What is `ignored` is never refused.

        The result may lie in `out`.
        """
        field, processing = self._field, self._processing
        dtype = field.dtype_for(values.dtype) if field.spec.dtype is None else field.spec.dtype
        assert dtype is not None
        if processing.classes is not None:
            numbers, refusal = class_numbers(values, processing)
            self._blame(numbers < 0, ignored, values, refusal)
            if ignored is not None:
                numbers[ignored] = -1
            observe_classes(field.summary_spec, numbers, missing_elements, outside, self._summary_rows)
            result = (
                one_hot(numbers, len(processing.classes), dtype)
                if processing.one_hot
                else self._cast(numbers, dtype, ignored)
            )
        else:
            observe_values(field, values, missing_elements, outside, self._summary_rows)
            if self._figures is not None:
                if (lacking := np.isnan(self._figures[0].reshape(len(values), -1)[:, 0])).any():
                    why = "but its file has no statistics to standardize that by"
                    self._blame(spread(lacking, values) & np.isfinite(values), ignored, values, why)
                values = standardized_by_sample(values, self._figures, dtype, out)
            elif processing.standardize:
                values = standardized(values, processing.figures, _either(missing_elements, outside), dtype, out)
            elif out is not None and (out.shape, out.dtype) == (values.shape, dtype) and is_safe(values.dtype, dtype):
                out[...] = values
                values = out
            keeps_sentinels = processing.missing is None and not processing.standardize
            result = self._cast(values, dtype, None if keeps_sentinels and ignored is missing_elements else ignored)
        if missing_elements is not None and processing.fills_missing:
            result = np.where(spread(missing_elements, result), self._filler(result), result)
        return result

    def _filler(self, result: Array) -> Array:
        """What replaces a missing value in `result`: the class that `missing` names, else `missing`, else 0."""
        processing = self._processing
        if isinstance(processing.missing, str) and processing.classes is not None:
            number = np.array(processing.classes.index(processing.missing))  # type: ignore[arg-type,unused-ignore]
            return (
                one_hot(number, len(processing.classes), result.dtype)
                if processing.one_hot
                else number.astype(result.dtype)
            )
        if processing.missing is not None and not holds(result.dtype, processing.missing):
            raise ReadError(
                Cause(
                    FaultKind.UNREADABLE,
                    f"it is {result.dtype}, which cannot hold missing={processing.missing!r}. Give it a dtype",
                )
            )
        return np.array(
            0 if processing.missing is None else processing.missing, str if result.dtype.kind == "U" else result.dtype
        )

    def _cast(self, values: Array, dtype: np.dtype[Any], ignored: Flags | None) -> Array:
        """Cast the values, and fail each sample in which that changes one that is not `ignored`."""
        if values.dtype != dtype and values.dtype.kind not in "biufcSU":
            raise ReadError(Cause(FaultKind.VALUE, f"it holds {values.dtype}, which cannot be cast to {dtype}"))
        result, changed = cast(values, dtype)
        if changed is not None:
            self._blame(changed, ignored, values, f"which a cast to {dtype} would change")
        return result

    def _blame(self, wrong: Flags, ignored: Flags | None, values: Array, why: str) -> None:
        """Fail each sample with a `wrong` value that is not `ignored`, quoting the first such value."""
        wrong = (wrong if ignored is None else wrong & ~ignored).reshape(len(values), -1)
        for batch_row in np.flatnonzero(wrong.any(axis=1)).tolist():
            value = values[batch_row, ...].flat[int(wrong[batch_row].argmax())].item()
            self.causes.setdefault(batch_row, Cause(FaultKind.VALUE, f"it holds {value!r}, {why}"))


def _either(first: Flags | None, second: Flags | None) -> Flags | None:
    """The union of two arrays of flags, where None is no flags."""
    if second is None:
        return first
    return second if first is None else first | second
