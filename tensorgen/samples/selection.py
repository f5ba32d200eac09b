"""A choice among the samples of a sample set."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from tensorgen.faults import Cause, Fault
from tensorgen.samples.draw import Draw
from tensorgen.samples.range_set import EMPTY_SET, RangeSet
from tensorgen.samples.sample_set import SampleSet
from tensorgen.util.arrays import Flags, Integers, pieces_of


@dataclass(frozen=True, eq=False)
class Selection:
    """Some of a `SampleSet`'s samples, such as one subset of a split, with a record of what was left out.

    Its samples are counted from 0 in file order. The order and the workers go by these selected indices, and not by
    sample numbers.
    """

    sample_set: SampleSet
    #: The sample numbers that are selected.
    numbers: RangeSet
    #: The selected indices in the order that the user gave them in, unless that is file order.
    arrangement: Integers | None = None
    #: Samples that are left out only because they lack an output, and so can still be predicted.
    unlabelled: RangeSet = EMPTY_SET
    #: The shards that were left out, by their keys, and the first single samples that were.
    left_out: Mapping[str, Fault] = field(default_factory=dict)
    excluded: tuple[Fault, ...] = ()
    #: The faults in `left_out` and `excluded` that concern only an output.
    unlabelled_faults: frozenset[Fault] = frozenset()
    #: How a mixture with `counts` draws from it, if it comes from `Samples.draw`.
    draw: Draw | None = None

    def __len__(self) -> int:
        return len(self.numbers)

    @cached_property
    def starts(self) -> Integers:
        """The first selected index of each shard, and then the number of samples."""
        return self.numbers.rank(self.sample_set.sample_index.locator.starts)

    @cached_property
    def shards(self) -> Integers:
        """The shards that have a selected sample."""
        return np.flatnonzero(np.diff(self.starts))

    @cached_property
    def shards_read(self) -> Integers:
        """The shards that a selected sample takes rows from."""
        return np.flatnonzero(self.sample_set.sample_index.shards_read_by(self.numbers))

    @cached_property
    def places(self) -> Integers | None:
        """For each selected index, its place in the user's order, unless that is file order."""
        return None if self.arrangement is None else np.argsort(self.arrangement)

    def locate(self, selected_indices: Integers) -> tuple[Integers, Integers]:
        """The shard and the row of each of these samples."""
        return self.sample_set.sample_index.locator.locate(self.numbers.at(selected_indices))

    def numbers_in_order(self) -> Integers:
        """The sample numbers, in the user's order."""
        numbers = self.numbers.to_array()
        return numbers if self.arrangement is None else numbers[self.arrangement]

    def window_rows(self, firsts: Integers, counts: Integers) -> tuple[Integers, Integers, Integers]:
        """The rows that runs of windows cover: for each run its shard, its first row and its number of rows.

        A run is `counts` samples from the selected index `firsts` on, which must all belong to one shard. In a series
        that crosses files, its rows may begin before that shard's and end after them.
        """
        locator = self.sample_set.sample_index.locator
        shards, first_starts = self.locate(firsts)
        _, last_starts = self.locate(firsts + counts - 1)
        lowest_offset, highest_offset = locator.window_reach
        lows = locator.window_rows(shards, first_starts, lowest_offset)
        highs = locator.window_rows(shards, last_starts, highest_offset)
        if locator.windows is not None and locator.windows.axis:
            # With the few rows that the stride leaves over, whole episodes are one box, whose chunks are decoded once.
            _, ends = locator.episode_ends(shards, last_starts)
            highs = np.where(ends - highs < locator.windows.stride, ends, highs)
        return shards, lows, highs - lows + 1

    def with_numbers(self, numbers: Integers, unlabelled: RangeSet = EMPTY_SET) -> Selection:
        """A copy that selects these distinct sample numbers instead, in this order."""
        if (numbers[1:] > numbers[:-1]).all():
            return replace(self, numbers=RangeSet.of(numbers), arrangement=None, unlabelled=unlabelled)
        runs = RangeSet.of(np.sort(numbers))
        return replace(self, numbers=runs, arrangement=runs.rank(numbers), unlabelled=unlabelled)

    def where(self, is_kept: Flags) -> Selection:
        """A copy with the samples that have a flag, in the same order. The flags are in file order."""
        if self.arrangement is not None:
            return self.with_numbers(self.numbers.at(self.arrangement[is_kept[self.arrangement]]))
        pieces = (self.numbers.at(piece.start + np.flatnonzero(is_kept[piece])) for piece in pieces_of(len(is_kept)))
        return replace(self, numbers=RangeSet.joined(pieces), unlabelled=EMPTY_SET)

    def with_unlabelled(self) -> Selection:
        """A copy that selects the unlabelled samples too. In an order of the user's, they come last."""
        if self.arrangement is None or not len(self.unlabelled):
            return replace(self, numbers=self.numbers | self.unlabelled)
        return self.with_numbers(np.append(self.numbers_in_order(), self.unlabelled.to_array()), self.unlabelled)

    def minus(self, others: RangeSet) -> Selection:
        """A copy without these sample numbers."""
        if self.arrangement is None:
            return replace(self, numbers=self.numbers - others, unlabelled=self.unlabelled - others)
        numbers = self.numbers_in_order()
        return self.with_numbers(numbers[~others.contains(numbers)], self.unlabelled - others)

    def without_shards(self, keys: Collection[str], cause: Cause) -> Selection:
        """A copy that also leaves out the shards or the files with these keys, unless none would remain."""
        sample_index = self.sample_set.sample_index
        if not set(keys) - set(self.left_out):
            return self
        key_of_shard: dict[int, str] = {}
        for shard, key in zip(self.shards.tolist(), np.array(sample_index.keys(), object)[self.shards], strict=True):
            for candidate in {key, sample_index.id_names.key(sample_index.shards.paths[shard], "")}.intersection(keys):
                key_of_shard[shard] = candidate
        if len(key_of_shard) in (0, len(self.shards)):
            return self
        faults = {
            key: Fault(sample_index.shards.paths[shard], None, None, cause) for shard, key in key_of_shard.items()
        }
        return replace(
            self.minus(sample_index.samples_reading(sorted(key_of_shard))), left_out={**self.left_out, **faults}
        )

    def in_file_order(self, *, unlabelled: bool = False) -> Selection:
        """A copy without the user's order. With `unlabelled`, it selects the unlabelled samples too."""
        return replace(self, numbers=self.numbers | self.unlabelled if unlabelled else self.numbers, arrangement=None)
