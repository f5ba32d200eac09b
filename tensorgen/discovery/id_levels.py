"""The ids that a table or a list may name: those of samples, of shards or of files."""

from __future__ import annotations

import itertools
import re
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tensorgen.samples.episode_locator import EpisodeLocator
from tensorgen.samples.layouts import Patches
from tensorgen.samples.range_set import RangeSet
from tensorgen.samples.sample_index import SampleIndex
from tensorgen.tables.columns import flags_of
from tensorgen.tables.id_matcher import IdMatcher
from tensorgen.tables.known_ids import NO_ROW, HashedIds, KnownIds, encode_all
from tensorgen.util.arrays import Integers

# A row, or one coordinate of a patch's corner, that fits in 64 bits.
_COORDINATE = "(?:[1-9][0-9]{0,17}|0)"


class IdLevel(NamedTuple):
    """One kind of thing that a table's ids may name: samples, shards or files."""

    matcher: IdMatcher
    #: The samples that the matcher has an id for. None if it has one for each shard.
    among: RangeSet | None


def levels_of(sample_index: SampleIndex, *, with_samples: bool = True) -> list[IdLevel]:
    """The levels of ids, in the order to try them: the samples, their episodes or volumes, and their files."""
    levels = [IdLevel(IdMatcher(sample_ids(sample_index)), sample_index.population)] if with_samples else []
    if sample_index.locator.divides_shards:
        levels.append(IdLevel(IdMatcher(_episode_ids(sample_index)), sample_index.population))
    if not sample_index.locator.one_sample_per_shard or sample_index.given_ids is not None or not with_samples:
        levels.append(IdLevel(IdMatcher(sample_index.shard_names), None))
    if any(sample_index.shards.groups):
        levels.append(
            IdLevel(IdMatcher([sample_index.id_names.stems[path] for path in sample_index.shards.paths]), None)
        )
    return levels


def _episode_ids(sample_index: SampleIndex) -> KnownIds:
    """Where shards hold several episodes, the name of each window's."""
    locator, names = sample_index.locator, sample_index.episode_names()
    assert isinstance(locator, EpisodeLocator)
    encoded = encode_all([names], len(names))
    return HashedIds(len(locator), lambda numbers: encoded[locator.episodes_of(numbers)])


def sample_ids(sample_index: SampleIndex) -> KnownIds:
    """The ids of the population, as `SampleIndex.ids` gives them."""
    locator, population, repacked_ids = sample_index.locator, sample_index.population, sample_index.repacked_ids
    if sample_index.given_ids is not None:
        return HashedIds.of_encoded(sample_index.given_ids.encoded)
    if repacked_ids is not None:
        return HashedIds(len(population), lambda indices: repacked_ids.encoded(*locator.locate(population.at(indices))))
    if locator.one_sample_per_shard:
        return HashedIds.of(sample_index.ids(population.to_array()))
    return _PositionIds(sample_index)


class _PositionIds(KnownIds):
    """The ids that are a shard's name and a position in it. A key says where its sample is, so none are held."""

    def __init__(self, sample_index: SampleIndex) -> None:
        self._sample_index = sample_index
        self._population = sample_index.population
        self._locator = sample_index.locator
        position = ",".join([_COORDINATE] * self._locator.extents.shape[1])
        self._position, self._positions = re.compile(position), re.compile(f"(?:{position}:)*")

    def __len__(self) -> int:
        return len(self._population)

    def at(self, numbers: Integers) -> list[str]:
        return self._sample_index.ids(self._population.at(numbers))

    def numbers_of(self, keys: list[str]) -> Integers:
        found = np.full(len(keys), NO_ROW)
        if ":" not in "".join(keys):
            return found
        positions = [key.rpartition(":")[2] for key in keys]
        owners = np.array([self._owner_of.get(key.rpartition(":")[0], NO_ROW) for key in keys])
        is_formed = owners != NO_ROW
        if not self._positions.fullmatch(":".join(positions) + ":"):
            is_formed &= flags_of(map(self._position.fullmatch, positions))
        if not is_formed.any():
            return found
        shards = owners[is_formed]
        digits = ",".join(itertools.compress(positions, is_formed.tolist())).split(",")
        coordinates = np.fromiter(map(int, digits), np.int64).reshape(len(shards), -1)
        if isinstance(self._locator, EpisodeLocator) and self._locator.divides_shards:
            shards, coordinates[:, 0] = self._locator.rows_at(owners[is_formed], coordinates[:, 0])
        indices = np.minimum(self._population.rank(self._nearest_samples(shards, coordinates)), len(self) - 1)
        # A position may be past its shard's end, between two windows or patches, or outside the population.
        their_shards, rows = self._locator.locate(self._population.at(indices))
        is_patch = isinstance(self._locator.layout, Patches)
        their_coordinates = self._locator.corners(their_shards, rows) if is_patch else rows[:, np.newaxis]
        is_same = (their_shards == shards) & (their_coordinates == coordinates).all(axis=1)
        found[is_formed] = np.where(is_same, indices, NO_ROW)
        return found

    @cached_property
    def _owner_of(self) -> dict[str, int]:
        """The number of the shard that each name stands for or, where shards hold several, of the episode."""
        sample_index = self._sample_index
        names = sample_index.episode_names() if self._locator.divides_shards else sample_index.shard_names
        return {name: number for number, name in enumerate(names)}

    def _nearest_samples(self, shards: Integers, coordinates: Integers) -> Integers:
        """The number of the sample at each of these rows or corners. Where there is none, any number."""
        locator = self._locator
        if not isinstance(locator.layout, Patches):
            return locator.first_sample_from(shards, coordinates[:, 0])
        strides = np.array(locator.layout.stride)
        last_cells = -(-locator.corners(shards, locator.counts[shards] - 1) // strides)
        cells = np.minimum(-(-coordinates // strides), last_cells)
        patches = np.zeros_like(shards)
        for axis in range(cells.shape[1]):
            patches = patches * (last_cells[:, axis] + 1) + cells[:, axis]
        return locator.starts[shards] + patches
