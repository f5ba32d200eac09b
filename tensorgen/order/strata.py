"""Which samples a draw takes: one from each stratum of neighbouring samples, a sweep through the data at a time.

A sweep's draws are numbered in file order, and each follows from its number alone. So a sweep takes no memory, and the
draws of any block are a range of numbers. What a seed gives here is part of the checkpoint format.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod

import numpy as np

from tensorgen.order.seeds import RngDomain, random_u64_at, seed_for
from tensorgen.util.arrays import Floats, Integers

# A stratum of the weights has 2 ** this many points.
_POINT_BITS = 30


class Strata(ABC):
    """A division of a selection into strata, and the endless series of sweeps that each take a sample from them."""

    @abstractmethod
    def size(self, sweep: int) -> int:
        """How many draws a sweep has."""

    @abstractmethod
    def locate(self, position: int) -> tuple[int, int]:
        """With all sweeps end to end: the one that has this position, and the position within it."""

    @abstractmethod
    def samples(self, sweep: int, draws: Integers) -> Integers:
        """The selected index that each of these draws takes. A later draw never takes a lower one."""

    @abstractmethod
    def repeats(self, sweep: int, draws: Integers) -> Integers:
        """For each draw, a number that differs from those of its sample's other draws in the same epoch."""

    @abstractmethod
    def _in_earlier_strata(self, sweep: int, samples: Integers) -> Integers:
        """How many draws come from the strata before the one in which each of these samples begins."""

    def draws_before(self, sweep: int, samples: Integers) -> Integers:
        """How many of a sweep's draws take a lower selected index than each of these."""
        undecided = np.minimum(self._in_earlier_strata(sweep, samples), self.size(sweep) - 1)
        return undecided + (self.samples(sweep, undecided) < samples)


class EvenStrata(Strata):
    """`count` samples in `strata` strata of even size, from which none is taken again until all have been.

    That takes a cycle of as many sweeps as a stratum has samples. Where some strata have one more, the cycle ends with
    a shorter sweep through just those.
    """

    def __init__(self, count: int, strata: int, seed: int) -> None:
        self._count, self._strata, self._seed = count, strata, seed
        self._whole_sweeps, self._larger = divmod(count, strata)
        self._cycle = self._whole_sweeps + bool(self._larger)
        self._steps = [_far_step(self._whole_sweeps), _far_step(self._whole_sweeps + 1)]

    def size(self, sweep: int) -> int:
        return self._larger if self._is_short(sweep) else self._strata

    def locate(self, position: int) -> tuple[int, int]:
        cycle, in_cycle = divmod(position, self._count)
        turn, in_sweep = divmod(in_cycle, self._strata)
        return cycle * self._cycle + turn, in_sweep

    def samples(self, sweep: int, draws: Integers) -> Integers:
        if self._strata == self._count:
            return draws
        cycle, turn = divmod(sweep, self._cycle)
        strata = ((draws + 1) * self._strata - 1) // self._larger if self._is_short(sweep) else draws
        larger_before = strata * self._larger // self._strata
        is_larger = (strata + 1) * self._larger // self._strata - larger_before
        sizes = self._whole_sweeps + is_larger
        # Each stratum begins at a random place, and moves on by a step that reaches every place once.
        words = random_u64_at(seed_for(self._seed, RngDomain.DRAW, cycle), strata)
        moved = np.array([turn * step % (self._whole_sweeps + more) for more, step in enumerate(self._steps)])
        places = ((words % sizes.astype(np.uint64)).astype(np.int64) + moved[is_larger]) % sizes
        return np.asarray(strata * self._whole_sweeps + larger_before + places)

    def repeats(self, sweep: int, draws: Integers) -> Integers:
        return np.full(len(draws), sweep // self._cycle)

    def _in_earlier_strata(self, sweep: int, samples: Integers) -> Integers:
        # The product can exceed 64 bits.
        strata: Integers = (((samples.astype(object) + 1) * self._strata - 1) // self._count).astype(np.int64)
        return strata * self._larger // self._strata if self._is_short(sweep) else strata

    def _is_short(self, sweep: int) -> bool:
        return sweep % self._cycle == self._whole_sweeps


class WeightedStrata(Strata):
    """The samples' weights, end to end, in `strata` strata of equal weight. A sweep takes a random point of each.

    So a sample comes as often as its weight says on average, and in any one sweep that is off by less than two.
    """

    def __init__(self, weights: Floats, strata: int, seed: int) -> None:
        self._strata, self._seed = strata, seed
        totals = np.cumsum(weights / weights.max())
        totals /= totals[-1]
        totals *= strata << _POINT_BITS
        #: The first point of each sample, and then the number of points.
        self._edges = np.zeros(len(weights) + 1, np.int64)
        self._edges[1:] = totals

    def size(self, sweep: int) -> int:
        return self._strata

    def locate(self, position: int) -> tuple[int, int]:
        return divmod(position, self._strata)

    def samples(self, sweep: int, draws: Integers) -> Integers:
        words = random_u64_at(seed_for(self._seed, RngDomain.DRAW, sweep), draws)
        points = (draws << _POINT_BITS) + (words >> np.uint64(64 - _POINT_BITS)).astype(np.int64)
        return np.asarray(self._edges.searchsorted(points, "right") - 1)

    def repeats(self, sweep: int, draws: Integers) -> Integers:
        return draws

    def _in_earlier_strata(self, sweep: int, samples: Integers) -> Integers:
        return self._edges[samples] >> _POINT_BITS


def _far_step(size: int) -> int:
    """A step that reaches each of `size` places in a ring once. At the golden section, it lands far from the last."""
    step = size * 618_034 // 1_000_000
    while math.gcd(step, size) != 1:
        step += 1
    return step
