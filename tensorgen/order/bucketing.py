"""The order under `bucket_by`: any other order, with its samples moved among neighbouring batches by their values."""

from __future__ import annotations

import bisect
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from tensorgen.order.order import BatchIndices, BlockGroups, ComponentIndices, Order
from tensorgen.order.rest_of_epoch import EarlierRun, RestOfEpoch, count_left, joined
from tensorgen.order.seeds import RngDomain, seed_for, uniform_for_each
from tensorgen.order.sort_groups import SortGroup
from tensorgen.util.arrays import Floats

# Padding falls in proportion to a sort group's batches. Where those are very large it has fewer, to be sorted quickly.
_MOST_BATCHES, _FEWEST_BATCHES = 256, 32
_MOST_SAMPLES = 1 << 20


@dataclass(frozen=True, eq=False)
class BucketedOrder(Order):
    """An order whose batches each have samples with similar values, and come in no order of those.

    It cuts a rank's share of the `unbucketed` order into sort groups, so the rank keeps its samples, its batches their
    sizes, and `drop_last` leaves out no more of one value than of another. What a seed gives here is part of the
    checkpoint format.
    """

    unbucketed: Order = field(kw_only=True)
    #: The value of each sample, by its number in the mixture.
    values: Floats = field(kw_only=True)
    #: The orders that have been made for any ranks. The first keeps the latest sort groups of all.
    by_rank: dict[int, BucketedOrder] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, unbucketed: Order, values: Floats) -> BucketedOrder:
        order = cls(**_settings_of(unbucketed), unbucketed=unbucketed, values=values)
        order.by_rank[order.rank] = order
        return order

    def for_rank(self, rank: int) -> Order:
        if rank not in self.by_rank:
            self.by_rank[rank] = replace(self, rank=rank, unbucketed=self.unbucketed.for_rank(rank))
        return self.by_rank[rank]

    @property
    def full_batches(self) -> int:
        return self.unbucketed.full_batches

    def padding_batch(self) -> BatchIndices:
        return self.unbucketed.padding_batch()

    def components(self, indices: BatchIndices) -> tuple[ComponentIndices, ...]:
        return self.unbucketed.components(indices)

    def shuffle_groups(self, epoch: int) -> BlockGroups:
        return self.unbucketed.shuffle_groups(epoch)

    def samples_between(self, epoch: int, start: int, stop: int) -> BatchIndices:
        keeper, starts = next(iter(self.by_rank.values())), self._starts
        parts = []
        for number in range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop)):
            low, high = starts[number : number + 2]
            if low < high:
                sort_group = keeper._memoized((self.rank, epoch, number), partial(self._sort_group, epoch, number))
                parts.append(sort_group.between(max(start, low) - low, min(stop, high) - low))
        return joined(parts)

    @cached_property
    def _first_batches(self) -> list[int]:
        """The first batch of each sort group, and then the number of batches."""
        most = min(max(_MOST_SAMPLES // self.batch_size, _FEWEST_BATCHES), _MOST_BATCHES)
        count = max(-(-len(self) // most), 1)
        return [len(self) * number // count for number in range(count + 1)]

    @cached_property
    def _starts(self) -> list[int]:
        """Where each sort group starts in the share, and then its size. The last is what `drop_last` leaves out."""
        return [*map(self.start_of, self._first_batches), len(self.share)]

    def _sort_group(self, epoch: int, number: int) -> SortGroup:
        low, high = self._starts[number : number + 2]
        first, stop = [*self._first_batches, len(self) + 1][number : number + 2]
        batches = np.arange(first, stop)
        edges = np.array([*map(self.start_of, range(first, stop)), high]) - low
        # The rank has no part in the quantiles, so that at each step all ranks have about as much work.
        key = (self.seed, RngDomain.BUCKETS, epoch) if self.shuffle else (0, RngDomain.BUCKETS, 0)
        quantiles = uniform_for_each(seed_for(*key, 0), [batches], 1)[:, 0]
        positions = self.share.start + np.arange(low, high)
        noise = uniform_for_each(seed_for(*key, 1), [positions], 1)[:, 0] if self.shuffle else None
        indices = self.unbucketed.samples_between(epoch, low, high)
        return SortGroup(indices, self.components(indices), self.values[indices.samples], edges, quantiles, noise)


@dataclass(frozen=True, eq=False)
class BucketedRest(RestOfEpoch):
    """The rest of a bucketed epoch, bucketed again for its own batches.

    Each run so moves the samples that it is dealt, and what it leaves is found from its own order, not the first run's.
    """

    @property
    def full_batches(self) -> int:
        return super().full_batches if self._original.full_batches else 0

    def components(self, indices: BatchIndices) -> tuple[ComponentIndices, ...]:
        return self._bucketed.components(indices)

    def samples_between(self, epoch: int, start: int, stop: int) -> BatchIndices:
        return self._bucketed.samples_between(epoch, start, stop)

    @cached_property
    def _bucketed(self) -> Order:
        order = self._original
        assert isinstance(order, BucketedOrder)
        later_sizes = [*(run[:2] for run in self.earlier[1:]), (self.batch_size, self.world_size)]
        for run, (batch_size, world_size) in zip(self.earlier, later_sizes, strict=True):
            whole = Order(self.count, run.batch_size, self.drop_last, world_size=run.world_size)
            own_run = run._replace(batch=run.batch - (len(whole) - len(order)))
            order = BucketedOrder.of(_Undelivered.of(order, own_run, batch_size, world_size), order.values)
        return order.for_rank(self.rank)


@dataclass(frozen=True, eq=False)
class _Undelivered(Order):
    """What one run has left of its order, as a whole epoch of just those samples."""

    previous: Order = field(kw_only=True)
    run: EarlierRun = field(kw_only=True)

    @classmethod
    def of(cls, previous: Order, run: EarlierRun, batch_size: int, world_size: int) -> _Undelivered:
        count = count_left(previous, [run])
        sizes: dict[str, Any] = {"count": count, "batch_size": batch_size, "rank": 0, "world_size": world_size}
        return cls(**_settings_of(previous) | sizes, previous=previous, run=run)

    def samples_between(self, epoch: int, start: int, stop: int) -> BatchIndices:
        return self._rest.samples_between(epoch, start, stop)

    def shuffle_groups(self, epoch: int) -> BlockGroups:
        return self._rest.shuffle_groups(epoch)

    @cached_property
    def _rest(self) -> Order:
        return RestOfEpoch.of(self.previous, [self.run], self.batch_size, self.rank, self.world_size)


def _settings_of(order: Order) -> dict[str, Any]:
    """The arguments that every kind of order has."""
    return {each.name: getattr(order, each.name) for each in fields(Order) if each.init}
