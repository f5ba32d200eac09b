"""Each sample's randomness, which follows from its number, so that any worker draws the same."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence

from tensorgen import kernels
from tensorgen.batching.numpy_seeder import NumpySeeder
from tensorgen.order.seeds import RngDomain, seed_for, uniform_for_each
from tensorgen.util.arrays import Array, Floats, Integers

# A seed sequence's first words go to the function's own generator, the next to NumPy's global one, and the last to
# Python's.
_OWN_WORDS, _NUMPY_WORDS, _PYTHON_WORDS = slice(0, 8), slice(8, 12), slice(12, 16)
# `SeedSequence` pads a seed to so many words, before its spawn key.
_LEAST_SEED_WORDS = 4


class RngKeys(NamedTuple):
    """The numbers from which a worker derives each sample's random seed."""

    seed: int
    epoch: int
    samples: Integers
    #: In a mix, a sample can come several times in an epoch, and each time draws anew.
    repeats: Integers | None = None

    def seeds_in_epoch(self, domain: RngDomain, *more: int) -> SampleSeeds:
        """The seeds for one use of randomness in this epoch. `more` tells fields or sources apart."""
        return SampleSeeds(self.seed, domain, (self.epoch,), self._columns, more)

    def fixed_seeds(self, domain: RngDomain, *more: int) -> SampleSeeds:
        """Seeds that are the same in every epoch and for every `seed`, for values that may be cached and shared."""
        return SampleSeeds(0, domain, (), [self.samples], more)

    def op_draws(self, stream: int, count: int) -> Floats:
        """For each sample, `count` uniform numbers for the op with this stream number."""
        return uniform_for_each(seed_for(self.seed, RngDomain.OPS, self.epoch, stream), self._columns, count)

    def at(self, batch_rows: Integers) -> RngKeys:
        """The keys of the samples in these batch rows."""
        return self._replace(
            samples=self.samples[batch_rows], repeats=None if self.repeats is None else self.repeats[batch_rows]
        )

    @property
    def _columns(self) -> list[Integers]:
        return [self.samples] if self.repeats is None else [self.samples, self.repeats]


class SampleSeeds:
    """The seeds of a batch's calls of one function, which are all hashed at once.

    Row i has the seed `seed_for(seed, domain, *before, *(column[i] for column in columns), *after)`.
    """

    def __init__(
        self, seed: int, domain: RngDomain, before: Sequence[int], columns: Sequence[Integers], after: Sequence[int]
    ) -> None:
        self._arguments = seed, domain, before, columns, after
        count = len(columns[0])
        words = np.empty((count, _PYTHON_WORDS.stop), np.uint32)
        if max(column.max(initial=0) for column in columns) >> 32:  # Such a number takes two words.
            words[...] = [self.sequence(row).generate_state(words.shape[1]) for row in range(count)]
        else:
            leading = [*_words_of(seed, _LEAST_SEED_WORDS), *(w for key in (domain, *before) for w in _words_of(key))]
            parts: list[int | Integers] = [*leading, *columns, *(word for key in after for word in _words_of(key))]
            entropy = np.empty((count, len(parts)), np.uint32)
            for number, part in enumerate(parts):
                entropy[:, number] = part
            kernels.seed_words(entropy, words)
        self._own_states = np.ascontiguousarray(words[:, _OWN_WORDS], "<u4").view("<u8").astype(np.uint64)
        self._numpy_seeder = NumpySeeder(np.ascontiguousarray(words[:, _NUMPY_WORDS]))
        self._python_seeds = np.ascontiguousarray(words[:, _PYTHON_WORDS]).view("V16").ravel().tolist()

    def sequence(self, row: int) -> np.random.SeedSequence:
        seed, domain, before, columns, after = self._arguments
        return seed_for(seed, domain, *before, *(column.item(row) for column in columns), *after)

    def seed_globals(self, row: int) -> None:
        """Seed NumPy's and Python's global generators, which a user's function may draw from."""
        self._numpy_seeder.seed(row)
        random.seed(int.from_bytes(self._python_seeds[row], "little"))

    def seeded(self, row: int) -> np.random.Generator:
        """Seed the global generators, and return a new generator, which the function may keep."""
        self.seed_globals(row)
        sequence: Any = _HashedSequence(self, row, self._own_states[row])
        return np.random.Generator(np.random.PCG64(sequence))


class _HashedSequence(ISpawnableSeedSequence):
    """A stand-in for a `SeedSequence` that has a generator's first state ready. For all else it makes the real one."""

    def __init__(self, seeds: SampleSeeds, row: int, state: Array) -> None:
        self._seeds, self._row, self._state = seeds, row, state

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # For a function that tests its generator's `seed_seq` with `isinstance`.
        return np.random.SeedSequence

    @cached_property
    def _sequence(self) -> np.random.SeedSequence:
        return self._seeds.sequence(self._row)

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        if n_words == len(self._state) and dtype is np.uint64:
            return self._state
        return self._sequence.generate_state(n_words, dtype)

    def spawn(self, n_children: int) -> Any:
        return self._sequence.spawn(n_children)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sequence, name)

    def __reduce__(self) -> Any:
        return self._sequence.__reduce__()


def _words_of(number: int, least: int = 1) -> list[int]:
    """A number as 32-bit words, lowest first."""
    return [number >> 32 * word & 0xFFFF_FFFF for word in range(max(-(-int(number).bit_length() // 32), least))]


@contextlib.contextmanager
def global_generators_restored() -> Iterator[None]:
    """Put NumPy's and Python's global generators back afterwards, for work that runs in the trainer's process."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
