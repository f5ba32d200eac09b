"""Computing normalisation statistics: a mean and a deviation for each field that is standardised."""

from __future__ import annotations

import logging
from functools import partial
from typing import Any

import numpy as np

from tensorgen.api.field_reader import FieldReader, mixture_of
from tensorgen.errors import DataError
from tensorgen.fields.bound_field import BoundField
from tensorgen.fields.images import with_channels
from tensorgen.fields.op_classes import RandomCrop
from tensorgen.fields.op_runner import moved_axis
from tensorgen.fields.processing_spec import Figures
from tensorgen.fields.summary import Moments
from tensorgen.samples.selection import Selection
from tensorgen.util.arrays import Array

logger = logging.getLogger("tensorgen")

# A deviation below this share of its mean may be only rounding, by the bytes of the stored float.
_LEAST_SHARE_OF_MEAN = {2: 2e-3, 4: 1e-6, 8: 1e-9}
# So may one that is below this, and below this share of another channel's.
_LEAST_DEVIATION = 1e-12


def compute_figures(selections: list[Selection], field_reader: FieldReader) -> dict[str, Figures]:
    """The mean and the deviation of each field that needs them, by name, over the samples that can be read."""
    sample_set = selections[0].sample_set
    leaves = [leaf for leaf, bound_field in enumerate(sample_set.fields) if bound_field.processing.needs_figures]
    if not leaves:
        return {}
    axes = [_channel_axis(sample_set.fields[leaf]) for leaf in leaves]
    settings = {"batch_transform": partial(_moments, axes), "on_error": "skip"}
    totals: dict[int, Moments] = {}
    ndims: dict[int, int] = {}
    for selection in selections:
        raw_fields = [_unstandardized(selection.sample_set.fields[leaf]) for leaf in leaves]
        # Until it is made, such a sample may be of any size.
        is_unbounded = (raw.spec.shape is None or (raw.decoding and not raw.spec.fixed) for raw in raw_fields)
        mixture, batch_size = mixture_of(selection, raw_fields), 1 if any(is_unbounded) else None
        for loaded in field_reader.full_pass(mixture, "Computing means and deviations", batch_size, **settings):
            for leaf, moments, ndim in zip(leaves, *loaded.batch, strict=False):
                so_far = totals.setdefault(leaf, Moments(moments.shape[1]))
                so_far.add(
                    _moments_in_colour(moments, so_far) if sample_set.fields[leaf].decoding == "image" else moments
                )
                ndims[leaf] = int(ndim)
    figures = {}
    for leaf, axis in zip(leaves, axes, strict=True):
        name, total = sample_set.names[leaf], totals.get(leaf)
        if total is None or not total.count.any():
            raise DataError(f"{name!r} cannot be standardized: no sample has a value that can be read.")
        _warn_if_doubtful(name, sample_set.fields[leaf], total, sum(map(len, selections)))
        shape = _figures_shape(axis, ndims[leaf])
        deviation = np.where(total.deviation > 0, total.deviation, 1.0)
        figures[name] = total.mean.reshape(shape), deviation.reshape(shape)
        logger.info("Standardizing %r with mean %s and deviation %s.", name, *figures[name])
    return figures


def _moments(axes: list[int | None], batch: Any, _: object) -> Any:
    """A batch transform that reduces each field to its moments and its number of axes, in the worker."""
    by_channel = [
        values.reshape(1, -1) if axis is None else np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
        for values, axis in zip(batch[0], axes, strict=True)
    ]
    return tuple(Moments.of(values, np.isfinite(values)) for values in by_channel), [values.ndim for values in batch[0]]


def _warn_if_doubtful(name: str, bound_field: BoundField, total: Moments, sample_count: int) -> None:
    """Warn of figures that erase the values, or that magnify their rounding."""
    deviation, stored = total.deviation, bound_field.stored_spec.dtype
    cure = "Pass the training samples' figures as figures=, or give the Field standardize=(mean, deviation)."
    stored = np.dtype(np.float32) if stored is None else stored
    share_of_mean = _LEAST_SHARE_OF_MEAN.get(stored.itemsize, 0) if stored.kind == "f" else 0
    least = np.maximum(share_of_mean * np.abs(total.mean), _LEAST_DEVIATION * min(deviation.max(), 1))
    nearly_zero = np.flatnonzero((deviation > 0) & (deviation < least))
    if sample_count == 1:
        effect = "it loses its own mean and scale" if deviation.any() else "every value becomes 0"
        logger.warning("%r is standardized by the figures of one sample, so %s. %s", name, effect, cure)
    elif not deviation.any():
        logger.warning(
            "%r is the same in all the samples that give its figures, so every value becomes 0. %s", name, cure
        )
    elif len(nearly_zero):
        channel = nearly_zero.item(0)
        where = f" in channel {channel}" if len(deviation) > 1 else ""
        logger.warning(
            "%r has a deviation of nearly 0%s (%.3g, with a mean of %.6g), so standardizing magnifies what may be only "
            "rounding. Leave it out, or give the Field standardize=(mean, deviation) to choose the scale.",
            *(name, where, deviation[channel], total.mean[channel]),
        )


def _moments_in_colour(moments: Array, total: Moments) -> Array:
    """The moments of some images, to add to `total`. Where the two differ in channels, both are made RGB."""
    if moments.shape[1] == len(total.count):
        return moments
    total.count, total.mean, total.squares = with_channels(np.stack([total.count, total.mean, total.squares]), 3)
    return with_channels(moments, 3)


def _channel_axis(bound_field: BoundField) -> int | None:
    """The axis of a batch along which each position has its own mean and deviation, or None if all share one."""
    shape = bound_field.fitted_shape
    if bound_field.windowed and shape is not None and len(shape) == 1:  # Its only axis is time.
        return None
    if bound_field.processing.standardize == "channels_first":
        return 1 + bound_field.windowed
    return -1 if bound_field.stacked or bound_field.processing.standardize == "channels" else None


def _figures_shape(channel_axis: int | None, batch_ndim: int) -> tuple[int, ...]:
    """The shape in which a mean or a deviation broadcasts against one sample."""
    if channel_axis is None:
        return ()
    if channel_axis < 0:
        return (-1,)
    return (-1, *[1] * (batch_ndim - channel_axis - 1))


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
    axis, shapes = _channel_axis(bound_field), (bound_field.fitted_shape, whole.fitted_shape)
    if axis is None:
        return whole
    channel_counts = {each and each[axis - 1 if axis > 0 else axis] for each in shapes}
    return whole if len(channel_counts) == 1 else bound_field
