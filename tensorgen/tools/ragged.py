"""Samples that differ in shape: whether that is meant, and how many to read at a time."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from typing import NamedTuple

import numpy as np

from tensorgen.plan.job_spec import JobSpec
from tensorgen.samples.mixture import Mixture
from tensorgen.samples.value_sources import Hdf5Source
from tensorgen.settings import Settings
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
    """For plain datasets, those whose shards disagree on the shape of a sample."""
    sample_set, found = mixture.sample_sets[0], {}
    for source in (sample_set.sources[number] for number in sample_set.used_sources):
        if isinstance(source, Hdf5Source):
            dataset_index, by_row = source.dataset.index, source.dataset.sample_slice.axis is not None
            shapes: Counter[Shape] = Counter()
            for dataset_format, count in zip(
                dataset_index.formats, np.bincount(dataset_index.format_ids).tolist(), strict=False
            ):
                if count and not dataset_format.fault:
                    shapes[dataset_format.shape[by_row:]] += count
            if len(shapes) > 1:
                found[source.name] = ShapeCounts(shapes, by_row)
    return found


def mistaken(found: dict[str, ShapeCounts]) -> set[str]:
    """Where the samples plainly differ in size, any dataset's length may go with that."""
    sized = any(each.is_meant for each in found.values())
    return {name for name, each in found.items() if not (each.is_meant or (sized and each.is_in_length_alone))}


def has_sequences(mixture: Mixture, leaf: int) -> bool:
    """Whether a leaf is made of HDF5's variable-length rows."""
    sources = [
        sample_set.sources[number]
        for sample_set in mixture.sample_sets
        for number, _ in sample_set.fields[leaf].source_refs
    ]
    return any(each.variable_length for o in sources if isinstance(o, Hdf5Source) for each in o.dataset.index.formats)


def sample_bytes(mixture: Mixture) -> int:
    """The length of a sequence is not known until it is read. It is never compressed, so its file's size bounds it."""
    size = max(JobSpec(mixture, Settings(1)).packing(64).size // 64, 1)
    if not any(has_sequences(mixture, leaf) for leaf in range(len(mixture.specs))):
        return size
    stored = 0
    for path in {path for sample_set in mixture.sample_sets for index in sample_set.indexes for path in index.paths}:
        with contextlib.suppress(OSError):
            stored += os.path.getsize(path)
    return size + stored // max(sum(len(sample_set.sample_index.locator) for sample_set in mixture.sample_sets), 1)
