"""The rest of an epoch that is resumed with another `world_size` or `batch_size`, dealt anew to the ranks.

The ranks with which an epoch began, its original ranks, each take a range of its positions, which fixes the sample at
every position. What they have not yet delivered is therefore a few ranges. Those are laid end to end and cut into new
shares, each time that the epoch is resumed with other sizes.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.order.order import BatchIndices, ComponentIndices, Order
from tensorgen.util.arrays import Integers


class EarlierRun(NamedTuple):
    """A run that delivered part of an epoch, and was then resumed with other sizes."""

    batch_size: int
    world_size: int
    #: The batch at which it stopped.
    batch: int


class _PositionRanges:
    """Ranges of an epoch's positions, end to end."""

    def __init__(self, ranges: Sequence[range]) -> None:
        self.ranges = [each for each in ranges if each]
        self._starts = [0, *itertools.accumulate(map(len, self.ranges))]

    def __len__(self) -> int:
        return self._starts[-1]

    def between(self, start: int, stop: int) -> Iterator[tuple[int, range]]:
        """The number of each range that has any of these places, and the part of it that they are."""
        while start < stop:
            number = bisect.bisect_right(self._starts, start) - 1
            part = self.ranges[number][start - self._starts[number] : stop - self._starts[number]]
            yield number, part
            start += len(part)


def _positions_left(count: int, earlier: Sequence[EarlierRun], *, drop_last: bool) -> _PositionRanges:
    """The positions that no rank of the earlier runs delivered. No range of them spans two original ranks' shares."""
    left = _PositionRanges([range(count)])
    for batch_size, world_size, batch in earlier:
        whole, dealt = (Order(total, batch_size, drop_last, world_size=world_size) for total in (count, len(left)))
        delivered = batch - (len(whole) - len(dealt))
        if not 0 <= delivered < len(dealt):
            raise ConfigError(f"The state is damaged: its epoch has no batch {batch} at batch_size={batch_size}.")
        ranks = (replace(dealt, rank=rank) for rank in range(world_size))
        undelivered = (rank.share[rank.start_of(delivered) :] for rank in ranks)
        left = _PositionRanges([part for share in undelivered for _, part in left.between(share.start, share.stop)])
    return left


def count_left(whole: Order, earlier: Sequence[EarlierRun]) -> int:
    """How many of a `whole` epoch's samples the earlier runs have left."""
    return len(_positions_left(whole.count, earlier, drop_last=whole.drop_last))


def first_batch_of_rest(whole: Order, earlier: Sequence[EarlierRun]) -> int:
    """The number of the rest's first batch. Its batches are numbered so that they end where a `whole` epoch's do."""
    left = count_left(whole, earlier)
    return len(whole) - len(Order(left, whole.batch_size, whole.drop_last, world_size=whole.world_size))


class _GroupsOfRest(NamedTuple):
    """The shuffle groups that one rank draws on in the rest of an epoch, each by its original order and number."""

    epoch: int
    groups: list[tuple[Order, int]]

    def __len__(self) -> int:
        return len(self.groups)

    def runs(self, group: int) -> tuple[Integers, Integers]:
        order, number = self.groups[group]
        return order.shuffle_groups(self.epoch).runs(number)


@dataclass(frozen=True, eq=False)
class RestOfEpoch(Order):
    """The order in which one rank takes its share of what earlier runs have left of an epoch.

    It has only the last batches of an epoch, from `first_batch` on. The samples keep the order and the shuffle groups
    that they had, so only a group that two ranks now share is decoded twice.
    """

    #: The order with which the epoch began, for any of its ranks.
    original: Order | None = None
    earlier: tuple[EarlierRun, ...] = ()

    has_next_epoch = False

    @classmethod
    def of(cls, original: Order, earlier: Sequence[EarlierRun], batch_size: int, rank: int, world_size: int) -> Order:
        kept = {name: getattr(original, name) for name in ("drop_last", "shuffle", "seed", "blocks", "group_size")}
        return cls(
            original.count,
            batch_size,
            rank=rank,
            world_size=world_size,
            original=original,
            earlier=tuple(earlier),
            **kept,
        )

    @property
    def first_batch(self) -> int:
        return len(self) - len(self._dealt)

    @property
    def full_batches(self) -> int:
        return self.first_batch + self._dealt.full_batches if self._original.joins_batches else 0

    def batch(self, epoch: int, index: int, count: int = 1) -> BatchIndices:
        index -= self.first_batch
        if index < 0:
            raise ConfigError(f"The rest of this epoch begins with batch {self.first_batch}.")
        if index >= len(self._dealt.share):
            return self._original.padding_batch()
        return self.samples_between(epoch, self._dealt.start_of(index), self._dealt.start_of(index + count))

    def size_of(self, index: int) -> int:
        return self._dealt.size_of(max(index - self.first_batch, 0))

    def samples_between(self, epoch: int, start: int, stop: int) -> BatchIndices:
        parts = []
        for number, positions in self._share.between(start, stop):
            order = self._original_orders[number]
            low = order.share.start
            indices = order.samples_between(epoch, positions.start - low, positions.stop - low)
            if indices.group_spans:
                shift = self._groups(epoch)[1][number]
                spans = [(epoch, group + shift, span) for _, group, span in indices.group_spans]
                indices = indices._replace(group_spans=spans)
            parts.append(indices)
        return joined(parts)

    def shuffle_groups(self, epoch: int) -> _GroupsOfRest:
        return self._groups(epoch)[0]

    @property
    def _original(self) -> Order:
        assert self.original is not None
        return self.original

    @cached_property
    def _left(self) -> _PositionRanges:
        return _positions_left(self.count, self.earlier, drop_last=self.drop_last)

    @cached_property
    def _dealt(self) -> Order:
        """An order of as many samples as are left, which says how those fall into shares and batches."""
        return Order(len(self._left), self.batch_size, self.drop_last, rank=self.rank, world_size=self.world_size)

    @cached_property
    def _share(self) -> _PositionRanges:
        return _PositionRanges(
            [part for _, part in self._left.between(self._dealt.share.start, self._dealt.share.stop)]
        )

    @cached_property
    def _original_orders(self) -> list[Order]:
        """For each range of its share, the order of the rank that had it when the epoch began."""
        world_size = self._original.world_size
        ranks = (((positions.start + 1) * world_size - 1) // self.count for positions in self._share.ranges)
        return [self._original.for_rank(rank) for rank in ranks]

    def _groups(self, epoch: int) -> tuple[_GroupsOfRest, list[int]]:
        """Its shuffle groups and, for each range of its share, what to add to its groups' original numbers."""

        def make() -> tuple[_GroupsOfRest, list[int]]:
            groups: list[tuple[Order, int]] = []
            shifts = []
            for order, positions in zip(self._original_orders, self._share.ranges, strict=True):
                ends = (position - order.share.start for position in (positions[0], positions[-1]))
                first, last = (order.samples_between(epoch, end, end + 1).group_spans[0][1] for end in ends)
                shifts.append(len(groups) - first)
                groups += [(order, number) for number in range(first, last + 1)]
            return _GroupsOfRest(epoch, groups), shifts

        return self._memoized(("shuffle groups", epoch), make)


def joined(parts: list[BatchIndices]) -> BatchIndices:
    """The samples of several parts of a batch, in turn."""
    if len(parts) == 1:
        return parts[0]
    spans = []
    by_component: dict[int, list[ComponentIndices]] = {}
    start = 0
    for part in parts:
        spans += [(epoch, group, slice(s.start + start, s.stop + start)) for epoch, group, s in part.group_spans]
        for each in part.components:
            rows = np.arange(len(part.samples)) if each.batch_rows is None else each.batch_rows
            by_component.setdefault(each.component, []).append(each._replace(batch_rows=rows + start))
        start += len(part.samples)
    components = tuple(
        same[0]._replace(
            batch_rows=np.concatenate([each.batch_rows for each in same if each.batch_rows is not None]),
            indices=joined([each.indices for each in same]),
        )
        for _, same in sorted(by_component.items())
    )
    repeats = [part.repeats for part in parts if part.repeats is not None]
    return BatchIndices(
        np.concatenate([part.samples for part in parts]),
        spans,
        parts[-1].group_share_drawn,
        components=components,
        repeats=np.concatenate(repeats) if repeats else None,
    )
