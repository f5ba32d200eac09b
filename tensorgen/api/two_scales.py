"""The warning for one dataset that is standardised by some figures as an input, and by others as an output."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorgen.fields.bound_field import BoundField
from tensorgen.fields.processing_spec import Figures
from tensorgen.samples.sample_set import SampleSet

# Figures that differ by less than this share of a deviation differ only by rounding.
_ROUNDING = 1e-9


def warn_of_two_scales(sample_set: SampleSet, figures: Mapping[str, Figures]) -> None:
    """Warn if an input and an output are one quantity, and these figures, which were computed for each, differ."""
    computed = [
        (leaf, name, field)
        for leaf, (name, field) in enumerate(zip(sample_set.names, sample_set.fields, strict=True))
        if name in figures and field.figures_from is None
    ]
    for (first_leaf, first, one), (second_leaf, second, other) in itertools.combinations(computed, 2):
        if (
            first_leaf < sample_set.input_count <= second_leaf
            and _quantity(sample_set, one) == _quantity(sample_set, other)
            and _differ(figures[first], figures[second])
        ):
            sample_set.sample_index.warn_once(
                f"The input {first!r} and the output {second!r} are both read from {one.name!r}, but each is "
                "standardized by its own statistics, so a prediction is not on the scale of the input. For one scale, "
                "give the output standardize=the input's Field. To confirm two, pass figures=samples.figures, or give "
                "the output standardize=(mean, deviation)."
            )
            return


def _quantity(sample_set: SampleSet, field: BoundField) -> Any:
    """What a field holds and how it is standardised, whichever rows it takes. Other members or parts are others."""
    datasets = [(each.index_number, each.key, each.sample_slice.part) for each in sample_set.datasets_of(field)]
    operands = field.source_refs if field.decoding or not datasets else datasets
    return field.name, operands, field.parts, field.conversion, field.processing.standardize


def _differ(first: Figures, second: Figures) -> bool:
    if first[0].size != second[0].size:  # They are of other columns.
        return False
    gaps = [np.abs(one.ravel() - other.ravel()) for one, other in zip(first, second, strict=True)]
    return bool((np.maximum(*gaps) > _ROUNDING * first[1].ravel()).any())
