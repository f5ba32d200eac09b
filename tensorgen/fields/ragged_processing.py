"""Making a field's array from samples that differ in length, a batch at a time, where its steps allow that."""

from __future__ import annotations

import numpy as np

from tensorgen.faults import ReadError
from tensorgen.fields.bound_field import BoundField
from tensorgen.fields.casting import cast, holds
from tensorgen.fields.processing_spec import Figures
from tensorgen.fields.sample_steps import SampleSteps
from tensorgen.fields.standardizing import figures_fit, standardized, standardized_by_sample
from tensorgen.fields.summary import observe_values
from tensorgen.ragged import RaggedArray, SampleValues
from tensorgen.util.arrays import Array, Shape


def process_ragged(
    field: BoundField,
    ragged: RaggedArray,
    steps: SampleSteps,
    out: Array | None,
    summary_rows: Array,
    *,
    is_shared: bool,
) -> SampleValues | None:
    """Crop, convert and pad samples that differ only along their first axis. It does not validate them.

    The result is `out`, if that is given. It is None if the samples must be made one at a time, which is also how a
    sample that fails is found. If `is_shared`, other fields are made from the same values.
    """
    processing, row_shape = field.processing, ragged.common_shape(1)
    if row_shape is None or not ragged.rank or not _treats_rows_alike(field, row_shape, steps.figures):
        return None
    ruled_out = None
    if steps.masks is not None and (ruled_out := _ruled_out(field, steps.masks, ragged, row_shape)) is None:
        return None
    length = processing.shape[0] if processing.shape else None
    lengths = ragged.shapes[:, 0] if length is None else np.minimum(ragged.shapes[:, 0], length)
    if ruled_out is not None and length is not None:
        ruled_out = ruled_out.cropped(length)
    result: RaggedArray | None
    if processing.delivers == "lengths":
        assert out is not None
        out[...] = lengths
        return out
    if processing.delivers == "mask":
        result = RaggedArray.empty(
            np.column_stack([lengths, ragged.shapes[:, 1 : processing.mask_axes]]), np.dtype(bool)
        )
        result.values[...] = True
        if ruled_out is not None:
            later_axes = tuple(range(processing.mask_axes, ragged.rank))
            result.values[...] = ~ruled_out.values.reshape(-1, *row_shape).all(axis=later_axes).reshape(-1)
    else:
        cropped = ragged if length is None else ragged.cropped(length)
        result = _converted(field, cropped, row_shape, steps.figures, must_copy=is_shared and out is None)
        if result is not None and ruled_out is not None:
            result = _filled(field, result, ruled_out)
        if result is not None and field.summary_spec is not None:
            _observe(field, cropped, ruled_out, summary_rows)
    if result is not None and out is None and length is not None:  # Only the values show the type.
        out = np.empty((len(result), length, *result.shapes[0, 1:].tolist()), result.dtype)
    if result is None or out is None:
        return result
    result.pad_into(out, field.padding)
    return out


def _treats_rows_alike(field: BoundField, row_shape: Shape, sample_figures: Figures | None) -> bool:
    """Whether a field's steps, but for its first axis's crop and padding, do the same to every row of a sample."""
    processing = field.processing
    if field.source_refs[0][1] is not None or field.parts[0] or field.stacked or field.windowed:
        return False
    if processing.sentinels or processing.ops or field.decoding == "image":
        return False
    if processing.delivers == "mask" and not processing.mask_axes:
        return False
    if processing.delivers == "values":
        figures = processing.figures
        if sample_figures is not None and not np.isnan(sample_figures[0]).any():
            figures = sample_figures[0][0, ...], sample_figures[1][0, ...]
        if processing.classes is not None or processing.one_hot_names:
            return False
        if processing.standardize and (figures is None or not figures_fit(figures, row_shape)):
            return False
    wanted = processing.shape
    return wanted is None or (
        len(wanted) == 1 + len(row_shape)
        and all(size in (None, stored) for size, stored in zip(wanted[1:], row_shape, strict=True))
    )


def _converted(
    field: BoundField, ragged: RaggedArray, row_shape: Shape, figures: Figures | None, *, must_copy: bool
) -> RaggedArray | None:
    """The samples in the delivered type, or None if that would change a value, or they are no numbers."""
    values = ragged.values
    dtype = field.dtype_for(values.dtype) if field.spec.dtype is None else field.spec.dtype
    assert dtype is not None
    if field.processing.standardize:
        if values.dtype.kind not in "biuf" or not values.size:
            return None
        rows = values.reshape(-1, *row_shape)
        if figures is None:
            values = standardized(rows, field.processing.figures, None, dtype, None).reshape(-1)
        else:
            mean, deviation = (figure.repeat(ragged.shapes[:, 0], axis=0) for figure in figures)
            values = standardized_by_sample(rows, (mean, deviation), dtype, None).reshape(-1)
    if values.dtype != dtype and not (values.dtype.kind in "biufc" and dtype.kind in "biufc"):
        return None
    values, changed = cast(values, dtype)
    if changed is not None:
        return None
    return RaggedArray(
        values.copy() if must_copy and values is ragged.values else values, ragged.offsets, ragged.shapes
    )


def _ruled_out(field: BoundField, masks: Array, ragged: RaggedArray, row_shape: Shape) -> RaggedArray | None:
    """For each value, whether the field's `where` rules it out. None unless the masks have the samples' rows."""
    assert field.where is not None
    joined = RaggedArray.of(masks) if masks.dtype.hasobject else None
    if joined is None or not joined.rank or not ragged.values.size or not joined.values.size:
        return None
    mask_row_shape = joined.common_shape(1)
    if mask_row_shape is None or not np.array_equal(joined.shapes[:, 0], ragged.shapes[:, 0]):
        return None
    rows = joined.values.reshape(1, -1, *mask_row_shape)  # All the rows, as one sample.
    try:
        flags = field.where.ruled_out(rows, (*rows.shape[:2], *row_shape))
    except ReadError:
        return None
    return RaggedArray(flags.flatten(), ragged.offsets, ragged.shapes)


def _filled(field: BoundField, ragged: RaggedArray, ruled_out: RaggedArray) -> RaggedArray | None:
    """The converted samples with what is missing filled in, if it is to be. None if their type cannot hold that."""
    processing = field.processing
    if not processing.fills_missing:
        return ragged
    filler = 0 if processing.missing is None else processing.missing
    if not holds(ragged.dtype, filler):
        return None
    values = np.where(ruled_out.values, np.array(filler, ragged.dtype), ragged.values)
    return RaggedArray(values, ragged.offsets, ragged.shapes)


def _observe(field: BoundField, ragged: RaggedArray, ruled_out: RaggedArray | None, summary_rows: Array) -> None:
    """Write the summary rows of a field whose whole shape is small."""
    assert field.summary_spec is not None
    padded = np.empty((len(ragged), *field.summary_spec.shape), ragged.dtype)
    ragged.pad_into(padded, None)
    outside = np.arange(padded.shape[1]) >= ragged.shapes[:, :1]
    missing = None
    if ruled_out is not None:
        ruled_out.pad_into(missing := np.empty(padded.shape, bool), None)
    observe_values(field, padded, missing, outside.reshape(outside.shape + (1,) * (padded.ndim - 2)), summary_rows)
