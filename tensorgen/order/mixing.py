"""The order of a mix: which source fills each place of an epoch, and with which of its samples."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tensorgen.order.order import BatchIndices, ComponentIndices, Order
from tensorgen.order.seeds import RngDomain, random_u64, seed_for
from tensorgen.util.arrays import Integers

#: Positions are multiplied by counts in 64 bits.
MOST_MIXED = 1 << 31


@dataclass(frozen=True, eq=False)
class MixedOrder(Order):
    """Each source is an endless stream of its own epochs, called turns, and gives `counts` samples to each epoch.

    The sources are interleaved evenly, so that every batch has them in proportion, and how far each has come at
    any position follows by arithmetic. What a seed gives here is part of the checkpoint format.
    """

    component_orders: tuple[Order, ...] = ()
    counts: tuple[int, ...] = ()

    @property
    def full_batches(self) -> int:
        return 0  # Each batch is shuffled in itself, so several are not one longer one.

    def stretch(self, epoch: int, start: int, stop: int) -> BatchIndices:
        start, stop = self.share.start + start, self.share.start + stop
        drawn = list(self._interleave(0, len(self.counts), np.arange(start, stop), np.arange(stop - start)))
        if self.shuffle:
            moved = np.argsort(random_u64(seed_for(self.seed, RngDomain.MIX, epoch, start), stop - start))
            drawn = [(component, first, np.sort(moved[batch_rows])) for component, first, batch_rows in drawn]
        samples, repeats, components = np.empty(stop - start, np.int64), np.empty(stop - start, np.int64), []
        for component, first, batch_rows in drawn:
            # Unshuffled, as for validation, every epoch is the same.
            first += epoch * self.counts[component] * self.shuffle
            indices = self._draws(self.component_orders[component], first, len(batch_rows))
            samples[batch_rows] = indices.samples + self._offsets[component]
            repeats[batch_rows] = (first + np.arange(len(batch_rows))) // self.component_orders[component].count
            components.append(ComponentIndices(component, batch_rows, self.component_orders[component], indices))
        return BatchIndices(samples, [], components=tuple(components), repeats=repeats)

    def spare(self) -> BatchIndices:
        indices = BatchIndices(np.zeros(1, np.int64), [])
        return indices._replace(
            padding=True, components=(ComponentIndices(0, None, self.component_orders[0], indices),)
        )

    @cached_property
    def _offsets(self) -> list[int]:
        return [0, *np.cumsum([component.count for component in self.component_orders]).tolist()]

    @cached_property
    def _before(self) -> list[int]:
        return [0, *np.cumsum(self.counts).tolist()]

    def _interleave(
        self, low: int, high: int, at: Integers, batch_rows: Integers
    ) -> Iterator[tuple[int, int, Integers]]:
        """Each source, its first draw and its places, for consecutive positions among the sources `low` to `high`."""
        if len(at) and high - low == 1:
            yield low, int(at[0]), batch_rows
        elif len(at):
            middle = (low + high) // 2
            left, total = (self._before[end] - self._before[low] for end in (middle, high))
            earlier = (at * left + total // 2) // total
            goes_left = ((at + 1) * left + total // 2) // total > earlier
            yield from self._interleave(low, middle, earlier[goes_left], batch_rows[goes_left])
            yield from self._interleave(middle, high, (at - earlier)[~goes_left], batch_rows[~goes_left])

    def _draws(self, component: Order, first: int, count: int) -> BatchIndices:
        parts, spans, done = [], [], 0
        while done < count:
            repeat, start = divmod(first + done, component.count)
            indices = component.stretch(repeat, start, min(start + count - done, component.count))
            parts.append(indices.samples)
            spans += [(e, window, slice(s.start + done, s.stop + done)) for e, window, s in indices.spans]
            done += len(indices.samples)
        return BatchIndices(np.concatenate(parts), spans, indices.drawn)
