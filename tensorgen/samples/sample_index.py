"""Which samples some files hold, and what they are called, whatever is read of them."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tensorgen.errors import DataError
from tensorgen.faults import Cause, Fault
from tensorgen.hdf5.index import ShardIndex
from tensorgen.hdf5.repacked import RepackedIds
from tensorgen.samples.episode_locator import EpisodeLocator
from tensorgen.samples.file_set import FileSet, IdNames
from tensorgen.samples.locator import SampleLocator
from tensorgen.samples.range_set import RangeSet
from tensorgen.tables.known_ids import decode
from tensorgen.util.arrays import Array, Flags, Integers

logger = logging.getLogger("tensorgen")


class GivenIds(NamedTuple):
    """The ids that a stored field or a table's column gives."""

    #: What they are called there.
    name: str
    #: In UTF-8, for each sample of the population.
    encoded: Array


@dataclass(frozen=True, eq=False)
class SampleIndex:
    """The samples that some files hold: where each is, what its id is, and which shards were left out.

    Discovery makes it once, in the trainer. Sample sets that read different fields of the same samples share it, so
    they agree on sample numbers.
    """

    id_names: IdNames
    #: The shards, with the datasets that the first discovery scanned for.
    shards: ShardIndex
    locator: SampleLocator
    #: For each shard, the name with which its samples' ids begin.
    shard_names: list[str]
    #: The faults of the shards and the files that were left out, by `IdNames.key`.
    left_out: dict[str, Fault]
    #: The first fault, if any, that another process might not see, so that ranks could disagree on the samples.
    uncertain_fault: Fault | None
    #: The samples that the user described: all, unless a table lists them.
    population: RangeSet
    #: That table, and its row for each of those samples.
    table: Any = None
    table_rows: Integers | None = None
    #: Ids that are stored, or come from the table.
    given_ids: GivenIds | None = None
    #: Otherwise, the ids that repacked shards keep.
    repacked_ids: RepackedIds | None = None
    #: Every fault that discovery saw, where `left_out` has only the first of each shard.
    all_faults: tuple[Fault, ...] = ()
    #: What `warn_once` has said. Copies share it.
    warnings_given: set[str] = field(default_factory=set)

    def ids(self, numbers: Integers) -> list[str]:
        """The ids of these samples: given ones if all have one, else repacked ones, else made from shard names."""
        if self.given_ids is not None and self.population.contains(numbers).all():
            return decode(self.given_ids.encoded[self.population.rank(numbers)])
        shards, rows = self.locator.locate(numbers)
        if self.repacked_ids is not None:
            return self.repacked_ids.at(shards, rows)
        suffixes = self.locator.suffixes(shards, rows)
        return [self.shard_names[shard] + suffix for shard, suffix in zip(shards.tolist(), suffixes, strict=True)]

    def fault(self, number: int, dataset: str | None, cause: Cause, file: str | None = None) -> Fault:
        """The fault of one sample, with its id filled in. Its file is its shard's, unless `file` is given."""
        numbers = np.array([number])
        path = file or self.shards.paths[self.locator.locate(numbers)[0].item()]
        try:
            return Fault(path, dataset, self.ids(numbers)[0], cause)
        except DataError:  # The file that keeps its id may be the very one that is at fault.
            return replace(self, repacked_ids=None).fault(number, dataset, cause, file)

    def keys(self) -> list[str]:
        """For each shard, the key by which `left_out` would record it."""
        return list(map(self.id_names.key, self.shards.paths, self.shards.groups))

    def samples_of(self, shards: Any) -> RangeSet:
        """All the samples of these shards, which must be in ascending order."""
        starts = self.locator.starts
        shards = np.asarray(shards, np.int64)
        return RangeSet.between(starts[shards], starts[shards + 1])

    def samples_reading(self, shards: Any) -> RangeSet:
        """The same, with the windows of other shards that reach into these."""
        lows, highs = self.locator.samples_reaching(np.asarray(shards, np.int64))
        return RangeSet.between(np.maximum(lows, np.append(0, highs)[:-1]), highs)

    def shards_read_by(self, numbers: RangeSet) -> Flags:
        """For each shard, whether any of these samples reaches into it."""
        lows, highs = self.locator.samples_reaching(np.arange(len(self.shards)))
        return np.asarray(numbers.rank(highs) > numbers.rank(lows))

    def episode_names(self) -> list[str]:
        """Where shards hold several episodes, the name with which the ids of each one's windows begin."""
        assert isinstance(self.locator, EpisodeLocator)
        counts = np.diff(self.locator.first_episodes).tolist()
        return [f"{name}/{n}" for name, count in zip(self.shard_names, counts, strict=True) for n in range(count)]

    def warn_once(self, message: str) -> None:
        """Log a warning about a field, unless an earlier look for it among these samples did."""
        if message not in self.warnings_given:
            self.warnings_given.add(message)
            logger.warning("%s", message)

    def for_workers(self) -> SampleIndex:
        """A copy without what only the trainer needs, such as ids and faults."""
        return replace(
            self,
            id_names=IdNames(FileSet([])),
            shard_names=[],
            left_out={},
            uncertain_fault=None,
            table=None,
            table_rows=None,
            given_ids=None,
            repacked_ids=None,
            all_faults=(),
            warnings_given=set(),
        )
