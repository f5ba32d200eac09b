"""The order of a draw: an endless series of sweeps, each of them shuffled."""

from __future__ import annotations

import bisect
from dataclasses import dataclass, field

import numpy as np

from tensorgen.order.mixing import MixedOrder
from tensorgen.order.order import BatchIndices, ComponentIndices, Order
from tensorgen.order.seeds import RngDomain, seed_for
from tensorgen.order.strata import Strata
from tensorgen.order.sweep_groups import SweepGroups


@dataclass(frozen=True, eq=False)
class SweepOrder(Order):
    """The order of a mixture's component that is drawn from its `count` samples. Its own epochs are sweeps."""

    strata: Strata = field(kw_only=True)
    #: For how many more samples than its own a run of windows has rows.
    overlap: int = 0
    #: How many ranks divide every sweep as they do an epoch, and so can have shuffle groups of their own.
    ranks: int = 1

    @property
    def share(self) -> range:
        """The positions of a whole sweep."""
        return range(self.strata.size(0))

    def rest_of_repeat(self, position: int) -> tuple[int, range]:
        sweep, start = self.strata.locate(position)
        return sweep, range(start, self.strata.size(sweep))

    def samples_between(self, epoch: int, start: int, stop: int) -> BatchIndices:
        spans, share_drawn = [], 0.0
        if self.blocks is None:
            draws = self._draw(epoch, 0, self.strata.size(epoch), start, stop)
        else:
            groups = self.shuffle_groups(epoch)
            positions = np.empty(stop - start, np.int64)
            for group in range(bisect.bisect_right(groups.bounds, start) - 1, bisect.bisect_left(groups.bounds, stop)):
                low, high = groups.bounds[group : group + 2]
                first, last = max(start, low), min(stop, high)
                span = slice(first - start, last - start)
                positions[span] = low + self._draw(epoch, group, high - low, first - low, last - low)
                spans.append((epoch, group, span))
                share_drawn = (last - low) / (high - low)
            draws = groups.draws(positions)
        samples, repeats = self.strata.samples(epoch, draws), self.strata.repeats(epoch, draws)
        return BatchIndices(samples, spans, share_drawn, repeats=repeats)

    def shuffle_groups(self, epoch: int) -> SweepGroups:
        def make() -> SweepGroups:
            assert self.blocks is not None
            source = seed_for(self.seed, RngDomain.BLOCKS, epoch) if self.shuffle else None
            limits = {"capacity": self.group_size, "overlap": self.overlap, "ranks": self.ranks}
            return SweepGroups(self.strata, epoch, self.blocks, source=source, **limits)

        return self._memoized(("shuffle groups", epoch), make)

    def group_after(self, epoch: int, group: int) -> tuple[int, int]:
        first_groups = self.shuffle_groups(epoch).first_groups
        rank = bisect.bisect_right(first_groups, group) - 1
        if group + 1 < first_groups[rank + 1]:
            return epoch, group + 1
        # Unshuffled, the next epoch has the same sweep, unless each sweep is all the samples.
        following = epoch + 1 if self.shuffle or len(self.share) == self.count else epoch
        return following, self.shuffle_groups(following).first_groups[rank]


@dataclass(frozen=True, eq=False)
class DrawOrder(MixedOrder):
    """The order of a mixture that is one draw. With nothing to interleave, its batches can be bundled."""

    joins_batches = True

    def samples_between(self, epoch: int, start: int, stop: int) -> BatchIndices:
        (sweeps,) = self.component_orders
        first = self.share.start + start + (epoch * self.count if self.shuffle else 0)
        indices = self._draws(sweeps, first, stop - start)
        component = ComponentIndices(0, None, sweeps, indices)
        return BatchIndices(indices.samples, [], components=(component,), repeats=indices.repeats)
