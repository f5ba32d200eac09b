"""Copying batches out of shared memory, and concatenating them into one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.fields.shapes import padded
from tensorgen.util.arrays import Array
from tensorgen.util.tree import LeafPath, build, flatten, keyed_leaves, leaves_of


def copied(batch: Any) -> Any:
    """A copy of a batch outside shared memory, so that its slot can be used again."""
    leaves: list[Array] = []
    template = flatten(batch, leaves)
    return build(template, [leaf.copy() for leaf in leaves])


def concatenate(batches: Sequence[Any], padding: dict[LeafPath, Any]) -> Any:
    """Join batches into one. The leaves in `padding` are padded to the longest sample of all the batches."""
    template = flatten(batches[0], [])
    keys = [key for key, _ in keyed_leaves(batches[0])]
    joined = []
    for key, leaves in zip(keys, zip(*(leaves_of(template, batch) for batch in batches), strict=True), strict=True):
        shapes = {leaf.shape[1:] for leaf in leaves}
        if len(shapes) > 1 and (key not in padding or len(set(map(len, shapes))) > 1):
            raise ConfigError(
                f"The batches do not make one array, since their samples have shapes {sorted(shapes)[:3]}. "
                "Give that Field a shape, with None for an axis that is padded to the longest."
            )
        longest = [max(sizes) for sizes in zip(*shapes, strict=True)]
        arrays: list[Array] = [padded(leaf, longest, padding.get(key)) for leaf in leaves]
        joined.append(np.concatenate(arrays))
    return build(template, joined)
