"""What a scan learns: how each dataset is stored in each shard, and where its chunks lie.

A shard is a file, or one group of a file. The index is held in columns, so that 100,000 shards cost a few
arrays, which all workers share.
"""

from __future__ import annotations

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorgen.codecs.base import Filter
from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.hdf5.meaning import Meaning
from tensorgen.storage.base import FileList, FileVersion, RangeReader, ReadOptions
from tensorgen.storage.file_watch import FileWatch
from tensorgen.storage.registry import storage_for
from tensorgen.util.arrays import Flags, Integers, Shape, ranges, starts_of
from tensorgen.util.counters import ReadCounters

#: Other files that a file's datasets draw on, through links, virtual sources or external storage.
LinkedFiles = tuple[tuple[str, FileVersion], ...]

#: The columns of a chunk table, which has a line for each chunk of the grid, in C order.
OFFSET, SIZE, FILTER_MASK = range(3)
UNWRITTEN = -1
NO_TABLE = np.empty((0, 3), np.int64)
#: A reference into the global heap, as plain bytes.
REFERENCE_BYTES = np.dtype("V16")


class DatasetKey(NamedTuple):
    """The name of what to look for in each shard: a dataset, an attribute, or a member of a dataset's records."""

    #: Below the shard's group. "." is the group itself.
    path: str
    #: Whether a group there stands for the first dataset below it.
    first: bool = False
    attribute: str | None = None
    #: One member of records that cannot be read whole.
    member: str | None = None
    #: Whether fixed strings and opaque values count as rows of bytes, as those of encoded images do.
    as_bytes: bool = False
    #: Whether it is looked for from the file's root, where the shard's group lacks it.
    or_at_root: bool = False
    #: The dataset of offsets that cuts it into rows: of where each starts and the last one ends, or of where each ends.
    row_splits: str | None = None
    row_ends: str | None = None
    #: As `as_bytes`, for opaque values alone. Compressed ones have another size, and so another type, in each shard.
    opaque_as_bytes: bool = False
    #: Whether the scan takes its values too, since the layout depends on them.
    inline: bool = False

    def is_read_as_bytes(self, dtype: np.dtype[Any]) -> bool:
        """Whether each value of this type counts as a row of bytes."""
        kinds = "SV" if self.as_bytes else "V" if self.opaque_as_bytes else ""
        return dtype.kind in kinds and not dtype.names

    @property
    def is_split(self) -> bool:
        """Whether offsets cut it into rows."""
        return bool(self.row_splits or self.row_ends)

    def flat(self) -> DatasetKey:
        """The key of the same dataset, not cut into rows."""
        return self._replace(row_splits=None, row_ends=None)

    def within(self, group: str) -> str:
        """The path in the file, for a shard at `group`."""
        return posixpath.normpath(f"{group}/{self.path}" if group else self.path)

    def name(self, group: str = "") -> str:
        path = posixpath.normpath(f"/{self.path}") if self.or_at_root and group else self.within(group)
        return path if self.attribute is None else f"{'' if path == '.' else path}@{self.attribute}"


class H5pyReason(Enum):
    """A reason why a dataset is read through h5py, and not directly."""

    VIRTUAL = "virtual"
    COMPACT = "compact"
    TYPE = "type"
    OTHER_FILE = "stored in another file"
    FILTERS = "filters"
    UNUSUAL_EXTENT = "unusual extent"
    GROWS_ALONG_LATER_AXIS = "grows along a later axis"
    UNUSUAL_CHUNK_INDEX = "unusual chunk index"
    UNFILTERED_EDGES = "edge chunks may be unfiltered"
    NO_CHUNK_ITER = "too many chunks for this HDF5 to list"
    USER_BLOCK = "user block"
    FILL_VALUE = "fill value"


@dataclass(frozen=True)
class DatasetFormat:
    """The shape, type, chunks and filters of one dataset in one shard. Shards that store it alike share one."""

    shape: Shape
    dtype: np.dtype[Any]
    #: None if it is not chunked. Its table then has one line.
    chunks: Shape | None
    filters: tuple[Filter, ...] = ()
    #: One element, in the stored type, for chunks that were never written.
    fill: bytes = b""
    #: Why it is read through h5py, or None if it is read directly. Only a direct read has a chunk table.
    needs_h5py: H5pyReason | None = None
    #: Whether each element is itself a sequence of `dtype`, of any length.
    variable_length: bool = False
    #: Whether its rows or strings are read directly from the global heap. Its chunk table is then of their references.
    in_heap: bool = False
    #: Whether the scan took the values themselves, as it does with attributes and short text.
    inline: bool = False
    #: Why there is nothing to read, if that is so.
    fault: Cause | None = None
    #: What a convention says that its values stand for.
    meaning: Meaning | None = None
    #: The dataset that holds the values, by its path from the key's, where a convention puts them elsewhere.
    stored_at: str | None = None
    #: Whether its rows lie end to end in flat datasets. Its inline bytes are then their offsets, as int64.
    is_split: bool = False
    #: Whether its last axis is the bytes of one opaque value.
    is_opaque: bool = False

    @classmethod
    def unreadable(cls, cause: Cause) -> DatasetFormat:
        return cls((), np.dtype("u1"), None, fault=cause)

    @classmethod
    def derived(cls, shape: Shape) -> DatasetFormat:
        """The format of values that are made from other datasets. It is never read, and only its shape counts."""
        return cls(shape, np.dtype("u1"), None)

    def has_fault(self, *kinds: FaultKind) -> bool:
        return self.fault is not None and self.fault.kind in kinds

    def as_bytes(self) -> DatasetFormat:
        """The same, with a last axis of bytes in place of a fixed string or an opaque value."""
        size = self.dtype.itemsize
        return replace(
            self,
            shape=(*self.shape, size),
            dtype=np.dtype("u1"),
            chunks=self.chunks and (*self.chunks, size),
            is_opaque=self.dtype.kind == "V",
        )

    def of_references(self) -> DatasetFormat:
        """The format of the heap references that it stores in place of its elements."""
        return replace(self, dtype=REFERENCE_BYTES, variable_length=False, in_heap=False) if self.in_heap else self

    @property
    def is_text(self) -> bool:
        """Whether the elements are strings whose lengths are known only once they are read."""
        return self.dtype.kind == "U" and not self.inline


class ScannedDataset(NamedTuple):
    """The result of scanning one dataset in one shard."""

    format: DatasetFormat
    chunk_table: Integers = NO_TABLE
    inline_bytes: bytes = b""


@dataclass(frozen=True)
class DatasetIndex:
    """The index of one dataset in every shard, as columns.

    Shard i stores it as `formats[format_ids[i]]`. Its lines of `chunk_table` begin at `table_starts[i]`, and any inline
    values begin at `inline_starts[i]` of `inline_bytes`.
    """

    formats: tuple[DatasetFormat, ...]
    format_ids: Integers
    table_starts: Integers
    chunk_table: Integers
    inline_starts: Integers
    inline_bytes: NDArray[np.uint8]

    def __post_init__(self) -> None:
        for array in self.arrays:
            array.flags.writeable = False

    @property
    def arrays(self) -> tuple[NDArray[Any], ...]:
        return self.format_ids, self.table_starts, self.chunk_table, self.inline_starts, self.inline_bytes

    @classmethod
    def of(cls, shards: Sequence[ScannedDataset]) -> DatasetIndex:
        numbers: dict[DatasetFormat, int] = {}
        format_ids = np.array([numbers.setdefault(shard.format, len(numbers)) for shard in shards], np.int64)
        tables = [shard.chunk_table for shard in shards]
        inline = [shard.inline_bytes for shard in shards]
        return cls(
            tuple(numbers),
            format_ids,
            starts_of(list(map(len, tables))),
            np.concatenate([NO_TABLE, *tables]),
            starts_of(list(map(len, inline))),
            np.frombuffer(b"".join(inline), np.uint8),
        )

    @classmethod
    def join(cls, indexes: Sequence[DatasetIndex]) -> DatasetIndex:
        """One index of the shards of all of these, in order."""
        numbers: dict[DatasetFormat, int] = {}
        format_ids = []
        for index in indexes:
            new_ids = np.array([numbers.setdefault(each, len(numbers)) for each in index.formats], np.int64)
            format_ids.append(new_ids[index.format_ids])
        return cls(
            tuple(numbers),
            np.concatenate(format_ids),
            starts_of(np.concatenate([np.diff(index.table_starts) for index in indexes])),
            np.concatenate([index.chunk_table for index in indexes]),
            starts_of(np.concatenate([np.diff(index.inline_starts) for index in indexes])),
            np.concatenate([index.inline_bytes for index in indexes]),
        )

    def take(self, shards: Integers) -> DatasetIndex:
        used, format_ids = np.unique(self.format_ids[shards], return_inverse=True)
        lines, sizes = np.diff(self.table_starts)[shards], np.diff(self.inline_starts)[shards]
        return DatasetIndex(
            tuple(self.formats[number] for number in used),
            format_ids,
            starts_of(lines),
            self.chunk_table[ranges(self.table_starts[shards], lines)],
            starts_of(sizes),
            self.inline_bytes[ranges(self.inline_starts[shards], sizes)],
        )

    def without(self, shards: Flags, cause: Cause) -> DatasetIndex:
        """The same, with nothing to read in these shards."""
        if not shards.any():
            return self
        unreadable = DatasetIndex.of([ScannedDataset(DatasetFormat.unreadable(cause))])
        return DatasetIndex.join([self, unreadable]).take(np.where(shards, len(shards), np.arange(len(shards))))

    def per_shard(self, values: Sequence[int]) -> Integers:
        """Spread a value for each format over the shards."""
        return np.array(values, np.int64)[self.format_ids]

    @property
    def unreadable(self) -> Flags:
        return self.per_shard([bool(dataset_format.fault) for dataset_format in self.formats]) > 0

    def format_of(self, shard: int) -> DatasetFormat:
        return self.formats[self.format_ids.item(shard)]

    def has(self, shard: int, scanned: ScannedDataset) -> bool:
        """Whether this is what the index holds for a shard."""
        table = self.chunk_table[self.table_starts[shard] : self.table_starts[shard + 1]]
        inline = self.inline_bytes[self.inline_starts[shard] : self.inline_starts[shard + 1]]
        is_alike = scanned.format == self.format_of(shard) and scanned.inline_bytes == inline.tobytes()
        return is_alike and np.array_equal(scanned.chunk_table, table)

    def inline_values(self, shard: int) -> NDArray[Any]:
        """What the scan took from a shard."""
        dataset_format = self.format_of(shard)
        return np.ndarray(dataset_format.shape, dataset_format.dtype, self.inline_bytes, self.inline_starts.item(shard))

    @property
    def row_offsets(self) -> Integers:
        """For split rows, each shard's offsets in turn: where its rows start, and then where the last one ends."""
        return self.inline_bytes.view(np.int64)


@dataclass(frozen=True)
class ShardIndex:
    """The result of a scan: the shards, their files' versions, and the index of each dataset in them.

    Every list and array has an entry for each shard. The shards of one file are neighbours.
    """

    paths: list[str]
    #: The shard's path in its file, or "" if it is the whole file.
    groups: list[str]
    versions: Integers
    datasets: dict[DatasetKey, DatasetIndex]
    linked_files: dict[str, LinkedFiles]

    def __post_init__(self) -> None:
        self.versions.flags.writeable = False

    def __len__(self) -> int:
        return len(self.paths)

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardIndex, (self.paths, self.groups, self.versions, self.datasets, self.linked_files)

    @cached_property
    def file_of_shard(self) -> Integers:
        """For each shard, the first shard in the same file, whose number stands for that file."""
        first: dict[str, int] = {}
        return np.array([first.setdefault(path, shard) for shard, path in enumerate(self.paths)], np.int64)

    @cached_property
    def files(self) -> Integers:
        """One shard of each file."""
        return np.flatnonzero(self.file_of_shard == np.arange(len(self)))

    @classmethod
    def join(cls, indexes: Sequence[ShardIndex]) -> ShardIndex:
        if len(indexes) == 1:
            return indexes[0]
        linked_files: dict[str, LinkedFiles] = {}
        for index in indexes:
            for path, others in index.linked_files.items():
                linked_files[path] = tuple(dict.fromkeys(linked_files.get(path, ()) + others))
        return cls(
            [path for index in indexes for path in index.paths],
            [group for index in indexes for group in index.groups],
            np.concatenate([index.versions for index in indexes]),
            {
                dataset_key: DatasetIndex.join([index.datasets[dataset_key] for index in indexes])
                for dataset_key in indexes[0].datasets
            },
            linked_files,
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
            self.versions[chosen],
            {dataset_key: dataset_index.take(chosen) for dataset_key, dataset_index in self.datasets.items()},
            {path: self.linked_files[path] for path in paths if path in self.linked_files},
        )

    def where(self, shard: int) -> str:
        """A shard in words."""
        return f"{self.groups[shard]!r} in {self.paths[shard]}" if self.groups[shard] else self.paths[shard]

    def range_reader(self, options: ReadOptions, counters: ReadCounters) -> RangeReader:
        """A reader of the shards' files, which knows each by the number of its first shard."""
        files = FileList(self.paths, self.versions, self.files)
        return storage_for(self.paths[0]).range_reader(files, options, counters)

    def require_unchanged(self, shard: int) -> None:
        path = self.changed_file(shard)
        if path is None:
            return
        what = "the file" if path == self.paths[shard] else f"{path}, which it refers to,"
        if not storage_for(path).exists(path):
            raise ReadError(Cause(FaultKind.CHANGED, f"{what} has been removed since it was scanned"))
        cure = "make a new loader, or start its server again, to read it as it is"
        raise ReadError(Cause(FaultKind.CHANGED, f"{what} has changed since it was scanned; {cure}"))

    @cached_property
    def watch(self) -> FileWatch:
        """What this process has found of the files since the scan."""
        return FileWatch()

    def version_of(self, shard: int) -> FileVersion:
        return FileVersion._make(self.versions[shard].tolist())

    def changed_file(self, shard: int) -> str | None:
        """The path of whatever is no longer as it was scanned: the shard's file, or one that it draws on."""
        path, version = self.paths[shard], self.version_of(shard)
        if any(version) and not self.watch.is_unchanged(path, version):  # A paired file that is absent has no version.
            return path
        for other, version in self.linked_files.get(path, ()):
            if not self.watch.is_unchanged(other, version):
                return other
        return None
