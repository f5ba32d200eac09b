"""What a scan learns: how each dataset is stored in each file, and where its chunks lie.

It is held in columns, so that 100,000 files cost a few arrays, which all workers share.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgen.hdf5.files import Stamp, is_unchanged
from tensorgen.hdf5.filters import Filter

Integers = NDArray[np.int64]
Shape = tuple[int, ...]
#: Other files that a file's datasets draw on, through links, virtual sources or external storage.
Companions = tuple[tuple[str, Stamp], ...]

#: The columns of a chunk table, which has a line for each chunk of the grid, in C order.
OFFSET, SIZE, SKIPPED = range(3)
UNWRITTEN = -1


@dataclass(frozen=True)
class Storage:
    """How one dataset is stored in one file. Files that store it alike share one of these."""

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


@dataclass(frozen=True)
class Column:
    """One dataset in every file: file i stores it as `storages[kind[i]]`, with table lines from `first[i]`."""

    storages: tuple[Storage, ...]
    kind: Integers
    first: Integers
    table: Integers

    def __post_init__(self) -> None:
        for array in self.kind, self.first, self.table:
            array.flags.writeable = False

    @classmethod
    def of(cls, files: Sequence[tuple[Storage, Integers]]) -> Column:
        numbers: dict[Storage, int] = {}
        kind = np.array([numbers.setdefault(storage, len(numbers)) for storage, _ in files], np.int64)
        tables = [table for _, table in files]
        return cls(tuple(numbers), kind, starts_of([len(table) for table in tables]), _joined(tables))

    @classmethod
    def join(cls, columns: Sequence[Column]) -> Column:
        numbers: dict[Storage, int] = {}
        kinds = [
            np.array([numbers.setdefault(storage, len(numbers)) for storage in c.storages], np.int64)[c.kind]
            for c in columns
        ]
        first = starts_of(np.concatenate([np.diff(column.first) for column in columns]))
        return cls(tuple(numbers), np.concatenate(kinds), first, _joined([c.table for c in columns]))

    def take(self, files: Integers) -> Column:
        used, kind = np.unique(self.kind[files], return_inverse=True)
        counts = np.diff(self.first)[files]
        table = self.table[ranges(self.first[files], counts)]
        return Column(tuple(self.storages[number] for number in used), kind, starts_of(counts), table)

    def per_file(self, values: Sequence[int]) -> Integers:
        """Spread a value for each storage over the files."""
        return np.array(values, np.int64)[self.kind]


@dataclass(frozen=True)
class Index:
    paths: list[str]
    stamps: Integers
    columns: dict[str, Column]
    companions: dict[str, Companions]

    def __post_init__(self) -> None:
        self.stamps.flags.writeable = False

    def __len__(self) -> int:
        return len(self.paths)

    @classmethod
    def join(cls, indexes: Sequence[Index]) -> Index:
        if len(indexes) == 1:
            return indexes[0]
        return cls(
            [path for index in indexes for path in index.paths],
            np.concatenate([index.stamps for index in indexes]),
            {name: Column.join([index.columns[name] for index in indexes]) for name in indexes[0].columns},
            {path: others for index in indexes for path, others in index.companions.items()},
        )

    def take(self, files: Sequence[int], names: Sequence[str] | None = None) -> Index:
        """These files, with the datasets in the order of `names`."""
        chosen = np.asarray(files, np.int64)
        columns = {name: self.columns[name] for name in names or self.columns}
        if np.array_equal(chosen, np.arange(len(self))):
            return replace(self, columns=columns)
        paths = [self.paths[file] for file in chosen.tolist()]
        return Index(
            paths,
            self.stamps[chosen],
            {name: column.take(chosen) for name, column in columns.items()},
            {path: self.companions[path] for path in paths if path in self.companions},
        )

    def changed(self, file: int) -> str | None:
        """The path of whatever is no longer as it was scanned: the file, or one that it draws on."""
        path = self.paths[file]
        if not is_unchanged(path, tuple(self.stamps[file].tolist())):
            return path
        for other, stamp in self.companions.get(path, ()):
            if not is_unchanged(other, stamp):
                return other
        return None


def starts_of(counts: Sequence[int] | Integers) -> Integers:
    """Where each of these runs starts when they are laid end to end, and then where the last one ends."""
    starts = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(np.asarray(counts, np.int64), out=starts[1:])
    return starts


def ranges(starts: Integers, counts: Integers) -> Integers:
    """Each `range(start, start + count)`, end to end."""
    ends = starts_of(counts)
    return np.repeat(starts - ends[:-1], counts) + np.arange(ends[-1])


def _joined(tables: Sequence[Integers]) -> Integers:
    return np.concatenate([np.empty((0, 3), np.int64), *tables])
