"""What a scan learns: how each dataset is stored in each shard, and where its chunks lie.

A shard is a file, or one group of a file. The index is held in columns, so that 100,000 shards cost a few
arrays, which all workers share.
"""

from __future__ import annotations

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorgen.hdf5.filters import Filter
from tensorgen.storage.local import FileVersion, is_unchanged
from tensorgen.util.arrays import Flags, Integers, Shape, ranges, starts_of

#: Other files that a file's datasets draw on, through links, virtual sources or external storage.
LinkedFiles = tuple[tuple[str, FileVersion], ...]

#: The columns of a chunk table, which has a line for each chunk of the grid, in C order.
OFFSET, SIZE, FILTER_MASK = range(3)
UNWRITTEN = -1
NO_TABLE = np.empty((0, 3), np.int64)


class DatasetKey(NamedTuple):
    """What to look for in each shard."""

    #: Below the shard's group. "." is the group itself.
    path: str
    #: Whether a group there stands for the first dataset below it.
    first: bool = False
    attribute: str | None = None
    #: One member of records that cannot be read whole.
    member: str | None = None

    def within(self, group: str) -> str:
        """The path in the file, for a shard at `group`."""
        return posixpath.normpath(f"{group}/{self.path}" if group else self.path)

    def name(self, group: str = "") -> str:
        path = self.within(group)
        return path if self.attribute is None else f"{'' if path == '.' else path}@{self.attribute}"


@dataclass(frozen=True)
class DatasetFormat:
    """How one dataset is stored in one shard. Shards that store it alike share one of these."""

    shape: Shape
    dtype: np.dtype[Any]
    #: None if it is not chunked. Its table then has one line.
    chunks: Shape | None
    filters: tuple[Filter, ...] = ()
    #: One element, in the stored type, for chunks that were never written.
    fill: bytes = b""
    #: Why it is read through h5py, or "" if it is read directly. Only then has it a table.
    needs_h5py: str = ""
    #: Whether each element is itself a sequence of `dtype`, of any length.
    variable: bool = False
    #: Whether the scan took the values themselves, as it does with attributes and short text.
    held: bool = False
    #: Why there is nothing to read, or "".
    fault: str = ""

    @classmethod
    def lacking(cls, cause: str) -> DatasetFormat:
        return cls((), np.dtype("u1"), None, fault=cause)

    @property
    def text(self) -> bool:
        """Whether the elements are strings whose lengths are known only once they are read."""
        return self.dtype.kind == "U" and not self.held


class ScannedDataset(NamedTuple):
    """One dataset in one shard."""

    storage: DatasetFormat
    table: Integers = NO_TABLE
    held: bytes = b""


@dataclass(frozen=True)
class DatasetIndex:
    """One dataset in every shard. Shard i stores it as `storages[kind[i]]`, with table lines from `first[i]`.

    Any values that the scan took are the bytes of `held` from `held_first[i]`.
    """

    storages: tuple[DatasetFormat, ...]
    kind: Integers
    first: Integers
    table: Integers
    held_first: Integers
    held: NDArray[np.uint8]

    def __post_init__(self) -> None:
        for array in self.arrays:
            array.flags.writeable = False

    @property
    def arrays(self) -> tuple[NDArray[Any], ...]:
        return self.kind, self.first, self.table, self.held_first, self.held

    @classmethod
    def of(cls, shards: Sequence[ScannedDataset]) -> DatasetIndex:
        numbers: dict[DatasetFormat, int] = {}
        kind = np.array([numbers.setdefault(found.storage, len(numbers)) for found in shards], np.int64)
        tables, held = [found.table for found in shards], [found.held for found in shards]
        return cls(
            tuple(numbers),
            kind,
            starts_of(list(map(len, tables))),
            np.concatenate([NO_TABLE, *tables]),
            starts_of(list(map(len, held))),
            np.frombuffer(b"".join(held), np.uint8),
        )

    @classmethod
    def join(cls, columns: Sequence[DatasetIndex]) -> DatasetIndex:
        numbers: dict[DatasetFormat, int] = {}
        kinds = [
            np.array([numbers.setdefault(storage, len(numbers)) for storage in c.storages], np.int64)[c.kind]
            for c in columns
        ]
        return cls(
            tuple(numbers),
            np.concatenate(kinds),
            starts_of(np.concatenate([np.diff(column.first) for column in columns])),
            np.concatenate([column.table for column in columns]),
            starts_of(np.concatenate([np.diff(column.held_first) for column in columns])),
            np.concatenate([column.held for column in columns]),
        )

    def take(self, shards: Integers) -> DatasetIndex:
        used, kind = np.unique(self.kind[shards], return_inverse=True)
        lines, sizes = np.diff(self.first)[shards], np.diff(self.held_first)[shards]
        return DatasetIndex(
            tuple(self.storages[number] for number in used),
            kind,
            starts_of(lines),
            self.table[ranges(self.first[shards], lines)],
            starts_of(sizes),
            self.held[ranges(self.held_first[shards], sizes)],
        )

    def without(self, shards: Flags, cause: str) -> DatasetIndex:
        """The same, with nothing to read in these shards."""
        if not shards.any():
            return self
        lacking = DatasetIndex.of([ScannedDataset(DatasetFormat.lacking(cause))])
        return DatasetIndex.join([self, lacking]).take(np.where(shards, len(shards), np.arange(len(shards))))

    def per_shard(self, values: Sequence[int]) -> Integers:
        """Spread a value for each storage over the shards."""
        return np.array(values, np.int64)[self.kind]

    @property
    def lacking(self) -> Flags:
        return self.per_shard([bool(storage.fault) for storage in self.storages]) > 0

    def storage(self, shard: int) -> DatasetFormat:
        return self.storages[self.kind.item(shard)]

    def values(self, shard: int) -> NDArray[Any]:
        """What the scan took from a shard."""
        storage = self.storage(shard)
        return np.ndarray(storage.shape, storage.dtype, self.held, self.held_first.item(shard))


@dataclass(frozen=True)
class ShardIndex:
    """Every list and array has an entry for each shard. Those of one file are neighbours."""

    paths: list[str]
    #: The shard's path in its file, or "" if it is the whole file.
    groups: list[str]
    stamps: Integers
    columns: dict[DatasetKey, DatasetIndex]
    companions: dict[str, LinkedFiles]

    def __post_init__(self) -> None:
        self.stamps.flags.writeable = False

    def __len__(self) -> int:
        return len(self.paths)

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardIndex, (self.paths, self.groups, self.stamps, self.columns, self.companions)

    @cached_property
    def homes(self) -> Integers:
        """For each shard, the first shard in the same file, whose number stands for that file."""
        first: dict[str, int] = {}
        return np.array([first.setdefault(path, shard) for shard, path in enumerate(self.paths)], np.int64)

    @cached_property
    def files(self) -> Integers:
        """One shard of each file."""
        return np.flatnonzero(self.homes == np.arange(len(self)))

    @classmethod
    def join(cls, indexes: Sequence[ShardIndex]) -> ShardIndex:
        if len(indexes) == 1:
            return indexes[0]
        companions: dict[str, LinkedFiles] = {}
        for index in indexes:
            for path, others in index.companions.items():
                companions[path] = tuple(dict.fromkeys(companions.get(path, ()) + others))
        return cls(
            [path for index in indexes for path in index.paths],
            [group for index in indexes for group in index.groups],
            np.concatenate([index.stamps for index in indexes]),
            {want: DatasetIndex.join([index.columns[want] for index in indexes]) for want in indexes[0].columns},
            companions,
        )

    def take(self, shards: Sequence[int] | Integers) -> ShardIndex:
        chosen = np.asarray(shards, np.int64)
        if np.array_equal(chosen, np.arange(len(self))):
            return self
        numbers = chosen.tolist()
        paths = [self.paths[shard] for shard in numbers]
        return ShardIndex(
            paths,
            [self.groups[shard] for shard in numbers],
            self.stamps[chosen],
            {want: column.take(chosen) for want, column in self.columns.items()},
            {path: self.companions[path] for path in paths if path in self.companions},
        )

    def where(self, shard: int) -> str:
        return f"{self.groups[shard]!r} in {self.paths[shard]}" if self.groups[shard] else self.paths[shard]

    def changed(self, shard: int) -> str | None:
        """The path of whatever is no longer as it was scanned: the shard's file, or one that it draws on."""
        path, stamp = self.paths[shard], tuple(self.stamps[shard].tolist())
        if any(stamp) and not is_unchanged(path, stamp):  # A paired file that is absent has no stamp.
            return path
        for other, stamp in self.companions.get(path, ()):
            if not is_unchanged(other, stamp):
                return other
        return None
