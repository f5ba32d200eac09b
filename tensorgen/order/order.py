"""The samples of any batch of any epoch, found without replaying those before it."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tensorgen.order.permutation import Permutation
from tensorgen.order.seeds import RngDomain, seed_for
from tensorgen.order.shuffle_groups import ShuffleGroups, deal
from tensorgen.util.arrays import Integers

T = TypeVar("T")

_REMEMBERED = 8


class Position(NamedTuple):
    epoch: int
    batch: int

    def plus(self, batches: int, per_epoch: int) -> Position:
        epochs, batch = divmod(self.batch + batches, per_epoch)
        return Position(self.epoch + epochs, batch)


class BatchIndices(NamedTuple):
    samples: Integers
    #: Which epoch and window each stretch of `samples` comes from. Empty if there are no windows.
    spans: list[tuple[int, int, slice]]
    #: The share of the last of those windows that has been drawn, with this batch.
    drawn: float = 0.0
    #: Whether its one sample also belongs to another batch, because this rank had too few.
    padding: bool = False
    #: In a mix: what each source gives, and for each sample how often its source had been used up before.
    components: tuple[Any, ...] = ()
    repeats: Integers | None = None


class ComponentIndices(NamedTuple):
    """What one source gives to a batch, and at which places. With no places, at all of them."""

    component: int
    batch_rows: Integers | None
    order: Order
    indices: BatchIndices


@dataclass(frozen=True, eq=False)
class Order:
    """What a seed gives here is part of the checkpoint format."""

    count: int
    batch_size: int
    drop_last: bool = False
    shuffle: bool = False
    seed: int = 0
    rank: int = 0
    world_size: int = 1
    #: The starts of the blocks that are drawn on together, or None for a full permutation.
    blocks: Integers | None = None
    #: The most samples in a window of blocks.
    group_size: int = 1
    #: With no shuffle and no blocks, the samples in another order than their own.
    arrangement: Integers | None = None
    _memo: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        """Batches in an epoch, on every rank."""
        if self.drop_last:
            return self.count // self.world_size // self.batch_size
        return -(-self.count // (self.world_size * self.batch_size))

    @property
    def share(self) -> range:
        """This rank's positions in the epoch's whole order."""
        return range(self.count * self.rank // self.world_size, self.count * (self.rank + 1) // self.world_size)

    def batch(self, epoch: int, index: int, count: int = 1) -> BatchIndices:
        """The samples of a batch, or of `count` in a row."""
        share, batches = self.share, len(self)
        if index >= len(share):
            return self.spare()
        return self.stretch(
            epoch, self._edge(index, len(share), batches), self._edge(index + count, len(share), batches)
        )

    def size_of(self, index: int) -> int:
        """How many samples a batch has."""
        size, batches = len(self.share), len(self)
        return self._edge(index + 1, size, batches) - self._edge(index, size, batches) if index < size else 1

    def spare(self) -> BatchIndices:
        """A batch for a rank that has run out of samples."""
        return BatchIndices(np.array([self.share.start % self.count]), [], padding=True)

    def components(self, indices: BatchIndices) -> tuple[ComponentIndices, ...]:
        return indices.components or (ComponentIndices(0, None, self, indices),)

    def stretch(self, epoch: int, start: int, stop: int) -> BatchIndices:
        """The samples at these positions of the rank's share."""
        if self.blocks is None:
            low = self.share.start
            samples = self._draw(epoch, 0, self.count, low + start, low + stop)
            return BatchIndices(samples if self.arrangement is None else self.arrangement[samples], [])
        bounds = self.shuffle_groups(epoch).bounds
        parts, spans, at = [], [], start
        while at < stop:
            window = bisect.bisect_right(bounds, at) - 1
            base, size = bounds[window], bounds[window + 1] - bounds[window]
            end = min(stop, base + size)
            rows = self._draw(epoch, window, size, at - base, end - base)
            ends, shifts = self._layout(epoch, window)
            parts.append(rows + shifts[np.searchsorted(ends, rows, side="right")])
            spans.append((epoch, window, slice(at - start, end - start)))
            at = end
        return BatchIndices(parts[0] if len(parts) == 1 else np.concatenate(parts), spans, (stop - base) / size)

    @property
    def full_batches(self) -> int:
        """How many batches, from the first on, are sure to have `batch_size` samples."""
        size, batches = len(self.share), len(self)
        return batches if size >= batches * self.batch_size else max(min(batches - 2, size), 0)

    def shuffle_groups(self, epoch: int) -> ShuffleGroups:
        def make() -> ShuffleGroups:
            assert self.blocks is not None
            count = len(self.blocks) - 1
            order = np.arange(count)
            if self.shuffle:
                per_window = min(self.group_size, self.count // self.world_size) * count // self.count
                order = deal(count, per_window, seed_for(self.seed, RngDomain.BLOCKS, epoch))
            return ShuffleGroups(self.blocks, order, self.share.start, self.share.stop, self.group_size)

        return self._remember(("windows", epoch if self.shuffle else 0), make)

    def _edge(self, index: int, size: int, batches: int) -> int:
        """Where a batch starts in the share. A rank that is one sample short leaves one for its last batch."""
        return min(index * self.batch_size, size - max(min(batches, size) - index, 0))

    def _draw(self, epoch: int, window: int, size: int, start: int, stop: int) -> Integers:
        if not self.shuffle:
            return np.arange(start, stop)

        def make() -> Permutation:
            rank = 0 if self.blocks is None else self.rank  # Without windows, ranks share one permutation.
            return Permutation(size, seed_for(self.seed, RngDomain.SAMPLES, epoch, rank, window))

        return self._remember(("permutation", epoch, window), make).between(start, stop)

    def _layout(self, epoch: int, window: int) -> tuple[Integers, Integers]:
        """With a window's blocks end to end: where each ends, and what turns its rows into samples."""

        def make() -> tuple[Integers, Integers]:
            starts, sizes = self.shuffle_groups(epoch).runs(window)
            ends = np.cumsum(sizes)
            return ends, starts - (ends - sizes)

        return self._remember(("layout", epoch, window), make)

    def _remember(self, key: Hashable, make: Callable[[], T]) -> T:
        value: T = self._memo.pop(key) if key in self._memo else make()
        self._memo[key] = value
        if len(self._memo) > _REMEMBERED:
            del self._memo[next(iter(self._memo))]
        return value
