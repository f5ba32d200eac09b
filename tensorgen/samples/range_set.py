"""A set of sample numbers as ascending runs, so that a billion in a row cost no more than one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tensorgen.util.arrays import Flags, Integers, ranges, starts_of


@dataclass(frozen=True, eq=False)
class RangeSet:
    """An immutable set of sample numbers, held as ascending runs of consecutive ones.

    A number's index is its position in the set, counted from 0 in ascending order. In a selection, `at` so turns
    selected indices into sample numbers, and `rank` turns them back.
    """

    #: The first number of each run.
    firsts: Integers
    #: How many of the numbers lie before each run, and then how many there are.
    run_offsets: Integers

    def __post_init__(self) -> None:
        self.firsts.flags.writeable = self.run_offsets.flags.writeable = False

    def __reduce__(self) -> tuple[Any, ...]:
        return RangeSet, (self.firsts, self.run_offsets)

    @classmethod
    def between(cls, lows: Any, highs: Any) -> RangeSet:
        """The set of the ranges from `lows` up to `highs`, which must ascend and not overlap."""
        lows, highs = np.asarray(lows, np.int64), np.asarray(highs, np.int64)
        lows, highs = lows[highs > lows], highs[highs > lows]
        # Ranges that touch are joined. A gap before a range opens a run, and closes the previous one.
        opens = np.ones(len(lows) + 1, bool)
        opens[1:-1] = lows[1:] != highs[:-1]
        return cls(lows[opens[:-1]], starts_of(highs[opens[1:]] - lows[opens[:-1]]))

    @classmethod
    def of(cls, ascending: Integers) -> RangeSet:
        return cls.between(ascending, ascending + 1)

    @classmethod
    def union(cls, sets: Sequence[RangeSet]) -> RangeSet:
        """The numbers that are in any of these sets."""
        firsts = np.concatenate([each.firsts for each in sets])
        by_first = np.argsort(firsts)
        ends = np.maximum.accumulate(np.concatenate([each.ends for each in sets])[by_first])
        return cls.between(np.maximum(firsts[by_first], np.append(0, ends)[:-1]), ends)

    def __len__(self) -> int:
        return self.run_offsets.item(-1)

    @property
    def ends(self) -> Integers:
        """One past the last number of each run."""
        return self.firsts + np.diff(self.run_offsets)

    @cached_property
    def _from_zero(self) -> bool:
        return len(self.firsts) == 1 and not self.firsts[0]

    def to_array(self) -> Integers:
        return ranges(self.firsts, np.diff(self.run_offsets))

    def at(self, indices: Integers) -> Integers:
        """The numbers at these indices."""
        if self._from_zero:
            return indices
        runs = self.run_offsets.searchsorted(indices, "right") - 1
        return self.firsts[runs] + indices - self.run_offsets[runs]

    def rank(self, numbers: Integers) -> Integers:
        """How many of the set's numbers lie below each of these. For one that is in the set, that is its index."""
        if not len(self):
            return np.zeros_like(numbers)
        runs = np.maximum(self.firsts.searchsorted(numbers, "right") - 1, 0)
        return np.clip(self.run_offsets[runs] + numbers - self.firsts[runs], 0, self.run_offsets[runs + 1])

    def contains(self, numbers: Integers) -> Flags:
        return np.asarray(self.rank(numbers + 1) > self.rank(numbers))

    def __sub__(self, other: RangeSet) -> RangeSet:
        return self._combined(other, np.greater)

    def __or__(self, other: RangeSet) -> RangeSet:
        return self._combined(other, np.logical_or)

    def __and__(self, other: RangeSet) -> RangeSet:
        return self._combined(other, np.logical_and)

    def _combined(self, other: RangeSet, rule: Any) -> RangeSet:
        """The set of the numbers for which `rule(in this set, in the other)` holds."""
        edges = np.unique(np.concatenate([self.firsts, self.ends, other.firsts, other.ends]))
        kept = rule(self.contains(edges[:-1]), other.contains(edges[:-1]))
        return RangeSet.between(edges[:-1][kept], edges[1:][kept])


EMPTY_SET = RangeSet.between([], [])
