"""The independent streams of randomness that follow from one seed."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


class RngDomain(IntEnum):
    """What a stream of random numbers is for. These numbers are part of the checkpoint format."""

    SAMPLES = 0
    BLOCKS = 1
    TRANSFORM = 2
    BATCH_TRANSFORM = 3
    REPLACEMENT = 4
    READ = 5
    AUGMENT = 6
    VALIDATE = 7
    MIX = 8
    SPLIT = 9
    SOURCE = 10
    OPS = 11
    ROUNDS = 12
    BUCKETS = 13
    COLLATE = 14
    DRAW = 15


def seed_for(seed: int, domain: RngDomain, *key: int) -> np.random.SeedSequence:
    """The seed of one independent stream. `key`, such as an epoch and a sample, picks it within its domain."""
    return np.random.SeedSequence(seed, spawn_key=(int(domain), *key))


def random_u64(source: np.random.SeedSequence, count: int) -> NDArray[np.uint64]:
    """Distinct random words, by SplitMix64.

    NumPy keeps `SeedSequence` stable between versions, but not what a `Generator` draws. So whatever shapes
    the order comes from here.
    """
    return random_u64_at(source, np.arange(count))


def random_u64_at(source: np.random.SeedSequence, indices: NDArray[np.integer[Any]]) -> NDArray[np.uint64]:
    """The words that `random_u64` has at these indices."""
    steps: Any = indices.astype(np.uint64) + np.uint64(1)
    return _mixed(steps * _GOLDEN_GAMMA + source.generate_state(1, np.uint64))


def uniform_for_each(
    source: np.random.SeedSequence, keys: Sequence[NDArray[np.int64]], count: int
) -> NDArray[np.float64]:
    """A row of `count` numbers in [0, 1) for each entry of the arrays `keys`, which depends on no other entry."""
    state = source.generate_state(1, np.uint64)
    for key in keys:
        state = _mixed(state + key.astype(np.uint64) * _GOLDEN_GAMMA)
    words = _mixed(state[:, np.newaxis] + np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN_GAMMA)
    return (words >> np.uint64(11)) * 2.0**-53


def _mixed(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output for these states, in their place."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        state ^= state >> np.uint64(shift)
        state *= np.uint64(factor)
    state ^= state >> np.uint64(31)
    return state
