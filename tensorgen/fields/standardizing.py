"""Subtracting a mean and dividing by a deviation, for many samples at once."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorgen import kernels
from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.fields.processing_spec import Figures
from tensorgen.util.arrays import Array, DType, Flags, Shape

# Figures that change from one value to the next are repeated to about this length, which vector instructions need.
_TILED_FIGURES = 1024
# The kernel is quickest on a multiple of so many values.
_KERNEL_STEP = 32


def standardized(
    values: Array, figures: Figures | None, ignored: Flags | None, dtype: DType, out: Array | None
) -> Array:
    """The values less their mean, over their deviation, in a type that is at least as wide as `dtype`.

    With no `figures`, each sample's own are used, which leave out what is `ignored`. The result is `out`, if that is
    given and suits it.
    """
    _require_fit(values, figures)
    return _scaled(values, figures or _own_figures(values, ignored), dtype, out)


def standardized_by_sample(values: Array, figures: Figures, dtype: DType, out: Array | None) -> Array:
    """As `standardized`, by figures whose first axis runs over the samples, as that of the values does."""
    mean, deviation = figures
    _require_fit(values, (mean[0, ...], deviation[0, ...]))
    shape = (len(values), *[1] * (values.ndim - mean.ndim), *mean.shape[1:])
    return _scaled(values, (mean.reshape(shape), deviation.reshape(shape)), dtype, out)


def _require_fit(values: Array, figures: Figures | None) -> None:
    """Raise unless a batch is real numbers, and the figures broadcast to one of its samples."""
    if values.dtype.kind not in "biuf":
        raise ReadError(Cause(FaultKind.VALUE, f"it holds {values.dtype}, but standardize needs real numbers"))
    if figures is not None and not figures_fit(figures, values.shape[1:]):
        problem = f"it has shape {values.shape[1:]}, which a mean and deviation of shape {figures[0].shape} do not fit"
        raise ReadError(Cause(FaultKind.SHAPE, problem))


def _scaled(values: Array, figures: Figures, dtype: DType, out: Array | None) -> Array:
    mean, deviation = figures
    working = np.result_type(values.dtype, dtype, np.float32)
    if out is None or (out.shape, out.dtype) != (values.shape, working):
        out = np.empty(values.shape, working)
    with np.errstate(all="ignore"):
        mean, deviation = mean.astype(working), deviation.astype(working)
        if values.size and (values.dtype, working) in kernels.STANDARDIZED_TYPES:
            flat_mean, flat_deviation, run = _flat_figures(mean, deviation, values.shape)
            flat_values = np.require(values, requirements=["C", "A"]).reshape(-1)
            kernels.standardize(flat_values, flat_mean, flat_deviation, run, out.reshape(-1))
        else:
            np.subtract(values, mean, out=out, dtype=working)
            out /= deviation
    return out


def figures_fit(figures: Figures, shape: tuple[int | None, ...]) -> bool:
    """Whether a mean and a deviation broadcast to a sample of this shape."""
    return all(
        figure.ndim <= len(shape)
        and all(size in (1, sample_size) for size, sample_size in zip(figure.shape[::-1], shape[::-1], strict=False))
        for figure in figures
    )


def _own_figures(values: Array, ignored: Flags | None) -> Figures:
    counted = np.isfinite(values) if ignored is None else np.isfinite(values) & ~ignored
    over: dict[str, Any] = {"axis": tuple(range(1, values.ndim)), "keepdims": True, "dtype": np.float64}
    count = np.maximum(counted.sum(**over), 1)
    mean = values.sum(where=counted, **over) / count
    deviation = np.sqrt(((values - mean) ** 2).sum(where=counted, **over) / count)
    deviation[deviation == 0] = 1
    return mean, deviation


def _flat_figures(mean: Array, deviation: Array, shape: Shape) -> tuple[Array, Array, int]:
    """Figures that broadcast to `shape` as the kernel takes them: flat, and with the run of values that share one."""
    figure_shape = np.broadcast_shapes(mean.shape, deviation.shape, (1,) * len(shape))
    varying = [axis for axis, size in enumerate(figure_shape) if size > 1] or [0]
    first, stop = varying[0], varying[-1] + 1
    run = math.prod(shape[stop:]) if math.prod(figure_shape) > 1 else math.prod(shape)
    covered = tuple(shape[axis] if first < axis < stop else size for axis, size in enumerate(figure_shape))
    period = math.prod(covered)
    # Short runs are spelt out, and short periods repeated.
    spelt_run = run if period * run <= _TILED_FIGURES else 1
    repeats = 1
    if period * run <= _TILED_FIGURES:
        whole_steps = math.lcm(period * run, _KERNEL_STEP)
        repeats = max(_TILED_FIGURES // whole_steps, 1) * whole_steps // (period * run)
    flat = np.empty((2, repeats, *covered, spelt_run), mean.dtype)
    flat[0], flat[1] = mean[..., np.newaxis], deviation[..., np.newaxis]
    return flat[0].reshape(-1), flat[1].reshape(-1), run // spelt_run
