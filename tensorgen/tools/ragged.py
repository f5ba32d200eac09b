"""Samples that differ in shape: whether that is meant, and how many to read at a time."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np

from tensorgen.plan.job_spec import JobSpec
from tensorgen.samples.mixture import Mixture
from tensorgen.settings import Settings
from tensorgen.storage.base import FileVersion
from tensorgen.util.arrays import Shape

# An odd shape is taken for a mistake if it is one of a few, which between them have up to this share of the shards.
_FEW_SHAPES, _RARE = 3, 0.1


class ShapeCounts(NamedTuple):
    """The shapes of one dataset's samples, each with its number of shards."""

    shapes: Counter[Shape]
    by_row: bool

    @property
    def is_in_length_alone(self) -> bool:
        return not self.by_row and len({(len(shape), shape[1:]) for shape in self.shapes}) == 1

    @property
    def is_meant(self) -> bool:
        """Sequences and graphs have a length of their own, even where many of them share one."""
        total = self.shapes.total()
        odd = total - max(self.shapes.values())
        if 2 * odd > total or (2 * odd == total and not self.by_row):
            return True
        if len(set(map(len, self.shapes))) > 1:
            return False
        if len(self.shapes) > _FEW_SHAPES:
            return True
        return odd > _RARE * total and (
            self.is_in_length_alone or len(self.shapes) > 2 or (odd > 1 and not self.by_row)
        )

    def __str__(self) -> str:
        ranked = self.shapes.most_common()
        rest = f" and {len(ranked) - _FEW_SHAPES:,} more shapes" * (len(ranked) > _FEW_SHAPES)
        return ", ".join(f"{shape} in {count:,}" for shape, count in ranked[:_FEW_SHAPES]) + rest


def shape_counts(mixture: Mixture) -> dict[str, ShapeCounts]:
    """The datasets whose shards disagree on the shape of a sample."""
    found = {}
    for dataset in mixture.sample_sets[0].datasets:
        by_row = dataset.sample_slice.axis is not None
        shapes: Counter[Shape] = Counter()
        shard_counts = np.bincount(dataset.index.format_ids).tolist()
        for dataset_format, count in zip(dataset.index.formats, shard_counts, strict=False):
            if count and not dataset_format.fault:
                shapes[dataset_format.shape[by_row:]] += count
        if len(shapes) > 1:
            found[dataset.key.name()] = ShapeCounts(shapes, by_row)
    return found


def mistaken(found: dict[str, ShapeCounts]) -> set[str]:
    """Where the samples plainly differ in size, any dataset's length may go with that."""
    sized = any(each.is_meant for each in found.values())
    return {name for name, each in found.items() if not (each.is_meant or (sized and each.is_in_length_alone))}


def has_sequences(mixture: Mixture, leaf: int) -> bool:
    """Whether a leaf is made of HDF5's variable-length rows."""
    datasets = [dataset for each in mixture.sample_sets for dataset in each.datasets_of(each.fields[leaf])]
    return any(dataset.has_variable_length for dataset in datasets)


def sample_bytes(mixture: Mixture) -> int:
    """The length of a sequence is not known until it is read. It is never compressed, so its file's size bounds it."""
    size = max(JobSpec(mixture, Settings(1)).packing(64).size // 64, 1)
    if not any(has_sequences(mixture, leaf) for leaf in range(len(mixture.specs))):
        return size
    indexes = [index for sample_set in mixture.sample_sets for index in sample_set.indexes]
    sizes = {index.paths[file]: FileVersion(*index.versions[file]).size for index in indexes for file in index.files}
    stored = int(sum(sizes.values()))
    return size + stored // max(sum(len(sample_set.sample_index.locator) for sample_set in mixture.sample_sets), 1)
