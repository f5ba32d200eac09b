"""Making mixtures: from sources and their weights, or from the classes of one field."""

from __future__ import annotations

import logging
import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tensorgen.api.field_lookup import FieldLookup
from tensorgen.api.subsets import labels_of
from tensorgen.errors import ConfigError
from tensorgen.order.mixing import MOST_MIXED
from tensorgen.order.splitting import apportion, indices_by_label
from tensorgen.samples.mixture import Mixture
from tensorgen.samples.numbered_names import check_agreement
from tensorgen.samples.selection import Selection
from tensorgen.settings import whole_number
from tensorgen.util.arrays import Array

logger = logging.getLogger("tensorgen")

# A label with more values than this, unless it is one-hot, is taken for a map with a class at each position.
_MOST_VALUES_OF_A_LABEL = 32


def mixed(sources: Sequence[Mixture], weights: Any, length: Any) -> Mixture:
    """The mixture of these sources, as `Samples.mix` describes it. `weights` and `length` are the user's."""
    weights = _checked_weights(weights, len(sources))
    length = sum(map(len, sources)) if length is None else whole_number("length", length, 1, "None or ")
    if length > MOST_MIXED:
        raise ConfigError(
            f"An epoch of a mix may have at most {MOST_MIXED:,} samples, not {length:,}. Pass a smaller length."
        )
    shares = [
        (component, weight * count / len(source))
        for source, weight in zip(sources, weights, strict=True)
        for component, count in zip(source.components, source.counts or [len(source)], strict=True)
        if weight
    ]
    counts = apportion([share for _, share in shares], length).tolist()
    if 0 in counts:
        raise ConfigError(f"In {length:,} samples, source {counts.index(0)} would have none. Pass a larger length.")
    mixture = Mixture(tuple(component for component, _ in shares), tuple(counts))
    mixture.specs  # noqa: B018  (it refuses sources that cannot share a batch)
    for names in zip(*(sample_set.names for sample_set in mixture.sample_sets), strict=True):
        noted = (each.numbered_names.get(name) for each, name in zip(mixture.sample_sets, names, strict=True))
        check_agreement(names[0], [each for each in noted if each is not None])
    return mixture.with_distinct_ids()


def by_class(selection: Selection, by: Any, lookup: FieldLookup, *, tolerant: bool) -> list[Mixture]:
    """A source for each value of the field `by`, leaving out the samples that have none."""

    def labelled(among: Selection) -> tuple[Selection, Array]:
        present = lookup.present(among, by)
        if not present.any():
            raise ConfigError(f"{by!r} is missing from every sample, so there is nothing to balance.")
        if not present.all():
            among = among.with_numbers(among.numbers.at(np.flatnonzero(present)))
        return among, lookup.values(among, by)

    kept, values = lookup.tolerantly(selection, [by], labelled) if tolerant else labelled(selection)
    labels, distinct = labels_of(values, "by")
    cure = "Balance a field with one value a sample, such as whether its map has any foreground."
    is_map = _is_label_map(values)
    if len(distinct) > max(len(selection) // 2, 16):
        cure = cure if is_map else "Divide it with Field(..., bins=[...])."
        raise ConfigError(f"{by!r} has {len(distinct):,} different values. {cure}")
    if is_map:
        logger.warning(
            "%r is a map of shape %s, so balanced takes each of its %d different maps for a class, and does not "
            "balance the classes within them. %s",
            *(by, values.shape[1:], len(distinct), cure),
        )
    return [
        Mixture((kept.with_numbers(kept.numbers.at(selected.astype(np.int64))),))
        for selected in indices_by_label(labels)
    ]


def _is_label_map(values: Array) -> bool:
    long_axes = [size for size in values.shape[1:] if size > 1]
    if len(long_axes) != 1:
        return len(long_axes) > 1
    # This allows for smoothed labels, and for rows of zeros.
    is_one_hot = values.dtype.kind in "biuf" and values.reshape(len(values), -1).sum(axis=1).max() < 1.01
    return long_axes[0] > _MOST_VALUES_OF_A_LABEL and not is_one_hot


def _checked_weights(weights: Any, source_count: int) -> list[float]:
    """The weights of a mix's sources, which are equal if the user gave none."""
    if weights is None:
        return [1.0] * source_count
    listed = list(weights) if isinstance(weights, Iterable) else []
    all_valid = all(isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf for weight in listed)
    if len(listed) != source_count or not all_valid or not sum(listed):
        raise ConfigError(f"weights must be {source_count} numbers, 0 or more and not all 0, not {weights!r}.")
    return listed
