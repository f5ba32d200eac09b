"""Computing normalisation statistics: a mean and a deviation for each field that is standardised."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tensorgen.api.field_reader import FieldReader, mixture_of
from tensorgen.errors import ConfigError, DataError
from tensorgen.fields.bound_field import BoundField
from tensorgen.fields.field import Field
from tensorgen.fields.images import with_channels
from tensorgen.fields.op_classes import RandomCrop
from tensorgen.fields.op_runner import moved_axis
from tensorgen.fields.processing_spec import Figures
from tensorgen.fields.summary import Moments
from tensorgen.pipeline.loaded_batch import LoadedBatch
from tensorgen.samples.selection import Selection
from tensorgen.util.arrays import Array

logger = logging.getLogger("tensorgen")

# A deviation below this share of its mean may be only rounding, by the bytes of the stored float.
_LEAST_SHARE_OF_MEAN = {2: 2e-3, 4: 1e-6, 8: 1e-9}
# So may one that is below this, and below this share of another channel's.
_LEAST_DEVIATION = 1e-12


def compute_figures(selections: list[Selection], field_reader: FieldReader) -> dict[str, Figures]:
    """The figures of each field that needs one pair for all files, by name, over the samples that can be read."""
    sample_set = selections[0].sample_set
    sources = {
        leaf: bound_field.figures_from
        for leaf, bound_field in enumerate(sample_set.fields)
        if bound_field.processing.needs_figures and not bound_field.processing.is_by_file
    }
    own = _own_figures(selections, [leaf for leaf, source in sources.items() if source is None], field_reader)
    of_other_fields: dict[Field, Figures] = {}
    figures = {}
    for leaf, source in sources.items():
        name = sample_set.names[leaf]
        if isinstance(source, Field) and source not in of_other_fields:
            others = [samples_for_figures(selection, leaf, field_reader) for selection in selections]
            (of_other_fields[source],) = _own_figures(others, [0], field_reader).values()
        figures[name] = of_other_fields[source] if isinstance(source, Field) else own[source or name]
    return figures


def samples_for_figures(selection: Selection, leaf: int, field_reader: FieldReader) -> Selection:
    """The same samples, with only the field whose values give a leaf's figures. Those that lack it may be left out."""
    sample_set = selection.sample_set
    source = sample_set.fields[leaf].figures_from
    if isinstance(source, Field):
        offsets, (lowest, highest) = source._source_spec.offsets, sample_set.sample_index.locator.window_reach
        if offsets is not None and not lowest <= np.min(offsets) <= np.max(offsets) <= highest:
            raise ConfigError(
                f"{sample_set.names[leaf]!r} takes the normalization statistics of {source!r}, whose offsets reach "
                f"past the rows {lowest} to {highest} that these windows have. Make that field an input too, or pass "
                "figures=."
            )
        return field_reader.bound(sample_set.sample_index, selection.numbers, source, [])
    figures_source = sample_set.fields[leaf if source is None else sample_set.names.index(source)]
    return replace(selection, sample_set=sample_set.with_fields([figures_source]))


def figures_key(bound_field: BoundField) -> str:
    """All that decides a field's figures, but for the samples and the rows of their windows."""
    processing, where = bound_field.processing, bound_field.where
    steps = processing.delivers, processing.standardize, processing.sentinels, processing.ops, processing.shape
    members = [member for _, member in bound_field.source_refs]
    stored = bound_field.name, members, bound_field.conversion, bound_field.stored_spec, bound_field.parts
    return repr((stored, steps, processing.scaled_like, None if where is None else figures_key(where.field)))


def reduced_batches(
    selection: Selection, leaves: list[int], reduce: Any, field_reader: FieldReader
) -> Iterator[LoadedBatch]:
    """Read some leaves as they are before they are standardised. The batch transform `reduce` runs in the workers."""
    if not len(selection):
        return
    raw_fields = [_unstandardized(selection.sample_set.fields[leaf]) for leaf in leaves]
    # Until it is made, such a sample may be of any size.
    is_unbounded = (raw.spec.shape is None or (raw.decoding and not raw.spec.fixed) for raw in raw_fields)
    mixture, batch_size = mixture_of(selection, raw_fields), 1 if any(is_unbounded) else None
    label = "Computing means and deviations"
    for loaded in field_reader.full_pass(mixture, label, batch_size, batch_transform=reduce, on_error="skip"):
        if len(loaded.samples):
            yield loaded


def _own_figures(selections: list[Selection], leaves: list[int], field_reader: FieldReader) -> dict[str, Figures]:
    """The figures of these leaves' own values, by name, from one read."""
    if not leaves:
        return {}
    sample_set = selections[0].sample_set
    axes = [channel_axis(sample_set.fields[leaf]) for leaf in leaves]
    is_minmax = [sample_set.fields[leaf].processing.standardize == "minmax" for leaf in leaves]
    reduce = partial(_moments, axes, is_minmax)
    ranges: dict[int, tuple[Array, Array]] = {}
    totals: dict[int, Moments] = {}
    ndims: dict[int, int] = {}
    for selection in selections:
        for loaded in reduced_batches(selection, leaves, reduce, field_reader):
            for leaf, moments, ndim, extremes in zip(leaves, *loaded.batch, strict=True):
                so_far = totals.setdefault(leaf, Moments(moments.shape[1]))
                so_far.add(
                    _moments_in_colour(moments, so_far) if sample_set.fields[leaf].decoding == "image" else moments
                )
                ndims[leaf] = int(ndim)
                if len(extremes):
                    low, high = ranges.get(leaf, extremes)
                    ranges[leaf] = np.minimum(low, extremes[0]), np.maximum(high, extremes[1])
    figures = {}
    for leaf, axis in zip(leaves, axes, strict=True):
        name, total = sample_set.names[leaf], totals.get(leaf)
        if total is None or not total.count.any():
            raise DataError(f"{name!r} cannot be standardized: no sample has a value that can be read.")
        mean, deviation = total.mean, total.deviation
        if leaf in ranges:
            mean, highest = np.where(total.count > 0, ranges[leaf], 0)
            deviation = highest - mean
        _warn_if_doubtful(name, sample_set.fields[leaf], (mean, deviation), sum(map(len, selections)))
        shape = _figures_shape(axis, ndims[leaf])
        figures[name] = mean.reshape(shape), np.where(deviation > 0, deviation, 1.0).reshape(shape)
        logger.info("Standardizing %r with mean %s and standard deviation %s.", name, *figures[name])
    return figures


def _moments(axes: list[int | None], is_minmax: list[bool], batch: Any, _: object) -> Any:
    """A batch transform that reduces each field to its moments, its number of axes and, for "minmax", its extremes."""
    by_channel = [
        values.reshape(1, -1) if axis is None else np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
        for values, axis in zip(batch[0], axes, strict=True)
    ]
    return (
        [Moments.of(values, np.isfinite(values)) for values in by_channel],
        [values.ndim for values in batch[0]],
        [extremes_of(values) if wanted else np.empty(0) for values, wanted in zip(by_channel, is_minmax, strict=True)],
    )


def extremes_of(rows: Array) -> Array:
    """The least and the greatest finite value in each row. They are infinite for a row that has none."""
    finite = np.isfinite(rows)
    return np.stack([rows.min(axis=1, where=finite, initial=np.inf), rows.max(axis=1, where=finite, initial=-np.inf)])


def _warn_if_doubtful(name: str, bound_field: BoundField, figures: Figures, sample_count: int) -> None:
    """Warn of figures that erase the values, or that magnify their rounding."""
    (mean, deviation), stored = figures, bound_field.stored_spec.dtype
    cure = (
        "Pass the training set's statistics, as in figures=train.figures, or give the Field standardize=(mean, "
        "deviation)."
    )
    stored = np.dtype(np.float32) if stored is None else stored
    share_of_mean = _LEAST_SHARE_OF_MEAN.get(stored.itemsize, 0) if stored.kind == "f" else 0
    least = np.maximum(share_of_mean * np.abs(mean), _LEAST_DEVIATION * min(deviation.max(), 1))
    nearly_zero = np.flatnonzero((deviation > 0) & (deviation < least))
    if sample_count == 1:
        effect = "it loses its own mean and scale" if deviation.any() else "every value becomes 0"
        logger.warning("%r is standardized by the statistics of one sample, so %s. %s", name, effect, cure)
    elif not deviation.any():
        logger.warning(
            "%r is the same in all the samples that its statistics come from, so every value becomes 0. %s", name, cure
        )
    elif len(nearly_zero):
        channel = nearly_zero.item(0)
        where = f" in channel {channel}" if len(deviation) > 1 else ""
        logger.warning(
            "%r has a standard deviation of nearly 0%s (%.3g, with a mean of %.6g), so standardizing magnifies what "
            "may be only rounding. Leave it out, or give the Field standardize=(mean, deviation) to choose the scale.",
            *(name, where, deviation[channel], mean[channel]),
        )


def _moments_in_colour(moments: Array, total: Moments) -> Array:
    """The moments of some images, to add to `total`. Where the two differ in channels, both are made RGB."""
    if moments.shape[1] == len(total.count):
        return moments
    total.count, total.mean, total.squares = with_channels(np.stack([total.count, total.mean, total.squares]), 3)
    return with_channels(moments, 3)


def channel_axis(bound_field: BoundField) -> int | None:
    """The axis of a batch along which each position has its own mean and deviation, or None if all share one."""
    shape = bound_field.fitted_shape
    if bound_field.windowed and shape is not None and len(shape) == 1:  # Its only axis is time.
        return None
    if bound_field.processing.standardize == "channels_first":
        return 1 + bound_field.windowed
    return -1 if bound_field.stacked or bound_field.processing.standardize == "channels" else None


def _figures_shape(axis: int | None, batch_ndim: int) -> tuple[int, ...]:
    """The shape in which a mean or a deviation broadcasts against one sample."""
    if axis is None:
        return ()
    if axis < 0:
        return (-1,)
    return (-1, *[1] * (batch_ndim - axis - 1))


def _unstandardized(bound_field: BoundField) -> BoundField:
    """The field as it is before it is standardised, with NaN for missing values and padding, which do not count."""
    blanks = {"missing": np.nan, "pad": np.nan, "dtype": np.dtype(np.float64)}
    bound_field = _without_random_crops(bound_field)
    return bound_field.with_processing(
        standardize="", augment=(), blanks_edges=True, shape=bound_field.fitted_shape, **blanks
    )


def _without_random_crops(bound_field: BoundField) -> BoundField:
    """The field with the whole of each sample, since any part may come. A crop of its channels is kept."""
    ops = tuple(op for op in bound_field.processing.ops if not isinstance(op, RandomCrop))
    if ops == bound_field.processing.ops:
        return bound_field
    shape: Any = bound_field.processing.shape
    if shape is not None and bound_field.decoding == "image":  # It may say how many channels there are.
        kept = bound_field.windowed + moved_axis(ops, 2)
        shape = tuple(size if axis == kept else None for axis, size in enumerate(shape))
    whole = bound_field.with_processing(ops=ops, shape=shape if bound_field.decoding == "image" else None)
    axis, shapes = channel_axis(bound_field), (bound_field.fitted_shape, whole.fitted_shape)
    if axis is None:
        return whole
    channel_counts = {each and each[axis - 1 if axis > 0 else axis] for each in shapes}
    return whole if len(channel_counts) == 1 else bound_field
