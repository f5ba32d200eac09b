"""What `repack` bakes into the values that it writes: saying so, and keeping the figures that it standardised by."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorgen.fields.bound_field import BoundField
from tensorgen.tools.attributes import AttributeValue
from tensorgen.tools.shard_writer import CopiedMetadata
from tensorgen.util.sizes import KiB

#: The attributes of a standardised dataset that hold its figures.
FIGURE_ATTRIBUTES = "standardized_mean", "standardized_deviation"
# All of a dataset's attributes must fit in its header.
_MOST_FIGURE_BYTES = 24 * KiB


def with_figures_as_attributes(metadata: CopiedMetadata, field: BoundField) -> CopiedMetadata:
    if not _has_small_figures(field):
        return metadata
    values = (AttributeValue(each.dtype, each.shape, each.tobytes()) for each in field.processing.figures or ())
    return metadata._replace(attributes={**metadata.attributes, **dict(zip(FIGURE_ATTRIBUTES, values, strict=True))})


def baked_in(fields: Mapping[str, BoundField], shard_paths: Sequence[str]) -> dict[str, Any]:
    """The report's "baked_in" and "figures", for these fields by their datasets. Neither is there if it is empty.

    `shard_paths` has the file of each shard that they are read from.
    """
    entries = {
        "baked_in": [
            f"{name}: {'; '.join(steps)}" for name, field in fields.items() if (steps := _steps_in_words(field))
        ],
        "figures": {
            name: figures
            for name, field in fields.items()
            if field.processing.delivers == "values" and (figures := _figures_as_json(field, shard_paths))
        },
    }
    return {key: entry for key, entry in entries.items() if entry}


def _figures_as_json(field: BoundField, shard_paths: Sequence[str]) -> Any:
    """A field's figures, as `Samples.figures` has them."""
    if field.processing.shard_figures is None:
        return [np.asarray(each).tolist() for each in field.processing.figures or ()]
    return {
        path: [mean.tolist(), deviation.tolist()]
        for path, mean, deviation in zip(shard_paths, *field.processing.shard_figures, strict=True)
        if not np.isnan(mean).any()
    }


def _has_small_figures(field: BoundField) -> bool:
    figures = field.processing.figures if field.processing.delivers == "values" else None
    return figures is not None and max(each.nbytes for each in figures) <= _MOST_FIGURE_BYTES


def _steps_in_words(field: BoundField) -> list[str]:
    processing, steps = field.processing, []
    if processing.delivers != "values":
        return []
    if field.conversion:
        steps.append(f"read with {field.conversion}")
    if field.decoding:
        steps.append("decoded")
    if processing.ops:
        steps.append(f"{', '.join(type(op).__name__ for op in processing.ops)}, with nothing random")
    if processing.standardize == "sample":
        steps.append("standardized by each sample's own statistics")
    elif processing.is_by_file:
        steps.append("standardized by each file's own statistics, which --json gives")
    elif processing.standardize:
        where = f"its attributes {' and '.join(FIGURE_ATTRIBUTES)}" if _has_small_figures(field) else "--json"
        how = "scaled to 0..1" if processing.standardize == "minmax" else "standardized"
        steps.append(f"{how}, by the statistics in {where}, which every part of a later split will share")
    if processing.classes is not None:
        steps.append("one-hot classes" if processing.one_hot else "the numbers of classes")
    if field.where is not None:
        steps.append(f"masked by {field.where.field.name!r}, which is written only if it or mask() is a field too")
    if processing.missing is not None:
        steps.append(f"missing values as {processing.missing!r}")
    return steps
