"""A set of sample numbers as ascending runs, so that a billion in a row cost no more than one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tensorgen.util.arrays import Flags, Integers, pieces_of, ranges, starts_of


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
        return cls.joined(ascending[piece] for piece in pieces_of(len(ascending)))

    @classmethod
    def joined(cls, pieces: Iterable[Integers]) -> RangeSet:
        """The set of ascending numbers that come a piece at a time."""
        return cls._concatenated(cls.between(piece, piece + 1) for piece in pieces)

    @classmethod
    def _concatenated(cls, sets: Iterable[RangeSet]) -> RangeSet:
        """The union of sets that each lie above the one before."""
        firsts, offsets, count, end = [np.empty(0, np.int64)], [], 0, -1
        for each in filter(len, sets):
            new_runs = slice(int(each.firsts[0] == end), len(each.firsts))
            firsts.append(each.firsts[new_runs])
            offsets.append(each.run_offsets[new_runs] + count)
            count, end = count + len(each), each.ends.item(-1)
        all_firsts = np.concatenate(firsts)
        firsts.clear()
        return cls(all_firsts, np.concatenate([*offsets, np.array([count], np.int64)]))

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

    def ranks_in(self, superset: RangeSet) -> RangeSet:
        """The indices that these numbers have in a set that holds them all."""
        if superset._from_zero:
            return self
        lows, offsets = self.firsts, self.run_offsets
        runs = ((lows[piece], offsets[1:][piece] - offsets[piece]) for piece in pieces_of(len(lows)))
        return self._concatenated(self.between(superset.rank(low), superset.rank(low + size)) for low, size in runs)

    def contains(self, numbers: Integers) -> Flags:
        return np.asarray(self.rank(numbers + 1) > self.rank(numbers))

    def __sub__(self, other: RangeSet) -> RangeSet:
        return self._combined(other, np.greater) if len(other) else self

    def __or__(self, other: RangeSet) -> RangeSet:
        return self._combined(other, np.logical_or) if len(other) else self

    def __and__(self, other: RangeSet) -> RangeSet:
        return self._combined(other, np.logical_and)

    def _combined(self, other: RangeSet, rule: Any) -> RangeSet:
        """The set of the numbers for which `rule(in this set, in the other)` holds."""
        edges = np.unique(np.concatenate([self.firsts, self.ends, other.firsts, other.ends]))
        kept = rule(self.contains(edges[:-1]), other.contains(edges[:-1]))
        return RangeSet.between(edges[:-1][kept], edges[1:][kept])


EMPTY_SET = RangeSet.between([], [])
