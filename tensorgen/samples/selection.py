"""Some of a set's samples."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from tensorgen.faults import (
    Cause,
    Fault,
)
from tensorgen.samples.range_set import EMPTY_SET, RangeSet
from tensorgen.samples.sample_set import SampleSet
from tensorgen.util.arrays import Integers


@dataclass(frozen=True, eq=False)
class Selection:
    """Its members are counted from 0 in file order, which is what the order and the workers go by."""

    sample_set: SampleSet
    numbers: RangeSet
    #: The members in the order that the user gave them in, unless that is file order.
    arrangement: Integers | None = None
    #: Samples that are not members only because they lack an output, and so can still be predicted.
    unlabelled: RangeSet = EMPTY_SET
    #: The shards that were left out, by their keys, and the first single samples that were.
    left_out: Mapping[str, Fault] = field(default_factory=dict)
    excluded: tuple[Fault, ...] = ()
    #: Those of all these faults that are only of an output.
    unlabelled_faults: frozenset[Fault] = frozenset()

    def __len__(self) -> int:
        return len(self.numbers)

    @cached_property
    def starts(self) -> Integers:
        """The first member of each shard, and then their number."""
        return self.numbers.rank(self.sample_set.sample_index.locator.starts)

    @cached_property
    def shards(self) -> Integers:
        """The shards that have members."""
        return np.flatnonzero(np.diff(self.starts))

    def locate(self, members: Integers) -> tuple[Integers, Integers]:
        return self.sample_set.sample_index.locator.locate(self.numbers.at(members))

    def numbers_in_order(self) -> Integers:
        """The samples, in the user's order."""
        numbers = self.numbers.to_array()
        return numbers if self.arrangement is None else numbers[self.arrangement]

    def window_rows(self, firsts: Integers, counts: Integers) -> tuple[Integers, Integers, Integers]:
        """For runs of windows within a shard each: the shard, the first row that they take, and how many follow."""
        locator = self.sample_set.sample_index.locator
        (shards, lows), (_, highs) = self.locate(firsts), self.locate(firsts + counts - 1)
        lows, highs = (
            locator.inside(shards, rows + by) for rows, by in zip((lows, highs), locator.window_reach, strict=True)
        )
        return shards, lows, highs - lows + 1

    def of(self, numbers: Integers, unlabelled: RangeSet = EMPTY_SET) -> Selection:
        """These distinct samples of the same set instead, in this order."""
        if (numbers[1:] > numbers[:-1]).all():
            return replace(self, numbers=RangeSet.of(numbers), arrangement=None, unlabelled=unlabelled)
        runs = RangeSet.of(np.sort(numbers))
        return replace(self, numbers=runs, arrangement=runs.rank(numbers), unlabelled=unlabelled)

    def minus(self, others: RangeSet) -> Selection:
        if self.arrangement is None:
            return replace(self, numbers=self.numbers - others, unlabelled=self.unlabelled - others)
        numbers = self.numbers_in_order()
        return self.of(numbers[~others.contains(numbers)], self.unlabelled - others)

    def without_shards(self, keys: Collection[str], cause: Cause) -> Selection:
        """The same, with the shards or the files that have these keys left out too."""
        sample_index = self.sample_set.sample_index
        if not set(keys) - set(self.left_out):
            return self
        found: dict[int, str] = {}
        for shard, key in zip(self.shards.tolist(), np.array(sample_index.keys(), object)[self.shards], strict=True):
            for candidate in {key, sample_index.id_names.key(sample_index.shards.paths[shard], "")}.intersection(keys):
                found[shard] = candidate
        if len(found) in (0, len(self.shards)):
            return self
        faults = {key: Fault(sample_index.shards.paths[shard], None, None, cause) for shard, key in found.items()}
        return replace(self.minus(sample_index.samples_of(sorted(found))), left_out={**self.left_out, **faults})

    def in_file_order(self, *, unlabelled: bool = False) -> Selection:
        return replace(self, numbers=self.numbers | self.unlabelled if unlabelled else self.numbers, arrangement=None)
