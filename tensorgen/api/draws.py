"""Making a draw from a selection and the user's weights, and reading the values of the samples that it takes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from tensorgen.api.field_lookup import FieldLookup
from tensorgen.api.value_memory import require_memory_for_values
from tensorgen.errors import ConfigError
from tensorgen.fields.field import Field
from tensorgen.fields.tensor_maps import is_tensor_map
from tensorgen.order.mixing import MOST_MIXED
from tensorgen.samples.draw import Draw
from tensorgen.samples.mixture import Mixture
from tensorgen.samples.selection import Selection
from tensorgen.settings import whole_number
from tensorgen.util.arrays import Array, Floats, Integers


def drawn(selection: Selection, length: Any, weights: Any, lookup: FieldLookup, *, tolerant: bool) -> Mixture:
    """The mixture that `Samples.draw` describes. `length` and `weights` are the user's."""
    length = len(selection) if length is None else whole_number("length", length, 1, "None or ")
    if length > MOST_MIXED:
        raise ConfigError(
            f"An epoch of a draw may have at most {MOST_MIXED:,} samples, not {length:,}. Pass a smaller length."
        )
    if weights is None:
        return Mixture((replace(selection.in_file_order(), draw=Draw()),), (length,))

    def read(among: Selection) -> tuple[Selection, Array]:
        # One sample shows a field that is no weight, before all of them are read into memory.
        first = among.with_numbers(among.numbers.firsts[:1].copy())
        _one_number_each(lookup.values(first, weights), weights)
        return among, _one_number_each(lookup.values(among, weights), weights)

    if isinstance(weights, str | Field) or is_tensor_map(weights):
        require_memory_for_values(selection, "weights")
        selection, values = lookup.tolerantly(selection, [weights], read) if tolerant else read(selection)
    else:
        values = _in_file_order(weights, selection)
    checked = _checked(values, selection)
    kept = selection.in_file_order()
    if not checked.all():
        kept, checked = kept.where(checked > 0), checked[checked > 0]
    return Mixture((replace(kept, draw=Draw(checked, kept.numbers)),), (length,))


def values_at(mixture: Mixture, samples: Integers, lookup: FieldLookup, field: Any) -> Array:
    """A field's values for these samples of a mixture. Of a component that is drawn from, no others are read."""
    if all(component.draw is None for component in mixture.components):
        every_value: Array = np.concatenate([lookup.values(component, field) for component in mixture.components])
        return every_value[samples]
    distinct, places = np.unique(samples, return_inverse=True)
    by_component = np.split(distinct, distinct.searchsorted(mixture.starts[1:-1]))
    values: Array = np.concatenate(
        [
            lookup.values(component.with_numbers(component.numbers.at(chosen - first)), field)
            for component, chosen, first in zip(mixture.components, by_component, mixture.starts, strict=False)
        ]
    )
    return values[places]


def _one_number_each(values: Array, field: Any) -> Array:
    if values.dtype.kind not in "biuf" or values.size != len(values):
        found = f"has shape {values.shape[1:]}" if values.size != len(values) else f"is of type {values.dtype}"
        raise ConfigError(
            f"weights must be one number for each sample, but {field!r} {found}. Give its Field a function that "
            "returns the weight, as decode= or read=, or pass an array."
        )
    return values.reshape(-1)


def _in_file_order(weights: Any, selection: Selection) -> Array:
    """The weights that the user gave in the order of the samples' ids."""
    wanted = f"weights must be a Field, or one number for each of the {len(selection):,} samples"
    try:
        values = np.asarray(weights)
    except (TypeError, ValueError):
        raise ConfigError(f"{wanted}, not {weights!r:.100}.") from None
    if values.dtype.kind not in "biuf" or not values.ndim:
        raise ConfigError(f"{wanted}, not {weights!r:.100}.")
    if values.shape not in ((len(selection),), (len(selection), 1)):
        raise ConfigError(
            f"{wanted}, but it has shape {values.shape}. If those are the weights of classes, index them by each "
            "sample's class, which samples.values gives."
        )
    if np.ma.is_masked(weights):
        values = np.where(np.ma.getmaskarray(weights), np.nan, values)
    return values.reshape(-1) if selection.places is None else values.reshape(-1)[selection.places]


def _checked(values: Array, selection: Selection) -> Floats:
    """A copy of the weights, in file order, which the user's later changes cannot reach."""
    weights = values.astype(np.float64)
    if len(bad := np.flatnonzero(~((weights >= 0) & (weights < np.inf)))):
        (name,) = selection.sample_set.sample_index.ids(selection.numbers.at(bad[:1]))
        raise ConfigError(
            f"weights must be finite and 0 or more, but that of {name!r} is {weights[bad[0]]} ({len(bad):,} such in "
            "all). To leave a sample out, give it a weight of 0."
        )
    if not weights.any():
        raise ConfigError(f"weights is 0 for all {len(weights):,} samples, so there is nothing to draw.")
    return weights
