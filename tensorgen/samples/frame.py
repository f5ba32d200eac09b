"""Which samples some files hold, and what they are called, whatever is read of them."""

from __future__ import annotations

import posixpath
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tensorgen.errors import DataError, Fault
from tensorgen.hdf5.index import Index, Integers
from tensorgen.hdf5.repacked import KeptIds
from tensorgen.samples.numbering import Numbering
from tensorgen.samples.origins import Listed
from tensorgen.samples.paths import common_folder, relative_paths, unique_names
from tensorgen.samples.runs import Runs
from tensorgen.samples.scanner import Scope


@dataclass(frozen=True, eq=False)
class Naming:
    """Names come from all the files, so that an id does not depend on which of them can be read."""

    scope: Scope

    @cached_property
    def relative(self) -> dict[str, str]:
        """Each file's path below the folder of them all."""
        files = self.scope.files
        return dict(zip(files, relative_paths(files, common_folder(files)), strict=True))

    @cached_property
    def stems(self) -> dict[str, str]:
        return dict(zip(self.relative, unique_names(list(self.relative.values())), strict=True))

    def key(self, path: str, group: str) -> str:
        """What a shard that is left out is recorded as."""
        return f"{self.relative[path]}:{group}" if group else self.relative[path]

    def shard_names(self, index: Index) -> list[str]:
        if not any(index.groups):
            return [self.stems[path] for path in index.paths]
        short = list(map(posixpath.basename, index.groups))
        stems = [self.stems[path] for path in index.paths]
        for names in (short,), (stems, short), (index.groups,), (stems, index.groups):
            joined = list(map("/".join, zip(*names, strict=True)))
            if len(set(joined)) == len(joined):
                break
        return joined


@dataclass(frozen=True, eq=False)
class Frame:
    naming: Naming
    #: With whatever datasets the first survey found.
    shards: Index
    numbering: Numbering
    #: For each shard, its part of a sample's id.
    names: list[str]
    #: The shards and the files that are not here, by their keys.
    left_out: dict[str, Fault]
    #: Whether one of those failed in a way that another process might not see.
    uncertain: Fault | None
    #: The samples that the user described: all, unless a table lists them.
    population: Runs
    #: That table, and its row for each of those samples.
    table: Any = None
    table_rows: Integers | None = None
    #: Ids that are stored, or come from the table, and what they are called there.
    given_ids: Listed | None = None
    #: Otherwise, those that repacked shards keep.
    kept_ids: KeptIds | None = None
    #: Every fault that the survey saw, where `left_out` has only the first of each shard.
    noticed: tuple[Fault, ...] = ()

    def ids(self, numbers: Integers) -> list[str]:
        shards, rows = self.numbering.locate(numbers)
        if self.given_ids is not None and ((entries := self.given_ids.find(numbers, shards)) >= 0).all():
            return self.given_ids.values[entries].tolist()  # type: ignore[no-any-return]
        if self.kept_ids is not None:
            return self.kept_ids.at(shards, rows)
        suffixes = self.numbering.suffixes(shards, rows)
        return [self.names[shard] + suffix for shard, suffix in zip(shards.tolist(), suffixes, strict=True)]

    def fault(self, number: int, dataset: str | None, cause: str, file: str | None = None) -> Fault:
        numbers = np.array([number])
        path = file or self.shards.paths[self.numbering.locate(numbers)[0].item()]
        try:
            return Fault(path, dataset, self.ids(numbers)[0], cause)
        except DataError:  # The file that keeps its id may be the very one that is at fault.
            return replace(self, kept_ids=None).fault(number, dataset, cause, file)

    def keys(self) -> list[str]:
        return list(map(self.naming.key, self.shards.paths, self.shards.groups))

    def samples_of(self, shards: Any) -> Runs:
        """All the samples of these shards, which ascend."""
        starts, shards = self.numbering.starts, np.asarray(shards, np.int64)
        return Runs.between(starts[shards], starts[shards + 1])

    def for_workers(self) -> Frame:
        """Without what only the parent needs."""
        bare: dict[str, Any] = dict.fromkeys(["table", "table_rows", "given_ids", "kept_ids", "uncertain"])
        return replace(self, naming=Naming(Scope([])), names=[], left_out={}, noticed=(), **bare)
