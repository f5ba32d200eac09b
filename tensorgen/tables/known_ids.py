"""Numbered ids that can be looked up by their exact text, without a Python string for each."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tensorgen.tables.columns import batches
from tensorgen.util.arrays import Array, Integers

NO_ROW = -1

_IDS_A_STEP = 1 << 16
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_NO_NUMBERS: Integers = np.empty(0, np.int64)


class RepeatedIds(NamedTuple):
    """The ids that come again later."""

    earlier: Integers
    #: For each of those, the last id with the same text.
    last: Integers


class KnownIds(ABC):
    """Ids that are numbered from 0, such as those of the samples or of the shards."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def at(self, numbers: Integers) -> list[str]:
        """The ids with these numbers."""

    @abstractmethod
    def numbers_of(self, keys: list[str]) -> Integers:
        """For each key, the number of the last id that it spells exactly, or `NO_ROW`. An empty key spells none."""

    @property
    def repeated(self) -> RepeatedIds:
        return RepeatedIds(_NO_NUMBERS, _NO_NUMBERS)

    @property
    def padded_sizes(self) -> set[int]:
        """The sizes in UTF-8 that a number with leading zeros may have among the ids."""
        return set()


class _HashIndex(NamedTuple):
    """What one pass over all the ids gives."""

    #: Ascending. For each id, its hash in the high bits and its number in the low ones.
    entries: Array
    padded_sizes: set[int]
    width: int


class HashedIds(KnownIds):
    """Ids of any text, which are found through a sorted array of their hashes. That takes 8 bytes an id.

    `encoded_at` gives the ids with some numbers, as `encode` would. Ids may share a hash, so each hit is checked there.
    """

    def __init__(self, count: int, encoded_at: Callable[[Integers], Array]) -> None:
        self._count = count
        self._encoded_at = encoded_at
        self._number_mask = np.uint64((1 << count.bit_length()) - 1)

    @classmethod
    def of(cls, ids: Sequence[str]) -> HashedIds:
        return cls.of_encoded(encode_all(batches(ids), len(ids)))

    @classmethod
    def of_encoded(cls, encoded: Array) -> HashedIds:
        return cls(len(encoded), encoded.take)

    def __len__(self) -> int:
        return self._count

    def at(self, numbers: Integers) -> list[str]:
        return decode(self._encoded_at(numbers))

    def numbers_of(self, keys: list[str]) -> Integers:
        encoded = encode(keys, self._index.width + 1)  # A key that is cut off is still longer than any id.
        return np.where(encoded == b"", NO_ROW, self._last_equal_to(encoded))

    @cached_property
    def repeated(self) -> RepeatedIds:
        earlier, last = [_NO_NUMBERS], [_NO_NUMBERS]
        for low in range(0, self._count, _IDS_A_STEP):
            entries = self._index.entries[low : low + _IDS_A_STEP + 1]
            numbers = self._numbers_in(entries[:-1][(entries[:-1] ^ entries[1:]) <= self._number_mask])
            if len(numbers):
                lasts = self._last_equal_to(self._encoded_at(numbers))
                earlier.append(numbers[lasts != numbers])
                last.append(lasts[lasts != numbers])
        return RepeatedIds(np.concatenate(earlier), np.concatenate(last))

    @property
    def padded_sizes(self) -> set[int]:
        return self._index.padded_sizes

    @cached_property
    def _index(self) -> _HashIndex:
        entries = np.empty(self._count, np.uint64)
        padded_sizes: set[int] = set()
        width = 0
        for numbers in steps(self._count, _IDS_A_STEP):
            encoded = self._encoded_at(numbers)
            entries[numbers[0] : numbers[-1] + 1] = (_hashes(encoded) & ~self._number_mask) | numbers.view(np.uint64)
            padded = encoded[encoded.view(np.uint8)[:: encoded.itemsize] == ord("0")]
            if len(padded):
                padded_sizes.update(np.flatnonzero(np.bincount(np.char.str_len(padded))).tolist())
            width = max(width, encoded.itemsize)
        entries.sort()
        return _HashIndex(entries, padded_sizes, width)

    def _last_equal_to(self, encoded: Array) -> Integers:
        """For each of these, the number of the last id that equals it, or `NO_ROW`."""
        entries = self._index.entries
        found = np.full(len(encoded), NO_ROW)
        highest = _hashes(encoded) | self._number_mask
        pending = np.argsort(highest)  # Searching in order is several times quicker.
        positions = entries.searchsorted(highest[pending], "right") - 1
        while True:
            pending, positions = pending[positions >= 0], positions[positions >= 0]
            same_hash = (entries[positions] | self._number_mask) == highest[pending]
            pending, positions = pending[same_hash], positions[same_hash]
            if not len(pending):
                return found
            numbers = self._numbers_in(entries[positions])
            equal = self._encoded_at(numbers) == encoded[pending]
            found[pending[equal]] = numbers[equal]
            pending, positions = pending[~equal], positions[~equal] - 1

    def _numbers_in(self, entries: Array) -> Integers:
        return (entries & self._number_mask).astype(np.int64)


def steps(count: int, size: int) -> Iterator[Integers]:
    """The numbers below `count`, `size` at a time."""
    return (np.arange(low, min(low + size, count), dtype=np.int64) for low in range(0, count, size))


def encode(ids: list[str], width: int = 0) -> Array:
    """An array of these ids in UTF-8. With a `width`, longer ones are cut off."""
    try:
        return np.array(ids, f"S{width}")
    except UnicodeEncodeError:
        return np.array([name.encode(errors="surrogatepass") for name in ids], f"S{width}")


def encode_all(id_batches: Iterable[list[str]], count: int) -> Array:
    """`encode` for `count` ids that come a batch at a time."""
    encoded = np.zeros(count, "S1")
    filled = 0
    for batch in map(encode, id_batches):
        if batch.itemsize > encoded.itemsize:
            wider = np.zeros(count, batch.dtype)
            wider[:filled] = encoded[:filled]
            encoded = wider
        encoded[filled : filled + len(batch)] = batch
        filled += len(batch)
    return encoded


def decode(encoded: Array) -> list[str]:
    return [name.decode("utf-8", "surrogatepass") for name in encoded.tolist()]


def _hashes(encoded: Array) -> Array:
    """A 64-bit hash of each id, which does not depend on the array's width."""
    word_count = -(-encoded.itemsize // 8)
    words = encoded.astype(f"S{8 * word_count}").view(np.uint64).reshape(-1, word_count)
    hashes = np.zeros(len(encoded), np.uint64)
    for word in words.T[::-1]:  # From the end, where the padding leaves the hash at 0.
        hashes ^= word
        hashes *= _MULTIPLIER
        hashes ^= hashes >> np.uint64(32)
        hashes *= _MULTIPLIER
    return hashes
