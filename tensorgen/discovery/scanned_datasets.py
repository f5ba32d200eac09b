"""The scanned datasets of a request, shard by shard, in the samples' own files and in those paired with them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorgen.discovery.requested import DatasetAccess, accesses_of
from tensorgen.discovery.scanner import Scanner
from tensorgen.errors import ConfigError
from tensorgen.faults import (
    Cause,
    Fault,
    FaultKind,
    error_for,
)
from tensorgen.fields.field import Field
from tensorgen.hdf5 import repacked
from tensorgen.hdf5.finder import NO_GROUP
from tensorgen.hdf5.index import DatasetFormat, DatasetIndex, DatasetKey, ScannedDataset, ShardIndex
from tensorgen.hdf5.scan import ScanResult
from tensorgen.samples.file_set import FileSet
from tensorgen.util.arrays import Flags, Integers


@dataclass(frozen=True)
class ScannedDatasets:
    #: By a field's `file`, which is None for the samples' own. All have the same shards, in the same order.
    indexes: dict[Any, ShardIndex]
    #: The datasets whose records cannot be read whole.
    mixed_records: frozenset[tuple[Any, DatasetKey]]

    def __len__(self) -> int:
        return len(self.own)

    @property
    def own(self) -> ShardIndex:
        return self.indexes[None]

    def accesses(self, field: Field) -> list[tuple[DatasetAccess, str | None]]:
        return accesses_of(field, self.mixed_records)

    def dataset_index(self, access: DatasetAccess) -> DatasetIndex:
        return self.indexes[access.file_rule].datasets[access.key]

    def fault(self, access: DatasetAccess, shard: int, cause: Cause) -> Fault:
        index = self.indexes[access.file_rule]
        return Fault(index.paths[shard], access.key.name(index.groups[shard]), None, cause)

    def take(self, shards: Integers) -> ScannedDatasets:
        return replace(self, indexes={file_rule: index.take(shards) for file_rule, index in self.indexes.items()})

    def only(self, used: Flags) -> ScannedDatasets:
        """With nothing to read in the other shards."""
        indexes = {
            file_rule: replace(
                index, datasets={dataset_key: c.without(~used, NO_GROUP) for dataset_key, c in index.datasets.items()}
            )
            for file_rule, index in self.indexes.items()
        }
        return replace(self, indexes=indexes)


def scan_fields(
    scanner: Scanner, file_set: FileSet, fields: Sequence[Field], like: ShardIndex | None = None
) -> tuple[ScannedDatasets, list[Fault]]:
    """Scan for the fields. The faults are of files that do not open, unless the shards are given by `like`."""
    holdings, faults = _scan(scanner, file_set, fields, like, frozenset())
    mixed = frozenset(
        (access.file_rule, access.key)
        for field in fields
        for access, member in holdings.accesses(field)
        if member is not None
        and any(
            dataset_format.has_fault(FaultKind.MIXED_RECORDS)
            for dataset_format in holdings.dataset_index(access).formats
        )
    )
    return _scan(scanner, file_set, fields, like, mixed) if mixed else (holdings, faults)


def _scan(
    scanner: Scanner,
    file_set: FileSet,
    fields: Sequence[Field],
    like: ShardIndex | None,
    mixed: frozenset[tuple[Any, DatasetKey]],
) -> tuple[ScannedDatasets, list[Fault]]:
    dataset_keys: dict[Any, dict[DatasetKey, None]] = {None: {}}
    for field in fields:
        for access, _ in accesses_of(field, mixed):
            dataset_keys.setdefault(access.file_rule, {})[access.key] = None
    own_keys = tuple(
        dataset_keys.pop(None) | dict.fromkeys(() if file_set.has_groups or like else repacked.DATASET_KEYS)
    )
    if like is None:
        own, faults = scanner.scan(file_set, own_keys)
    elif not like.datasets.keys() >= set(own_keys):
        own, faults = _aligned(scanner.scan(file_set, own_keys), own_keys, like.paths, like.groups), []
        for shard in np.flatnonzero((own.versions != like.versions).any(axis=1) & own.versions.any(axis=1))[
            :1
        ].tolist():
            cause = Cause(
                FaultKind.CHANGED, "the file has changed since it was scanned; make new Samples to read it as it is"
            )
            raise error_for(Fault(own.paths[shard], None, None, cause))
    else:
        own, faults = replace(like, datasets={dataset_key: like.datasets[dataset_key] for dataset_key in own_keys}), []
    indexes = {None: own}
    for file_rule, wanted in dataset_keys.items() if len(own) else ():
        found = {path: paired_file(file_rule, path) for path in dict.fromkeys(own.paths)}
        paths = [found[path] for path in own.paths]
        listed: dict[str, dict[str, None]] = {}
        for path, group in zip(paths, own.groups, strict=True):
            listed.setdefault(path, {})[group] = None
        groups = {path: list(names) for path, names in listed.items()} if file_set.has_groups else None
        scanned = scanner.scan(FileSet(list(listed), None, groups), tuple(wanted))
        indexes[file_rule] = _aligned(scanned, tuple(wanted), paths, own.groups)
    return ScannedDatasets(indexes, mixed if len(own) else frozenset()), faults


def paired_file(rule: Any, path: str) -> str:
    """The file that a field's `file` pairs with this one."""
    if isinstance(rule, str):
        return rule
    if isinstance(rule, tuple):
        before, found, after = path.rpartition(rule[0])
        if not found:
            raise ConfigError(f"file={rule} finds no {rule[0]!r} to replace in {path}.")
        return f"{before}{rule[1]}{after}"
    try:
        return os.path.abspath(os.fsdecode(rule(path)))
    except Exception as error:
        raise ConfigError(f"file must give a path for {path}, but: {type(error).__name__}: {error}") from error


def without_paired_files(files: list[str], fields: Sequence[Field]) -> list[str]:
    """A folder or a glob finds the files of labels too, and those hold no samples of their own."""
    paired_files = set()
    for rule in {field._source_spec.file for field in fields} - {None}:
        for path in files:
            if (not isinstance(rule, tuple) or rule[0] in path) and (other := paired_file(rule, path)) != path:
                paired_files.add(other)
    return [path for path in files if path not in paired_files] or files


def _aligned(
    scanned: ScanResult, dataset_keys: tuple[DatasetKey, ...], paths: list[str], groups: list[str]
) -> ShardIndex:
    """An index of just these shards. Those that were not found have nothing to read."""
    index = scanned.shards
    if index.paths == paths and index.groups == groups:
        return index
    place = {shard: number for number, shard in enumerate(zip(index.paths, index.groups, strict=True))}
    absent = [shard for shard in dict.fromkeys(zip(paths, groups, strict=True)) if shard not in place]
    place.update(zip(absent, range(len(index), len(index) + len(absent)), strict=True))
    causes = {fault.file: fault.cause for fault in scanned.faults}
    versions = {index.paths[file]: index.versions[file].tolist() for file in index.files.tolist()}
    dataset_index = DatasetIndex.of(
        [ScannedDataset(DatasetFormat.unreadable(causes.get(path, NO_GROUP))) for path, _ in absent]
    )
    rest = ShardIndex(
        [path for path, _ in absent],
        [group for _, group in absent],
        np.array([versions.get(path, [0] * 4) for path, _ in absent], np.int64).reshape(-1, 4),
        dict.fromkeys(dataset_keys, dataset_index),
        {},
    )
    return ShardIndex.join([index, rest]).take([place[shard] for shard in zip(paths, groups, strict=True)])
