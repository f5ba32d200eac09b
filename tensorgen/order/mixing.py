"""The order of a mixture: which component fills each position of an epoch, and with which of its samples."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from tensorgen.order.order import BatchIndices, ComponentIndices, Order
from tensorgen.order.seeds import RngDomain, random_u64, seed_for
from tensorgen.util.arrays import Integers

#: Positions are multiplied by counts in 64 bits.
MOST_MIXED = 1 << 31


@dataclass(frozen=True, eq=False)
class MixedOrder(Order):
    """The order of a mixture of several components.

    Each component is an endless stream of its own epochs, called repeats, and gives `counts` samples to each epoch of
    the mixture. The components are interleaved evenly, so that every batch has them in proportion, and how far each has
    come at any position follows by arithmetic. What a seed gives here is part of the checkpoint format.
    """

    component_orders: tuple[Order, ...] = ()
    counts: tuple[int, ...] = ()
    #: Whether each round of as many positions as there are components is shuffled. Without that, components that do not
    #: all fit in a batch would always meet the same others.
    shuffles_rounds: bool = False

    joins_batches = False  # Each batch is shuffled in itself.

    def samples_between(self, epoch: int, start: int, stop: int) -> BatchIndices:
        start, stop = self.share.start + start, self.share.start + stop
        drawn = self._from_rounds(epoch, start, stop) if self.shuffles_rounds else self._in_fixed_turns(start, stop)
        if self.shuffle:
            moved = np.argsort(random_u64(seed_for(self.seed, RngDomain.MIX, epoch, start), stop - start))
            drawn = [(component, first, np.sort(moved[batch_rows])) for component, first, batch_rows in drawn]
        samples = np.empty(stop - start, np.int64)
        repeats = np.empty(stop - start, np.int64)
        components = []
        for component, first, batch_rows in drawn:
            if self.shuffle:  # Unshuffled, as for validation, every epoch is the same.
                first += epoch * self.counts[component]
            indices = self._draws(self.component_orders[component], first, len(batch_rows))
            samples[batch_rows] = indices.samples + self._first_samples[component]
            assert indices.repeats is not None
            repeats[batch_rows] = indices.repeats
            components.append(ComponentIndices(component, batch_rows, self.component_orders[component], indices))
        return BatchIndices(samples, [], components=tuple(components), repeats=repeats)

    def padding_batch(self) -> BatchIndices:
        indices = BatchIndices(np.zeros(1, np.int64), [])
        return indices._replace(
            padding=True, components=(ComponentIndices(0, None, self.component_orders[0], indices),)
        )

    @cached_property
    def _first_samples(self) -> list[int]:
        """The number that each component's first sample has in the mixture."""
        return [0, *np.cumsum([component.count for component in self.component_orders]).tolist()]

    @cached_property
    def _first_positions(self) -> list[int]:
        """How many samples of an epoch come from the components before each, and then the total."""
        return [0, *np.cumsum(self.counts).tolist()]

    def _in_fixed_turns(self, start: int, stop: int) -> list[tuple[int, int, Integers]]:
        """Each component that has any of these positions, with the number of its first draw and its batch rows."""
        return list(self._interleave(0, len(self.counts), np.arange(start, stop), np.arange(stop - start)))

    def _from_rounds(self, epoch: int, start: int, stop: int) -> list[tuple[int, int, Integers]]:
        """The same, once each round has been shuffled."""
        size = len(self.counts)
        rounds = [
            self._memoized(("round", epoch, low), partial(self._shuffled_round, epoch, low))
            for low in range(start - start % size, stop, size)
        ]
        components, draws = np.concatenate(rounds, axis=1)[:, start % size :][:, : stop - start]
        by_component = {component: np.flatnonzero(components == component) for component in components.tolist()}
        return [(component, draws.item(rows[0]), rows) for component, rows in sorted(by_component.items())]

    def _shuffled_round(self, epoch: int, low: int) -> Integers:
        """Two rows for the round from position `low` on: each position's component, and the number of its draw."""
        size = min(len(self.counts), self.count - low)
        moved = np.argsort(random_u64(seed_for(self.seed, RngDomain.ROUNDS, epoch, low), size))
        table = np.empty((2, size), np.int64)
        for component, first, positions in self._in_fixed_turns(low, low + size):
            places = np.sort(moved[positions])
            table[0, places], table[1, places] = component, first + np.arange(len(places))
        return table

    def _interleave(
        self, low: int, high: int, positions: Integers, batch_rows: Integers
    ) -> Iterator[tuple[int, int, Integers]]:
        """Share consecutive positions among the components `low` to `high`, by halving that range.

        Yields each component that gets any, with the number of its first draw and its batch rows.
        """
        if len(positions) and high - low == 1:
            yield low, int(positions[0]), batch_rows
        elif len(positions):
            middle = (low + high) // 2
            left, total = (self._first_positions[end] - self._first_positions[low] for end in (middle, high))
            earlier = (positions * left + total // 2) // total
            goes_left = ((positions + 1) * left + total // 2) // total > earlier
            yield from self._interleave(low, middle, earlier[goes_left], batch_rows[goes_left])
            yield from self._interleave(middle, high, (positions - earlier)[~goes_left], batch_rows[~goes_left])

    def _draws(self, component: Order, first: int, count: int) -> BatchIndices:
        """Draw `count` samples from a component's endless stream, from position `first` on."""
        stretches = []
        repeats = []
        spans = []
        done = 0
        while done < count:
            repeat, rest = component.rest_of_repeat(first + done)
            indices = component.samples_between(repeat, rest.start, min(rest.start + count - done, rest.stop))
            stretches.append(indices.samples)
            repeats.append(np.full(len(indices.samples), repeat) if indices.repeats is None else indices.repeats)
            spans += [
                (epoch, group, slice(span.start + done, span.stop + done)) for epoch, group, span in indices.group_spans
            ]
            done += len(indices.samples)
        return BatchIndices(
            np.concatenate(stretches), spans, indices.group_share_drawn, repeats=np.concatenate(repeats)
        )
