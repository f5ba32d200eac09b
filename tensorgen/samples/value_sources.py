"""The three kinds of thing that a sample's values are read from."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tensorgen.fields.array_spec import ArraySpec, PartialShape
from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.samples.locator import SampleLocator
from tensorgen.samples.range_set import RangeSet
from tensorgen.util.arrays import Array, Flags, Integers


@dataclass(frozen=True, eq=False)
class Hdf5Source:
    """A dataset or an attribute."""

    dataset: ShardedDataset
    #: The number of its index: 0 for the samples' own files, and others for paired ones.
    index_number: int
    #: The shape of a row.
    row_shape: PartialShape | None
    #: In windows, the rows that it takes: one number, or an array of them.
    offsets: Integers | None

    @property
    def name(self) -> str:
        return self.dataset.key.name()

    @property
    def spec(self) -> ArraySpec:
        lead = () if self.offsets is None else self.offsets.shape
        return ArraySpec(None if self.row_shape is None else lead + self.row_shape, self.dataset.dtype)

    @property
    def dense(self) -> bool:
        return self.dataset.shape is not None

    @property
    def sample_bytes(self) -> int:
        return self.dataset.row_bytes * (1 if self.offsets is None else self.offsets.size)

    def rows(self, locator: SampleLocator, shards: Integers, rows: Integers) -> Integers:
        """What the reader is asked for, for the samples at these rows."""
        if self.offsets is not None:
            return locator.inside(shards, np.add.outer(rows, self.offsets))
        if self.dataset.sample_slice.patch:
            return locator.corners(shards, rows)
        return (
            rows if self.dataset.sample_slice.axis is not None or locator.one_sample_per_shard else np.zeros_like(rows)
        )


@dataclass(frozen=True, eq=False)
class TableSource:
    """Values that are known beforehand, from a table or from the files' names."""

    name: str
    #: The last entry stands for every sample that has none.
    values: Array
    absent: Flags
    #: The entry of each shard or, if there is `among`, of each of those samples.
    entries: Integers
    among: RangeSet | None = None

    dense = True

    @classmethod
    def of(cls, name: str, values: Array, absent: Flags, entries: Integers, among: RangeSet | None) -> TableSource:
        """An entry of -1 is none."""
        arrays = np.concatenate([values, np.zeros((1, *values.shape[1:]), values.dtype)]), np.append(absent, True)
        for array in *arrays, entries:
            array.flags.writeable = False
        return cls(name, *arrays, entries, among)

    @property
    def spec(self) -> ArraySpec:
        return ArraySpec(self.values.shape[1:], self.values.dtype)

    @property
    def sample_bytes(self) -> int:
        return int(self.values[:1].nbytes)

    def find(self, numbers: Integers, shards: Integers) -> Integers:
        if self.among is None:
            return self.entries[shards]
        return np.where(self.among.contains(numbers), self.entries.take(self.among.rank(numbers), mode="clip"), -1)

    def samples_without_value(self, locator: SampleLocator) -> RangeSet:
        """The samples that have no value."""
        places = np.flatnonzero(self.absent[self.entries])
        if self.among is None:
            return RangeSet.between(locator.starts[places], locator.starts[places + 1])
        return RangeSet.of(self.among.at(places))


@dataclass(frozen=True, eq=False)
class FunctionSource:
    """A function of the user's. Only if it may be cached is its result fitted to a form as it comes."""

    name: str
    function: Callable[..., Any]
    #: Whether it takes the sample's index as well as its group.
    indexed: bool
    spec: ArraySpec
    pad: Any = None

    @property
    def dense(self) -> bool:
        return self.spec.fixed

    @property
    def sample_bytes(self) -> int:
        shape, dtype = self.spec.whole_shape, self.spec.dtype
        return 0 if shape is None or dtype is None else math.prod(shape) * dtype.itemsize


ValueSource: TypeAlias = Hdf5Source | TableSource | FunctionSource
