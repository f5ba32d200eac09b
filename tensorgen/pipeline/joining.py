"""Copying batches out of shared memory, and concatenating them into one."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.fields.shapes import padded
from tensorgen.util.arrays import Array
from tensorgen.util.tree import LeafPath, build, flatten, keyed_leaves, leaf_path_text, leaves_of, mapped

logger = logging.getLogger("tensorgen")


def copied(batch: Any) -> Any:
    """A copy of a batch outside shared memory, so that its slot can be used again."""
    return mapped(np.ndarray.copy, batch)


def require_row_a_sample(batches: Sequence[Any], sizes: Sequence[int]) -> None:
    """Raise unless the batches that a `collate_fn` has made can be joined as stacked ones are."""
    first = dict(keyed_leaves(batches[0]))
    for batch, size in zip(batches, sizes, strict=True):
        shapes = {key: leaf.shape for key, leaf in keyed_leaves(batch)}
        for key in first | shapes:
            if key not in first or shapes.get(key) != (size, *first[key].shape[1:]):
                raise ConfigError(
                    f"arrays() cannot join what collate_fn has made of {len(batches):,} batches: "
                    f"{leaf_path_text(key)} does not have a row of one shape for each sample. Iterate over "
                    f"with_ids(), or have one call collate all the samples, with batch_size={sum(sizes)}."
                )


def warn_of_numbering(batches: Sequence[Any], sizes: Sequence[int], function: str) -> None:
    """Warn of an array that counts from 0 in each batch, as the index of a graph's nodes does. Joined, it is wrong."""
    template = flatten(batches[0], [])
    by_leaf = zip(*(leaves_of(template, batch) for batch in batches), strict=True)
    for (key, _), leaves in zip(keyed_leaves(batches[0]), by_leaf, strict=True):
        if leaves[0].dtype.kind in "iu" and leaves[0].any() and sizes[0] > 1 and all(map(_is_numbering, leaves, sizes)):
            logger.warning(
                "%s counts from 0 in each batch, as if %s had numbered something there. arrays() joins "
                "%d batches, so its numbers now repeat. Iterate over the loader, or give it a batch_size that holds "
                "all the samples.",
                leaf_path_text(key),
                function,
                len(batches),
            )
            return


def _is_numbering(leaf: Array, sample_count: int) -> bool:
    """Whether the values begin at 0, and have other rows than the samples, or number those, or are their offsets."""
    if leaf.size and leaf.min() != 0:
        return False
    if len(leaf) != sample_count:
        return True
    is_permutation = np.array_equal(np.sort(leaf, axis=None), np.arange(sample_count))
    return leaf.ndim == 1 and (is_permutation or bool((leaf[1:] > leaf[:-1]).all()))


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
