"""The samples of any batch of any epoch, found without replaying those before it."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np

from tensorgen.order.permutation import Permutation
from tensorgen.order.seeds import RngDomain, seed_for
from tensorgen.order.shuffle_groups import ShuffleGroups, deal
from tensorgen.util.arrays import Integers

T = TypeVar("T")

_MEMO_SIZE = 8


class Position(NamedTuple):
    """A batch of an epoch, both counted from 0."""

    epoch: int
    batch: int

    def plus(self, batches: int, per_epoch: int) -> Position:
        """The position that many batches later, in epochs of `per_epoch` batches."""
        epochs, batch = divmod(self.batch + batches, per_epoch)
        return Position(self.epoch + epochs, batch)


class BatchIndices(NamedTuple):
    """The samples of one batch, as an `Order` gives them, with what the prefetcher needs to find their blocks."""

    #: Selected indices. In a mixture, they run through all the components, end to end.
    samples: Integers
    #: The epoch and the shuffle group that each slice of `samples` comes from. Empty if there are no shuffle groups.
    group_spans: list[tuple[int, int, slice]]
    #: The share of the last of those shuffle groups that has been drawn, with this batch.
    group_share_drawn: float = 0.0
    #: Whether its one sample also belongs to another batch, because this rank had too few.
    padding: bool = False
    #: In a mixture, the `ComponentIndices` of each component that gives any samples.
    components: tuple[Any, ...] = ()
    #: In a mixture, for each sample how often its component had been used up before.
    repeats: Integers | None = None


class ComponentIndices(NamedTuple):
    """The samples that one component of a mixture gives to a batch."""

    component: int
    #: Where they go in the batch. None if they are all of it.
    batch_rows: Integers | None
    #: The component's own order, and the samples as that numbers them.
    order: Order
    indices: BatchIndices


class BlockGroups(Protocol):
    """The shuffle groups of one rank's epoch, as the prefetchers need them."""

    def __len__(self) -> int: ...

    def runs(self, group: int) -> tuple[Integers, Integers]:
        """The first sample and the length of each of a group's blocks, in file order."""


@dataclass(frozen=True, eq=False)
class Order:
    """The order in which one rank takes `count` samples in each epoch, and how they fall into batches.

    It is part of a loader's plan, and the trainer asks it for the samples of each batch. Every answer follows from the
    settings alone, so resuming replays nothing. What a seed gives here is part of the checkpoint format.
    """

    count: int
    batch_size: int
    drop_last: bool = False
    shuffle: bool = False
    seed: int = 0
    rank: int = 0
    world_size: int = 1
    #: The starts of the blocks that are drawn on together, or None for a full permutation.
    blocks: Integers | None = None
    #: The most samples in a shuffle group.
    group_size: int = 1
    #: With no shuffle and no blocks, the samples in another order than their own.
    arrangement: Integers | None = None
    _memo: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    #: Whether the batches of one epoch lead on to those of the next, so that prefetching may too.
    has_next_epoch: ClassVar[bool] = True
    #: Whether the samples of consecutive batches are those of one longer batch.
    joins_batches: ClassVar[bool] = True

    def __len__(self) -> int:
        """Batches in an epoch, on every rank."""
        if self.drop_last:
            return self.count // self.world_size // self.batch_size
        return -(-self.count // (self.world_size * self.batch_size))

    @property
    def first_batch(self) -> int:
        """The number of the first batch that it has."""
        return 0

    @property
    def share(self) -> range:
        """This rank's positions in the epoch's whole order."""
        return range(self.count * self.rank // self.world_size, self.count * (self.rank + 1) // self.world_size)

    def for_rank(self, rank: int) -> Order:
        """The same order, as another rank takes it."""
        return replace(self, rank=rank)

    def batch(self, epoch: int, index: int, count: int = 1) -> BatchIndices:
        """The samples of a batch, or of `count` consecutive batches."""
        if index >= len(self.share):
            return self.padding_batch()
        return self.samples_between(epoch, self.start_of(index), self.start_of(index + count))

    def start_of(self, index: int) -> int:
        """Where a batch starts in the share. A rank that is one sample short leaves one for its last batch."""
        size = len(self.share)
        return min(index * self.batch_size, size - max(min(len(self), size) - index, 0))

    def size_of(self, index: int) -> int:
        """How many samples a batch has."""
        return self.start_of(index + 1) - self.start_of(index) if index < len(self.share) else 1

    def padding_batch(self) -> BatchIndices:
        """A padding batch of one sample, for a rank that has run out of samples."""
        return BatchIndices(np.array([self.share.start % self.count]), [], padding=True)

    def components(self, indices: BatchIndices) -> tuple[ComponentIndices, ...]:
        """A batch's samples by component. The order of a single selection has one component."""
        return indices.components or (ComponentIndices(0, None, self, indices),)

    def samples_between(self, epoch: int, start: int, stop: int) -> BatchIndices:
        """The samples at these positions of the rank's share."""
        if self.blocks is None:
            low = self.share.start
            samples = self._draw(epoch, 0, self.count, low + start, low + stop)
            return BatchIndices(samples if self.arrangement is None else self.arrangement[samples], [])
        bounds = self._shuffle_groups(epoch).bounds
        stretches = []
        spans = []
        position = start
        while position < stop:
            group = bisect.bisect_right(bounds, position) - 1
            group_start, size = bounds[group], bounds[group + 1] - bounds[group]
            end = min(stop, group_start + size)
            rows = self._draw(epoch, group, size, position - group_start, end - group_start)
            ends, shifts = self._group_spans(epoch, group)
            stretches.append(rows + shifts[np.searchsorted(ends, rows, side="right")])
            spans.append((epoch, group, slice(position - start, end - start)))
            position = end
        return BatchIndices(
            stretches[0] if len(stretches) == 1 else np.concatenate(stretches), spans, (stop - group_start) / size
        )

    @property
    def full_batches(self) -> int:
        """How many batches, from the first on, are sure to have `batch_size` samples, and can be made as one."""
        if not self.joins_batches:
            return 0
        size, batches = len(self.share), len(self)
        return batches if size >= batches * self.batch_size else max(min(batches - 2, size), 0)

    def shuffle_groups(self, epoch: int) -> BlockGroups:
        """This rank's blocks in an epoch, divided into shuffle groups."""
        return self._shuffle_groups(epoch)

    def group_after(self, epoch: int, group: int) -> tuple[int, int]:
        """The epoch and the number of the shuffle group that is needed next."""
        return (epoch, group + 1) if group + 1 < len(self.shuffle_groups(epoch)) else (epoch + 1, 0)

    def rest_of_repeat(self, position: int) -> tuple[int, range]:
        """With its epochs end to end, as a mixture takes them: the one at `position`, and its positions from there."""
        epoch, start = divmod(position, self.count)
        return epoch, range(start, self.count)

    def _shuffle_groups(self, epoch: int) -> ShuffleGroups:
        def make() -> ShuffleGroups:
            assert self.blocks is not None
            count = len(self.blocks) - 1
            order = np.arange(count)
            if self.shuffle:
                per_group = min(self.group_size, self.count // self.world_size) * count // self.count
                order = deal(count, per_group, seed_for(self.seed, RngDomain.BLOCKS, epoch))
            return ShuffleGroups(self.blocks, order, self.share.start, self.share.stop, self.group_size)

        return self._memoized(("shuffle groups", epoch if self.shuffle else 0), make)

    def _draw(self, epoch: int, group: int, size: int, start: int, stop: int) -> Integers:
        """Positions `start` to `stop` of the permutation of a shuffle group, or of all samples if there are none."""
        if not self.shuffle:
            return np.arange(start, stop)

        def make() -> Permutation:
            rank = 0 if self.blocks is None else self.rank  # Without blocks, ranks share one permutation.
            return Permutation(size, seed_for(self.seed, RngDomain.SAMPLES, epoch, rank, group))

        return self._memoized(("permutation", epoch, group), make).between(start, stop)

    def _group_spans(self, epoch: int, group: int) -> tuple[Integers, Integers]:
        """With a shuffle group's blocks end to end: where each ends, and the shift from its rows to samples."""

        def make() -> tuple[Integers, Integers]:
            starts, sizes = self.shuffle_groups(epoch).runs(group)
            ends = np.cumsum(sizes)
            return ends, starts - (ends - sizes)

        return self._memoized(("layout", epoch, group), make)

    def _memoized(self, key: Hashable, make: Callable[[], T]) -> T:
        """The result of `make`, from a small cache that drops what was least recently used."""
        value: T = self._memo.pop(key) if key in self._memo else make()
        self._memo[key] = value
        if len(self._memo) > _MEMO_SIZE:
            del self._memo[next(iter(self._memo))]
        return value
