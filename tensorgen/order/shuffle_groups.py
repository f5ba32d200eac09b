"""Dealing an epoch's blocks to the ranks, and a rank's blocks into shuffle groups."""

from __future__ import annotations

import numpy as np

from tensorgen.order.seeds import random_u64
from tensorgen.util.arrays import Integers


def deal(count: int, per_group: int, source: np.random.SeedSequence) -> Integers:
    """An order of `count` blocks in which any `per_group` in a row come from all over the data.

    Files are often sorted by class, site or date. So the blocks are cut into that many strata of neighbours,
    from a random start, and dealt in rounds of one from each. No shuffle group is then unlucky.
    """
    strata = min(max(per_group, 1), count)
    random = random_u64(source, count + strata + 1)
    stratum = (np.arange(count) + int(random[-1]) % count) % count * strata // count
    by_stratum = np.lexsort((random[:count], stratum))
    sizes = np.bincount(stratum)
    round_of_block = np.empty(count, np.int64)
    round_of_block[by_stratum] = np.arange(count) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return np.lexsort((random[count:][stratum], round_of_block))


class ShuffleGroups:
    """One rank's share of an epoch, divided into the groups of blocks that are in the shuffle buffer together.

    The groups hold whole blocks, and are about even in size. `starts` has the first sample of each block, `order` lists
    the blocks, and the share is the positions `low` to `high` of their samples, end to end. `capacity` is the most
    samples in a group.
    """

    def __init__(self, starts: Integers, order: Integers, low: int, high: int, capacity: int) -> None:
        sizes = np.diff(starts)[order]
        ends = np.cumsum(sizes)
        first, last = np.clip(ends - sizes, low, high), np.clip(ends, low, high)
        in_share = last > first
        self._starts = (starts[order] + first - (ends - sizes))[in_share]
        self._sizes = (last - first)[in_share]
        edges = np.append(0, np.cumsum(self._sizes))
        self._cuts = even_cuts(edges, capacity)
        #: The position in the share at which each group begins, and then the share's size.
        self.bounds: list[int] = edges[self._cuts].tolist()

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def runs(self, group: int) -> tuple[Integers, Integers]:
        """The first sample and the length of each of a group's blocks, in file order."""
        blocks = slice(self._cuts[group], self._cuts[group + 1])
        order = np.argsort(self._starts[blocks])
        return self._starts[blocks][order], self._sizes[blocks][order]


def even_cuts(edges: Integers, capacity: int) -> Integers:
    """The block at which each group begins. A group exceeds `capacity` only if it is one block."""
    total = int(edges[-1])
    blocks = len(edges) - 1
    count = -(-total // capacity)
    while 0 < count < blocks:
        steps = np.arange(count + 1)
        cuts = np.unique(np.searchsorted(edges, steps * (total // count) + steps * (total % count) // count))
        if ((np.diff(edges[cuts]) <= capacity) | (np.diff(cuts) == 1)).all():
            return cuts
        count += 1 + count // 32
    # Nearly every block fills a group, so evenness is out of reach, and each takes what fits.
    starts = [0]
    while starts[-1] < blocks:
        fits = int(np.searchsorted(edges, edges[starts[-1]] + capacity, side="right")) - 1
        starts.append(max(fits, starts[-1] + 1))
    return np.array(starts, np.int64)
