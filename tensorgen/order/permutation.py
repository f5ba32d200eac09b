"""A seeded permutation, any stretch of which can be had without the rest."""

from __future__ import annotations

import numpy as np

from tensorgen.order.seeds import random_u64
from tensorgen.util.arrays import Integers

_LARGEST_SORTED = 1 << 14
_ROUNDS = 3
_PAGE = 1 << 13


class Permutation:
    """A permutation of `range(size)`, in memory that grows with the square root of `size`.

    A small one is the order of random words. A large one is a Feistel network: a number is a high and a low
    digit, and six times one digit is shifted by an amount that a random table gives for the other. Each such
    step can be undone, so the whole is a permutation. The few results past `size` go through again.
    """

    def __init__(self, size: int, source: np.random.SeedSequence) -> None:
        self._size = size
        self._page_start = 0
        self._page: Integers = np.empty(0, np.int64)
        if size <= _LARGEST_SORTED:
            self._page = np.argsort(random_u64(source, size))
            return
        self._bits = size.bit_length() // 2
        lows = 1 << self._bits
        self._highs = -(-size // lows)
        table = random_u64(source, _ROUNDS * (lows + self._highs)).reshape(_ROUNDS, -1)
        self._high_shifts = (table[:, :lows] % np.uint64(self._highs)).astype(np.int64)
        self._low_shifts = (table[:, lows:] % np.uint64(lows)).astype(np.int64)

    def between(self, start: int, stop: int) -> Integers:
        """The values at positions `start` to `stop`. What follows is worked out too, for the next call."""
        if start < self._page_start or stop > self._page_start + len(self._page):
            page = self._scramble(np.arange(start, min(max(stop, start + _PAGE), self._size)))
            while len(outside := np.flatnonzero(page >= self._size)):
                page[outside] = self._scramble(page[outside])
            self._page_start = start
            self._page = page
        return self._page[start - self._page_start : stop - self._page_start]

    def _scramble(self, values: Integers) -> Integers:
        mask = (1 << self._bits) - 1
        high, low = values >> self._bits, values & mask
        for high_shifts, low_shifts in zip(self._high_shifts, self._low_shifts, strict=True):
            high += high_shifts[low]
            high -= (high >= self._highs) * self._highs  # The remainder, without the cost of a division.
            low += low_shifts[high]
            low &= mask
        return high << self._bits | low
