"""Making a field's values from its stored ones: a batch at a time where that can be done, and else sample by sample."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorgen.faults import Cause, ReadError
from tensorgen.fields.bound_field import BoundField
from tensorgen.fields.casting import TEXT
from tensorgen.fields.dense_processing import DenseValues, FieldProcessor
from tensorgen.fields.op_classes import ResizingOp
from tensorgen.fields.ragged_processing import process_ragged
from tensorgen.fields.sample_steps import SampleSteps
from tensorgen.ragged import RaggedArray, SampleValues, as_indexable
from tensorgen.util.arrays import Array, Flags

# Past this size, a sample's steps cost less than copying it into one array with the others.
_LARGEST_JOINED_SAMPLE = 256 * 1024


class RawValues(NamedTuple):
    """The stored values of one operand of a field, for some samples."""

    values: SampleValues
    #: For each sample, whether it has no value. An array of objects may also say so with None.
    absent: Flags | None = None
    #: Whether other fields are made from the same values.
    is_shared: bool = True


def process_field(
    field: BoundField, operands: Sequence[RawValues], steps: SampleSteps, out: Array | None, summary_rows: Array
) -> tuple[SampleValues, dict[int, Cause]]:
    """Make a field's values for some samples, in `out` if that is given.

    Returns them, and the cause for each batch row that failed. What the epoch's summary needs goes into `summary_rows`.
    """
    dense = [
        DenseValues(values, absent, is_shared)
        for values, absent, is_shared in operands
        if not isinstance(values, RaggedArray) and not values.dtype.hasobject
    ]
    if len(operands) == 1 and not dense and steps.patch_padding is None and _may_join(field, operands[0]):
        values, _, is_shared = operands[0]
        joined = values if isinstance(values, RaggedArray) else _joined(field, values)
        is_shared = is_shared and joined is values
        if isinstance(joined, RaggedArray) and joined.common_shape() is None:
            result = process_ragged(field, joined, steps, out, summary_rows, is_shared=is_shared)
            if result is not None:
                return result, _validate_each(field, joined, steps)
        elif joined is not None:
            array = joined.as_dense() if isinstance(joined, RaggedArray) else joined
            dense = [] if array is None else [DenseValues(array, None, is_shared)]
        elif _is_plain_text(field, values) and not operands[0].is_shared and steps.window_padding is None:
            return values, {}
    if len(dense) == len(operands) and (steps.masks is None or not steps.masks.dtype.hasobject):
        processor = FieldProcessor(field, steps, summary_rows)
        try:
            return processor.run(dense, out), processor.causes
        except ReadError:
            pass  # Each sample is then made alone, to find those that are to blame.
    return _process_each(field, operands, steps, out, summary_rows)


def process_mask(
    mask: BoundField, operands: Sequence[RawValues], steps: SampleSteps, count: int
) -> tuple[Array, dict[int, Cause]]:
    """Make the values of a field's `where` for `count` samples, as `SampleSteps.masks`, with the causes of failure."""
    out = np.zeros((count, *(mask.spec.whole_shape or ())), mask.spec.dtype) if mask.spec.fixed else None
    values, causes = process_field(mask, operands, steps, out, np.empty((count, 0)))
    masks = as_indexable(values)
    if masks.dtype.hasobject:
        for batch_row in np.flatnonzero(lacks_values(operands)).tolist():  # It has no shape, so it is one flag.
            masks[batch_row] = np.array(mask.processing.delivers == "values" and bool(mask.processing.missing))
    return masks, causes


def lacks_values(operands: Sequence[RawValues]) -> Flags:
    """For each sample, whether none of the operands has a value."""
    lacking = np.ones(len(operands[0].values), bool)
    for values, absent, _ in operands:
        flags = np.zeros_like(lacking) if absent is None else absent
        if not isinstance(values, RaggedArray) and values.dtype.hasobject:
            flags = flags | np.array([value is None for value in values])
        lacking &= flags
    return lacking


def _may_join(field: BoundField, operand: RawValues) -> bool:
    """Whether samples that came one by one would get the same values if they were processed together."""
    # A sum's rounding depends on the shape of the array that it is taken in.
    has_own_figures = field.processing.standardize == "sample"
    return not has_own_figures and (operand.absent is None or not operand.absent.any())


def _joined(field: BoundField, objects: Array) -> SampleValues | None:
    """The samples in an array of objects as one array or a ragged one, if they are alike enough and that pays."""
    samples = objects.tolist()
    if any(sample is None for sample in samples):
        return None
    if field.stored_spec.dtype == TEXT and field.stored_spec.dtype is not None:
        # Text that is delivered as text keeps each sample's own width.
        return np.array(samples) if field.spec.fixed and field.stored_spec.whole_shape is not None else None
    if any(isinstance(op, ResizingOp) for op in field.processing.ops) and len({s.shape for s in samples}) > 1:
        return None
    return RaggedArray.of(samples) if samples[0].nbytes <= _LARGEST_JOINED_SAMPLE else None


def _is_plain_text(field: BoundField, values: SampleValues) -> bool:
    """Whether these are strings that are delivered just as they are."""
    is_text = field.stored_spec.dtype is not None and field.stored_spec.dtype == TEXT
    is_plain = field.has_no_steps and field.processing.shape is None and not field.processing.validate
    return is_text and is_plain and all(sample is not None for sample in values)


def _validate_each(field: BoundField, ragged: RaggedArray, steps: SampleSteps) -> dict[int, Cause]:
    if not field.processing.validate or field.processing.delivers != "values":
        return {}
    verdicts = (steps.validator(batch_row, sample.copy()) for batch_row, sample in enumerate(ragged))
    return {batch_row: cause for batch_row, cause in enumerate(verdicts) if cause}


def _process_each(
    field: BoundField, operands: Sequence[RawValues], steps: SampleSteps, out: Array | None, summary_rows: Array
) -> tuple[Array, dict[int, Cause]]:
    """Process each sample as a batch of its own. With no `out`, the result is an array of objects."""
    arrays = [DenseValues(as_indexable(values), absent, is_shared) for values, absent, is_shared in operands]
    result = np.empty(len(summary_rows), object) if out is None else out
    causes: dict[int, Cause] = {}
    for batch_row in range(len(summary_rows)):
        one = slice(batch_row, batch_row + 1)
        processor = FieldProcessor(field, steps.alone(batch_row), summary_rows[one])
        try:
            values = processor.run(
                [_alone(operand, batch_row) for operand in arrays], None if out is None else out[one]
            )
            if out is None:
                result[batch_row] = values[0, ...]
        except ReadError as error:
            processor.causes.setdefault(0, error.cause)
        if processor.causes:
            causes[batch_row] = processor.causes[0]
    return result, causes


def _alone(operand: DenseValues, batch_row: int) -> DenseValues:
    """One sample of an operand, as a batch of its own."""
    values, absent, is_shared = operand
    value = values[batch_row] if values.dtype.hasobject else values[batch_row, ...]
    is_absent = value is None or (absent is not None and bool(absent[batch_row]))
    return DenseValues(
        np.zeros(1) if value is None else value[np.newaxis], np.array([True]) if is_absent else None, is_shared
    )
