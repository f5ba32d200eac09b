"""Making a tensor from its stored values, for many samples at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorgen.faults import (
    Cause,
    FaultKind,
    ReadError,
)
from tensorgen.fields.bound_field import BoundField
from tensorgen.fields.casting import cast, holds
from tensorgen.fields.classes import class_numbers, one_hot
from tensorgen.fields.shapes import crop, padded, spread
from tensorgen.fields.summary import observe_classes, observe_values
from tensorgen.util.arrays import Array, Flags
from tensorgen.util.positions import narrow_to_part, pick

_NO_VALUE = Cause(FaultKind.NO_VALUE, "it has no value. To deliver the sample all the same, give its Field missing=")

#: Runs the field's validator on the value at a place, and gives the cause if that is refused.
Validator = Callable[[int, Array], Cause | None]


class RawValues(NamedTuple):
    """One piece of a tensor, for some samples. Where those differ in shape, it is an array of objects."""

    values: Array
    #: For each sample, whether it has no value.
    absent: Flags | None = None


class WindowPadding(NamedTuple):
    """The rows of each sample's window that lie outside its episode, and whether they are to be blanked."""

    outside: Flags
    blank: bool

    def within(self, values: Array) -> Flags:
        """The flags for as many rows as are left of a window that was cropped."""
        if self.outside.ndim == 1 or values.ndim == 1:
            return self.outside.reshape(len(values), -1)[:, 0]
        return self.outside[:, : values.shape[1]]


def process_field(
    field: BoundField,
    pieces: Sequence[RawValues],
    rows: WindowPadding | None,
    validator: Validator,
    out: Array | None,
    summary_rows: Array,
) -> tuple[Array, dict[int, Cause]]:
    """The tensor for each sample, in `out` if that is given, and why it failed at some places.

    What the statistics need goes into `summary_rows`. Samples that differ in shape come as an array of objects.
    """
    if not any(piece.values.dtype.hasobject for piece in pieces):
        making = _FieldProcessor(field, rows, validator, summary_rows)
        try:
            return making.run(pieces, out), making.problems
        except ReadError:
            pass  # Each sample is then made alone, to find those that are to blame.
    result = np.empty(len(summary_rows), object) if out is None else out
    problems: dict[int, Cause] = {}
    for batch_row in range(len(summary_rows)):
        one = slice(batch_row, batch_row + 1)
        window = rows and WindowPadding(rows.outside[one], rows.blank)
        making = _FieldProcessor(field, window, partial(_validate_as, batch_row, validator), summary_rows[one])
        try:
            result[batch_row] = making.run(_alone(field, pieces, batch_row), None)[0, ...]
        except ReadError as error:
            making.problems.setdefault(0, error.cause)
        if making.problems:
            problems[batch_row] = making.problems[0]
    return result, problems


def _validate_as(batch_row: int, validator: Validator, _: int, value: Array) -> Cause | None:
    """Validate a sample that is processed alone, under its row in the whole batch."""
    return validator(batch_row, value)


def _alone(field: BoundField, pieces: Sequence[RawValues], batch_row: int) -> list[RawValues]:
    """One sample as a batch of its own."""
    values = [
        piece.values[batch_row] if piece.values.dtype.hasobject else piece.values[batch_row, ...] for piece in pieces
    ]
    absent = [
        value is None or (piece.absent is not None and bool(piece.absent[batch_row]))
        for piece, value in zip(pieces, values, strict=True)
    ]
    return [
        RawValues(np.zeros(1) if value is None else value[np.newaxis], np.array([True]) if missing_elements else None)
        for value, missing_elements in zip(values, absent, strict=True)
    ]


class _FieldProcessor:
    """The steps, on arrays whose first axis runs over the samples."""

    def __init__(
        self, field: BoundField, rows: WindowPadding | None, validator: Validator, summary_rows: Array
    ) -> None:
        self.problems: dict[int, Cause] = {}
        self._field = field
        self._processing = field.processing
        self._rows = rows
        self._validator = validator
        self._summary_rows = summary_rows

    def run(self, pieces: Sequence[RawValues], out: Array | None) -> Array:
        field, processing = self._field, self._processing
        values, absent = self._joined(pieces)
        missing_samples = np.zeros(len(values), bool)
        if absent is not None:
            flags = absent.reshape(len(values), -1)
            missing_samples[:] = flags.all(axis=1)
            if processing.missing is None:
                self.problems.update(dict.fromkeys(np.flatnonzero(flags.any(axis=1)).tolist(), _NO_VALUE))
        for batch_row in (
            np.flatnonzero(~missing_samples).tolist() if processing.validate and processing.gives == "values" else ()
        ):
            if cause := self._validator(batch_row, values[batch_row, ...].copy()):
                self.problems.setdefault(batch_row, cause)
        missing_elements = self._missing_elements(values, absent)
        wanted = processing.shape if processing.shape is not None else field.fitted
        values, missing_elements = (
            crop(values, wanted),
            None if missing_elements is None else crop(missing_elements, wanted),
        )
        outside = None if self._rows is None else spread(self._rows.within(values), values)
        shape = [size if goal is None else goal for size, goal in zip(values.shape[1:], wanted or (), strict=False)]
        shape = shape if wanted is not None else list(values.shape[1:])
        if processing.gives != "values":
            return padded(*self._extent(values, missing_elements, outside, missing_samples, shape), None, out)
        blank = outside if self._rows is not None and self._rows.blank else None
        result = self._converted(values, missing_elements, outside, _either(missing_elements, blank))
        if blank is not None:
            result = np.where(spread(blank, result), np.array(processing.pad or 0).astype(result.dtype), result)
        if out is None and np.may_share_memory(result, values):
            result = result.copy()  # Another field may be made from the same values.
        result = padded(result, [*shape, *result.shape[1 + len(shape) :]], field.padding, out)
        if missing_samples.any() and processing.missing is not None and list(values.shape[1:]) != shape:
            result[missing_samples] = self._filler(result)
        return result

    def _joined(self, pieces: Sequence[RawValues]) -> tuple[Array, Flags | None]:
        """The pieces side by side, and which of them are absent, in a shape that broadcasts to theirs."""
        field = self._field
        if len(self._summary_rows) == 1 and all(piece.absent is not None and piece.absent[0] for piece in pieces):
            partial_shape = field.stored.shape if field.stored.shape is not None else field.fitted or ()
            dtype = self._stand_in_type() if field.stored.dtype is None else field.stored.dtype
            nothing = np.zeros((1, *(size or 0 for size in partial_shape)), dtype)
            return nothing, np.ones([1] * nothing.ndim, bool)
        arrays = [self._piece(number, piece) for number, piece in enumerate(pieces)]
        flags = [np.zeros(len(self._summary_rows), bool) if piece.absent is None else piece.absent for piece in pieces]
        if not field.stacked:
            return arrays[0], flags[0].reshape(-1, *[1] * (arrays[0].ndim - 1)) if flags[0].any() else None
        assert field.stored.dtype is not None
        whole = [array for array, flag in zip(arrays, flags, strict=True) if not flag.all()] or arrays
        shape: Any = field.stored.shape
        shape = whole[0].shape[1:] if shape is None else whole[0].shape[1 : len(shape)]
        if len({array.shape[1 : len(shape) + 1] for array in whole}) > 1 or any(a.size != whole[0].size for a in whole):
            raise ReadError(
                Cause(
                    FaultKind.UNREADABLE, f"it cannot be stacked from the shapes {sorted({a.shape[1:] for a in whole})}"
                )
            )
        columns = [
            self._cast(array, field.stored.dtype, None).reshape(len(array), *shape)
            if not flag.all()
            else np.zeros((len(array), *shape), field.stored.dtype)
            for array, flag in zip(arrays, flags, strict=True)
        ]
        absent = np.stack(flags, axis=-1).reshape(len(self._summary_rows), *[1] * len(shape), -1)
        return np.stack(columns, axis=-1), absent if absent.any() else None

    def _stand_in_type(self) -> Any:
        """Where a function gave nothing, and so no type."""
        return np.asarray(0.0 if self._processing.missing is None else self._processing.missing).dtype

    def _piece(self, number: int, piece: RawValues) -> Array:
        member, part = self._field.source_refs[number][1], self._field.parts[number]
        if self._field.stacked and piece.absent is not None and piece.absent.all():
            return piece.values
        values = piece.values if member is None else piece.values[member]
        if not part:
            return values
        lead = 1 + self._field.windowed
        box, shape = narrow_to_part([range(size) for size in values.shape[lead:]], part)
        return pick(values, box, lead).reshape(values.shape[:lead] + shape)

    def _missing_elements(self, values: Array, absent: Flags | None) -> Flags | None:
        """For each element, whether it is missing."""
        missing_elements = None if absent is None else np.broadcast_to(absent, values.shape)
        for sentinel in self._processing.sentinels:
            if values.dtype.kind in "SU":
                missing_elements = _either(
                    missing_elements, values == (str(sentinel).encode() if values.dtype.kind == "S" else str(sentinel))
                )
            elif sentinel != sentinel:
                missing_elements = _either(missing_elements, np.isnan(values))
            elif holds(values.dtype, sentinel):
                missing_elements = _either(missing_elements, values == np.array(sentinel).astype(values.dtype))
        return missing_elements if missing_elements is not None and missing_elements.any() else None

    def _extent(
        self,
        values: Array,
        missing_elements: Flags | None,
        outside: Flags | None,
        missing_samples: Flags,
        shape: list[int],
    ) -> tuple[Array, list[int]]:
        """The mask or the lengths, and the shape to pad that to."""
        if self._processing.gives == "lengths":
            if values.ndim == 1:
                raise ReadError(Cause(FaultKind.UNREADABLE, "it is a scalar, which has no length"))
            rows = self._rows
            lengths = values.shape[1] - (rows.within(values).sum(axis=1) if rows and self._field.windowed else 0)
            return np.where(missing_samples, 0, lengths).astype(np.int64), []
        axes, unreal = min(self._processing.mask_axes, len(shape)), _either(missing_elements, outside)
        if unreal is None:
            return spread(~missing_samples, np.empty(values.shape[: 1 + axes], bool)).copy(), shape[:axes]
        return np.asarray(~unreal.all(axis=tuple(range(1 + axes, values.ndim)))), shape[:axes]

    def _converted(
        self, values: Array, missing_elements: Flags | None, outside: Flags | None, ignored: Flags | None
    ) -> Array:
        """In the delivered type, with what is missing filled in. Nothing is an error where it is `ignored`."""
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
            if processing.standardize:
                values = self._standardized(values, _either(missing_elements, outside), dtype)
            keeps_sentinels = processing.missing is None and not processing.standardize
            result = self._cast(values, dtype, None if keeps_sentinels and ignored is missing_elements else ignored)
        if missing_elements is not None and (processing.missing is not None or processing.standardize):
            result = np.where(spread(missing_elements, result), self._filler(result), result)
        return result

    def _filler(self, result: Array) -> Array:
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

    def _standardized(self, values: Array, ignored: Flags | None, dtype: np.dtype[Any]) -> Array:
        if values.dtype.kind not in "biuf":
            raise ReadError(Cause(FaultKind.VALUE, f"it holds {values.dtype}, but standardize needs real numbers"))
        working = np.result_type(values.dtype, dtype, np.float32)
        mean: Any
        if self._processing.figures is not None:
            mean, deviation = self._processing.figures
        else:
            counted = np.isfinite(values) if ignored is None else np.isfinite(values) & ~ignored
            over: dict[str, Any] = {"axis": tuple(range(1, values.ndim)), "keepdims": True, "dtype": np.float64}
            count = np.maximum(counted.sum(**over), 1)
            mean = values.sum(where=counted, **over) / count
            deviation = np.sqrt(((values - mean) ** 2).sum(where=counted, **over) / count)
            deviation[deviation == 0] = 1
        with np.errstate(all="ignore"):
            result: Array = np.subtract(values, mean, dtype=working)
            result /= deviation.astype(working)
        return result

    def _cast(self, values: Array, dtype: np.dtype[Any], ignored: Flags | None) -> Array:
        if values.dtype != dtype and values.dtype.kind not in "biufcSU":
            raise ReadError(Cause(FaultKind.VALUE, f"it holds {values.dtype}, which cannot be cast to {dtype}"))
        result, changed = cast(values, dtype)
        if changed is not None:
            self._blame(changed, ignored, values, f"which a cast to {dtype} would change")
        return result

    def _blame(self, wrong: Flags, ignored: Flags | None, values: Array, why: str) -> None:
        wrong = (wrong if ignored is None else wrong & ~ignored).reshape(len(values), -1)
        for batch_row in np.flatnonzero(wrong.any(axis=1)).tolist():
            value = values[batch_row, ...].flat[int(wrong[batch_row].argmax())].item()
            self.problems.setdefault(batch_row, Cause(FaultKind.VALUE, f"it holds {value!r}, {why}"))


def _either(first: Flags | None, second: Flags | None) -> Flags | None:
    return first if second is None else second if first is None else first | second
