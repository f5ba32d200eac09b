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

    sources: tuple[Order, ...] = ()
    counts: tuple[int, ...] = ()

    @property
    def full_batches(self) -> int:
        return 0  # Each batch is shuffled in itself, so several are not one longer one.

    def stretch(self, epoch: int, start: int, stop: int) -> BatchIndices:
        start, stop = self.share.start + start, self.share.start + stop
        drawn = list(self._interleave(0, len(self.counts), np.arange(start, stop), np.arange(stop - start)))
        if self.shuffle:
            moved = np.argsort(random_u64(seed_for(self.seed, RngDomain.MIX, epoch, start), stop - start))
            drawn = [(source, first, np.sort(moved[places])) for source, first, places in drawn]
        samples, turns, portions = np.empty(stop - start, np.int64), np.empty(stop - start, np.int64), []
        for source, first, places in drawn:
            # Unshuffled, as for validation, every epoch is the same.
            first += epoch * self.counts[source] * self.shuffle
            planned = self._draws(self.sources[source], first, len(places))
            samples[places] = planned.samples + self._offsets[source]
            turns[places] = (first + np.arange(len(places))) // self.sources[source].count
            portions.append(ComponentIndices(source, places, self.sources[source], planned))
        return BatchIndices(samples, [], portions=tuple(portions), turns=turns)

    def spare(self) -> BatchIndices:
        planned = BatchIndices(np.zeros(1, np.int64), [])
        return planned._replace(padding=True, portions=(ComponentIndices(0, None, self.sources[0], planned),))

    @cached_property
    def _offsets(self) -> list[int]:
        return [0, *np.cumsum([source.count for source in self.sources]).tolist()]

    @cached_property
    def _before(self) -> list[int]:
        return [0, *np.cumsum(self.counts).tolist()]

    def _interleave(self, low: int, high: int, at: Integers, places: Integers) -> Iterator[tuple[int, int, Integers]]:
        """Each source, its first draw and its places, for consecutive positions among the sources `low` to `high`."""
        if len(at) and high - low == 1:
            yield low, int(at[0]), places
        elif len(at):
            middle = (low + high) // 2
            left, total = (self._before[end] - self._before[low] for end in (middle, high))
            earlier = (at * left + total // 2) // total
            goes_left = ((at + 1) * left + total // 2) // total > earlier
            yield from self._interleave(low, middle, earlier[goes_left], places[goes_left])
            yield from self._interleave(middle, high, (at - earlier)[~goes_left], places[~goes_left])

    def _draws(self, source: Order, first: int, count: int) -> BatchIndices:
        parts, spans, done = [], [], 0
        while done < count:
            turn, start = divmod(first + done, source.count)
            planned = source.stretch(turn, start, min(start + count - done, source.count))
            parts.append(planned.samples)
            spans += [(e, window, slice(s.start + done, s.stop + done)) for e, window, s in planned.spans]
            done += len(planned.samples)
        return BatchIndices(np.concatenate(parts), spans, planned.drawn)
