"""Each sample's randomness, which follows from its number, so that any worker draws the same."""

from __future__ import annotations

import contextlib
import copy
import random
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence

from tensorgen import kernels
from tensorgen.batching.numpy_seeder import NumpySeeder
from tensorgen.batching.owned_generators import JobGenerators
from tensorgen.batching.user_code import FunctionFailed
from tensorgen.order.seeds import RngDomain, seed_for, uniform_for_each
from tensorgen.util.arrays import Array, Floats, Integers

# A seed sequence's first words go to the function's `rng`, and the next to the global generators of NumPy, Python and
# PyTorch.
_RNG_WORDS, _NUMPY_WORDS, _PYTHON_WORDS, _TORCH_WORDS = slice(0, 8), slice(8, 12), slice(12, 16), slice(16, 18)
# `SeedSequence` pads a seed to so many words, before its spawn key.
_LEAST_SEED_WORDS = 4


class RngKeys(NamedTuple):
    """The numbers from which a worker derives each sample's random seed."""

    seed: int
    epoch: int
    generators: JobGenerators
    samples: Integers
    #: In a mix, a sample can come several times in an epoch, and each time draws anew.
    repeats: Integers | None = None

    def seeds_in_epoch(self, domain: RngDomain, *more: int) -> SampleSeeds:
        """The seeds for one use of randomness in this epoch. `more` tells fields or sources apart."""
        return SampleSeeds(self.generators, self.seed, domain, (self.epoch,), self._columns, more)

    def fixed_seeds(self, domain: RngDomain, *more: int) -> SampleSeeds:
        """Seeds that are the same in every epoch and for every `seed`, for values that may be cached and shared."""
        return SampleSeeds(self.generators, 0, domain, (), [self.samples], more)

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
        self,
        generators: JobGenerators,
        seed: int,
        domain: RngDomain,
        before: Sequence[int],
        columns: Sequence[Integers],
        after: Sequence[int],
    ) -> None:
        self._torch_generator = generators.torch_generator
        self._owned = generators.at((domain, after[0] if after else 0))
        #: Whether `set_up` is due.
        self.needs_set_up = self._owned is not None and not self._owned.is_set_up
        self._arguments = seed, domain, before, columns, after
        count = len(columns[0])
        words = np.empty((count, _TORCH_WORDS.stop), np.uint32)
        if max(column.max(initial=0) for column in columns) >> 32:  # Such a number takes two words.
            words[...] = [self.sequence(row).generate_state(words.shape[1]) for row in range(count)]
        else:
            leading = [*_words_of(seed, _LEAST_SEED_WORDS), *(w for key in (domain, *before) for w in _words_of(key))]
            parts: list[int | Integers] = [*leading, *columns, *(word for key in after for word in _words_of(key))]
            entropy = np.empty((count, len(parts)), np.uint32)
            for number, part in enumerate(parts):
                entropy[:, number] = part
            kernels.seed_words(entropy, words)
        self._rng_states = np.ascontiguousarray(words[:, _RNG_WORDS], "<u4").view("<u8").astype(np.uint64)
        self._numpy_seeder = NumpySeeder(np.ascontiguousarray(words[:, _NUMPY_WORDS]))
        self._torch_seeds = np.ascontiguousarray(words[:, _TORCH_WORDS], "<u4").view("<u8")
        self._python_seeds = np.ascontiguousarray(words[:, _PYTHON_WORDS]).view("V16").ravel().tolist()

    def sequence(self, row: int) -> np.random.SeedSequence:
        seed, domain, before, columns, after = self._arguments
        return seed_for(seed, domain, *before, *(column.item(row) for column in columns), *after)

    def seed_globals(self, row: int) -> None:
        """Seed the generators that a user's function may draw from besides its `rng`: the global ones, and its own."""
        self._numpy_seeder.seed(row)
        random.seed(int.from_bytes(self._python_seeds[row], "little"))
        if self._torch_generator is not None:
            self._torch_generator.manual_seed(self._torch_seeds.item(row))
        if self._owned is not None:
            seed, _, before, columns, _ = self._arguments
            key = seed, *before, *(column.item(row) for column in columns)
            self._owned.seed(" ".join(map(str, key)).encode() + b";")

    def set_up(self, function: Callable[[Any, np.random.Generator], Any], value: Any) -> None:
        """Give a function that owns generators one call with those as the user seeded them, and drop its result.

        What it draws only on its first call, such as a fixed projection, is then the same in every worker.
        """
        assert self._owned is not None
        rng = self.seeded(0)
        self._owned.reset()
        with contextlib.suppress(FunctionFailed):  # The call that counts will say what is wrong.
            function(copy.deepcopy(value), rng)
            self._owned.is_set_up, self.needs_set_up = True, False

    def seeded(self, row: int) -> np.random.Generator:
        """Seed the global generators, and return a new generator, which the function may keep."""
        self.seed_globals(row)
        sequence: Any = _HashedSequence(self, row, self._rng_states[row])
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
