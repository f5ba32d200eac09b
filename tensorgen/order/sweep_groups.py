"""Dealing the draws of one sweep into shuffle groups, each of which fits in memory and is in proportion."""

from __future__ import annotations

import itertools

import numpy as np

from tensorgen.order.shuffle_groups import deal, even_cuts
from tensorgen.order.strata import Strata
from tensorgen.util.arrays import Integers, ranges, starts_of

# A block's draws are divided among shuffle groups if they are over so many times those of the average block, and also
# over one part in so many of a group's. The first bounds the added decoding to a third.
_HEAVY_BLOCK = 3
_GROUP_PARTS = 64


class SweepGroups:
    """The shuffle groups of one sweep. A block is in them only from its first drawn sample to its last.

    What is dealt is portions: a block's draws or, if it would outweigh the rest of its group, every n-th of them. So a
    rare class whose rows lie together is in every group, at the cost of decoding its few blocks for each.

    Args:
        blocks: The first selected index of each block, and then the number of samples.
        capacity: The most samples whose rows a group may hold, drawn or not.
        overlap: For how many more samples a run of windows needs room.
        ranks: How many ranks divide the sweep. No group lies in two of their shares.
        source: The seed of the dealing, or None to keep file order.
    """

    def __init__(
        self,
        strata: Strata,
        sweep: int,
        blocks: Integers,
        *,
        capacity: int,
        overlap: int,
        ranks: int,
        source: np.random.SeedSequence | None,
    ) -> None:
        size, before = strata.size(sweep), strata.draws_before(sweep, blocks)
        drawn_on = np.flatnonzero(np.diff(before))
        firsts, counts = before[drawn_on], np.diff(before)[drawn_on]
        self._run_starts = strata.samples(sweep, firsts)
        self._run_sizes = strata.samples(sweep, firsts + counts - 1) + 1 - self._run_starts
        room = np.minimum(self._run_sizes + overlap, np.diff(blocks)[drawn_on])

        steps = np.ones(len(counts), np.int64)
        groups = max(-(-int(room.sum()) // capacity), ranks)
        if source is not None and groups > 1:
            most = max(_HEAVY_BLOCK * size // len(counts), size // groups // _GROUP_PARTS)
            steps = np.where(counts > self._run_sizes, -(-counts // most), 1)
        runs, offsets = np.repeat(np.arange(len(steps)), steps), ranges(np.zeros_like(steps), steps)
        if source is not None:
            per_group = min(len(runs) * capacity // int(room[runs].sum()), len(runs) // ranks)
            dealt = deal(len(runs), per_group, source)
            runs, offsets = runs[dealt], offsets[dealt]
        edges = starts_of(-(-(counts[runs] - offsets) // steps[runs]))

        # A portion that two ranks' shares have is cut in two.
        shares = np.unique(np.arange(ranks + 1) * size // ranks)
        #: The position in the sweep at which each portion begins, and then the sweep's size.
        self._edges = np.union1d(edges, shares)
        whole = edges.searchsorted(self._edges[:-1], "right") - 1
        #: Each portion's run, the step between its draws, and the first of them.
        self._runs = runs[whole]
        self._steps = steps[self._runs]
        self._firsts = firsts[self._runs] + offsets[whole] + (self._edges[:-1] - edges[whole]) * self._steps

        cuts = [
            low + even_cuts(starts_of(room[self._runs[low:high]]), capacity)[:-1]
            for low, high in itertools.pairwise(self._edges.searchsorted(shares).tolist())
        ]
        self._cuts = np.append(np.concatenate(cuts), len(self._runs))
        #: The position in the sweep at which each group begins, and then the sweep's size.
        self.bounds: list[int] = self._edges[self._cuts].tolist()
        #: The first group of each rank that has any, and then the number of groups.
        self.first_groups: list[int] = starts_of(list(map(len, cuts))).tolist()

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def runs(self, group: int) -> tuple[Integers, Integers]:
        """The first sample and the length of what a group needs of each of its blocks, in file order."""
        runs = np.unique(self._runs[self._cuts[group] : self._cuts[group + 1]])
        return self._run_starts[runs], self._run_sizes[runs]

    def draws(self, positions: Integers) -> Integers:
        """The draws at these positions, with the portions end to end."""
        portions = self._edges.searchsorted(positions, "right") - 1
        return np.asarray(self._firsts[portions] + (positions - self._edges[portions]) * self._steps[portions])
