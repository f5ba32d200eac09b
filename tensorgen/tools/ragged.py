"""Samples that differ in shape: telling whether that is intended, and estimating their size."""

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
_FEW_SHAPES = 3
_RARE_SHARE = 0.1


class ShapeCounts(NamedTuple):
    """The shapes of one dataset's samples, each with the number of shards that have it.

    `check` uses it to tell ragged data from a few faulty shards, and `check` and `repack` print it in their notes.
    """

    shapes: Counter[Shape]
    #: Whether a sample is some rows of the dataset, and not all of it. The shapes are then those of one row.
    by_row: bool

    @property
    def differ_only_in_length(self) -> bool:
        return not self.by_row and len({(len(shape), shape[1:]) for shape in self.shapes}) == 1

    @property
    def is_intended(self) -> bool:
        """Whether the shapes look meant to vary, as the lengths of sequences and graphs do even where many agree."""
        total = self.shapes.total()
        odd_count = total - max(self.shapes.values())
        has_no_usual_shape = 2 * odd_count > total or (2 * odd_count == total and not self.by_row)
        if has_no_usual_shape:
            return True
        ranks_differ = len(set(map(len, self.shapes))) > 1
        if ranks_differ:
            return False
        if len(self.shapes) > _FEW_SHAPES:
            return True
        if odd_count <= _RARE_SHARE * total:
            return False
        return self.differ_only_in_length or len(self.shapes) > 2 or (odd_count > 1 and not self.by_row)

    def __str__(self) -> str:
        ranked = self.shapes.most_common()
        text = ", ".join(f"{shape} in {count:,}" for shape, count in ranked[:_FEW_SHAPES])
        if len(ranked) > _FEW_SHAPES:
            text += f" and {len(ranked) - _FEW_SHAPES:,} more shapes"
        return text


def shape_counts(mixture: Mixture) -> dict[str, ShapeCounts]:
    """Return the shape counts of each dataset whose shards disagree on the shape of a sample, by its name."""
    varying = {}
    for dataset in mixture.sample_sets[0].datasets:
        by_row = dataset.sample_slice.axis is not None
        shapes: Counter[Shape] = Counter()
        shard_counts = np.bincount(dataset.index.format_ids).tolist()
        for dataset_format, count in zip(dataset.index.formats, shard_counts, strict=False):
            if count and not dataset_format.fault:
                sample_shape = dataset.sample_slice.split(dataset_format.shape)[1]
                shapes[sample_shape] += count
        if len(shapes) > 1:
            varying[dataset.key.name()] = ShapeCounts(shapes, by_row)
    return varying


def mistaken_datasets(varying: dict[str, ShapeCounts]) -> set[str]:
    """Return the names of the datasets whose shapes seem to vary by mistake.

    If one dataset shows that the samples are meant to differ in size, any other may differ in length with it.
    """
    sizes_vary = any(counts.is_intended for counts in varying.values())
    return {
        name
        for name, counts in varying.items()
        if not (counts.is_intended or (sizes_vary and counts.differ_only_in_length))
    }


def has_sequences(mixture: Mixture, leaf: int) -> bool:
    """Whether a leaf is made of HDF5's variable-length rows."""
    datasets = [
        dataset for sample_set in mixture.sample_sets for dataset in sample_set.datasets_of(sample_set.fields[leaf])
    ]
    return any(dataset.has_variable_length for dataset in datasets)


def sample_bytes(mixture: Mixture) -> int:
    """Estimate the bytes of one sample, from which the tools choose the sizes of batches and shards.

    The length of a variable-length row is not known until it is read. Such rows are never compressed, so the sizes of
    the files bound them.
    """
    batch_size = 64
    size = max(JobSpec(mixture, Settings(1)).packing(batch_size).size // batch_size, 1)
    if not any(has_sequences(mixture, leaf) for leaf in range(len(mixture.specs))):
        return size
    indexes = [index for sample_set in mixture.sample_sets for index in sample_set.indexes]
    file_sizes = {
        index.paths[file]: FileVersion(*index.versions[file]).size for index in indexes for file in index.files
    }
    sample_count = sum(len(sample_set.sample_index.locator) for sample_set in mixture.sample_sets)
    return size + int(sum(file_sizes.values())) // max(sample_count, 1)
