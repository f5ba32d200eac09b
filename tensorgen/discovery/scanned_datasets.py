"""The scanned datasets of a request, shard by shard, in the samples' own files and in those paired with them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorgen.conventions.registry import conventions_of
from tensorgen.discovery.requested import DatasetAccess, KeyChoices, accesses_of
from tensorgen.discovery.root_paths import look_at_roots
from tensorgen.discovery.scanner import Scanner
from tensorgen.errors import ConfigError
from tensorgen.faults import Cause, Fault, FaultKind, error_for
from tensorgen.fields.field import Field
from tensorgen.hdf5 import repacked
from tensorgen.hdf5.finder import NO_GROUP
from tensorgen.hdf5.index import DatasetFormat, DatasetIndex, DatasetKey, ScannedDataset, ShardIndex
from tensorgen.hdf5.scan import ScanResult
from tensorgen.samples.file_set import FileSet
from tensorgen.util.arrays import Flags, Integers
from tensorgen.util.file_names import full_name
from tensorgen.util.urls import told_apart, with_access_of


@dataclass(frozen=True)
class ScannedDatasets:
    """The shard indexes of the datasets that some fields read, in the samples' own files and in paired ones.

    `scan_fields` makes it, and `Discovery` narrows it as shards are left out.
    """

    #: By a field's `file`, which is None for the samples' own. All have the same shards, in the same order.
    indexes: dict[Any, ShardIndex]
    choices: KeyChoices
    #: For each path with a leading slash that both a file's root and one of its groups have, the warning.
    warnings: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.sample_files)

    @property
    def sample_files(self) -> ShardIndex:
        """The index of the samples' own files."""
        return self.indexes[None]

    def accesses(self, field: Field) -> list[tuple[DatasetAccess, str | None]]:
        return accesses_of(field, self.choices)

    def dataset_index(self, access: DatasetAccess) -> DatasetIndex:
        return self.indexes[access.file_rule].datasets[access.key]

    def fault(self, access: DatasetAccess, shard: int, cause: Cause) -> Fault:
        index = self.indexes[access.file_rule]
        return Fault(index.paths[shard], access.key.name(index.groups[shard]), None, cause)

    def take(self, shards: Integers) -> ScannedDatasets:
        """A copy with only these shards, numbered afresh."""
        return replace(self, indexes={file_rule: index.take(shards) for file_rule, index in self.indexes.items()})

    def only(self, used: Flags) -> ScannedDatasets:
        """A copy that keeps every shard's number, but has nothing to read in those that are not `used`."""
        indexes = {}
        for file_rule, index in self.indexes.items():
            datasets = {key: dataset_index.without(~used, NO_GROUP) for key, dataset_index in index.datasets.items()}
            indexes[file_rule] = replace(index, datasets=datasets)
        return replace(self, indexes=indexes)


def scan_fields(
    scanner: Scanner, file_set: FileSet, fields: Sequence[Field], like: ShardIndex | None = None
) -> tuple[ScannedDatasets, list[Fault]]:
    """Scan the files for the datasets of these fields, and give the faults of the files that do not open.

    With `like`, the result has just the shards of that index, and there are no faults. Another scan follows where a
    path with a leading slash turns out to lie at the root, and where records turn out to be unreadable as a whole.
    """
    scanned, faults = _scan(scanner, file_set, fields, like, KeyChoices())
    warnings: tuple[str, ...] = ()
    if file_set.has_groups and len(scanned):
        at_root, warnings = look_at_roots(scanner, scanned.indexes, fields)
        if at_root:
            like = scanned.sample_files  # What the root has makes no sample of a child that was none.
            scanned, _ = _scan(scanner, file_set, fields, like, KeyChoices(at_root))
    mixed = frozenset(
        (access.file_rule, access.key)
        for field in fields
        for access, member in scanned.accesses(field)
        if member is not None
        and any(
            dataset_format.has_fault(FaultKind.MIXED_RECORDS)
            for dataset_format in scanned.dataset_index(access).formats
        )
    )
    if mixed:
        scanned, later_faults = _scan(scanner, file_set, fields, like, scanned.choices._replace(mixed_records=mixed))
        faults = later_faults if like is None else faults
    indexes = {rule: _with_companions(scanner, file_set, index) for rule, index in scanned.indexes.items()}
    return replace(scanned, indexes=indexes, warnings=warnings), faults


def with_dataset(scanner: Scanner, file_set: FileSet, scanned: ScannedDatasets, key: DatasetKey) -> ScannedDatasets:
    """A copy whose index of the samples' own files has one more dataset, which no field reads."""
    index = scanned.sample_files
    shards = _file_set_of(index.paths, index.groups, has_groups=file_set.has_groups)
    datasets = index.datasets | _scan_again(scanner, shards, (key,), index).datasets
    return replace(scanned, indexes=scanned.indexes | {None: replace(index, datasets=datasets)})


def _with_companions(scanner: Scanner, file_set: FileSet, index: ShardIndex) -> ShardIndex:
    """The index, with the other datasets that conventions and split rows read. A fault of one is its owner's too."""
    owned = [
        (key, meaning, companion)
        for key, dataset_index in index.datasets.items()
        for convention in conventions_of(dataset_index)
        for meaning in dict.fromkeys(each.meaning for each in dataset_index.formats)
        if meaning is not None and meaning.convention == convention.name
        for companion in convention.companions(key, meaning)
    ]
    flat_keys = [key.flat() for key in index.datasets if key.is_split]
    if not owned and not flat_keys:
        return index
    keys = tuple(dict.fromkeys([*(companion for *_, companion in owned), *flat_keys]))
    shards = _file_set_of(index.paths, index.groups, has_groups=file_set.has_groups)
    companions = _scan_again(scanner, shards, keys, index).datasets
    datasets = companions | index.datasets
    for key, meaning, companion in owned:
        for format_id, dataset_format in enumerate(companions[companion].formats):
            if dataset_format.fault:
                follows = datasets[key].per_shard([each.meaning == meaning for each in datasets[key].formats])
                cause = Cause(FaultKind.UNREADABLE, f"{companion.name()!r} cannot be read: {dataset_format.fault}")
                datasets[key] = datasets[key].without(
                    (companions[companion].format_ids == format_id) & (follows > 0), cause
                )
    return replace(index, datasets=datasets)


def _scan(
    scanner: Scanner,
    file_set: FileSet,
    fields: Sequence[Field],
    like: ShardIndex | None,
    choices: KeyChoices,
) -> tuple[ScannedDatasets, list[Fault]]:
    keys_by_rule: dict[Any, dict[DatasetKey, None]] = {None: {}}
    for field in fields:
        for access, _ in accesses_of(field, choices):
            keys_by_rule.setdefault(access.file_rule, {})[access.key] = None
    own_keys = keys_by_rule.pop(None)
    if not file_set.has_groups and not like:  # These tell whether the files are repacked.
        own_keys |= dict.fromkeys(repacked.DATASET_KEYS)
    faults: list[Fault] = []
    if like is None:
        own, faults = scanner.scan(file_set, tuple(own_keys))
    else:
        own = _scan_again(scanner, file_set, tuple(own_keys), like)
    indexes = {None: own}
    if not len(own):
        return ScannedDatasets(indexes, KeyChoices()), faults
    for file_rule, dataset_keys in keys_by_rule.items():
        indexes[file_rule] = _scan_paired(scanner, file_set, own, file_rule, tuple(dataset_keys))
    return ScannedDatasets(indexes, choices), faults


def _scan_again(
    scanner: Scanner, file_set: FileSet, dataset_keys: tuple[DatasetKey, ...], like: ShardIndex
) -> ShardIndex:
    """Index these datasets in the shards of `like`. It scans only if that lacks one, and refuses changed files."""
    if like.datasets.keys() >= set(dataset_keys):
        return replace(like, datasets={dataset_key: like.datasets[dataset_key] for dataset_key in dataset_keys})
    index = _aligned(scanner.scan(file_set, dataset_keys), dataset_keys, like.paths, like.groups)
    differing = np.flatnonzero((index.versions != like.versions).any(axis=1) & index.versions.any(axis=1))
    files = np.unique(like.file_of_shard[differing]).tolist()
    if changed := [file for file in files if not like.versions[file].any() or like.changed_file(file)]:
        cause = Cause(
            FaultKind.CHANGED, "the file has changed since it was scanned; make new Samples to read it as it is"
        )
        raise error_for(Fault(index.paths[changed[0]], None, None, cause))
    return index


def _scan_paired(
    scanner: Scanner, file_set: FileSet, own: ShardIndex, file_rule: Any, dataset_keys: tuple[DatasetKey, ...]
) -> ShardIndex:
    """An index of the files that `file_rule` pairs with those of `own`, shard for shard."""
    files = list(dict.fromkeys(own.paths))
    names = told_apart([with_access_of(paired_file(file_rule, path), path) for path in files])
    # Equal URLs must be one object, on which the version that is looked up is noted.
    distinct = {name: name for name in names}
    paired = {path: distinct[name] for path, name in zip(files, names, strict=True)}
    paths = [paired[path] for path in own.paths]
    scanned = scanner.scan(_file_set_of(paths, own.groups, has_groups=file_set.has_groups), dataset_keys)
    return _aligned(scanned, dataset_keys, paths, own.groups)


def _file_set_of(paths: list[str], groups: list[str], *, has_groups: bool) -> FileSet:
    """The file set of just these shards."""
    listed: dict[str, dict[str, None]] = {}
    for path, group in zip(paths, groups, strict=True):
        listed.setdefault(path, {})[group] = None
    return FileSet(list(listed), None, {path: list(names) for path, names in listed.items()} if has_groups else None)


def paired_file(rule: Any, path: str) -> str:
    """The file that a field's `file` pairs with this one."""
    if isinstance(rule, str):
        return rule
    if isinstance(rule, tuple):
        old, new = rule
        before, found, after = path.rpartition(old)
        if not found:
            raise ConfigError(f"file={rule} finds no {old!r} to replace in {path}.")
        return f"{before}{new}{after}"
    try:
        return full_name(os.fsdecode(rule(path)))
    except Exception as error:
        raise ConfigError(f"file must give a path for {path}, but: {type(error).__name__}: {error}") from error


def without_paired_files(files: list[str], fields: Sequence[Field]) -> list[str]:
    """The files, less those that a field's `file` pairs with another, unless none would remain.

    A folder or a glob finds the files of labels too, and those hold no samples of their own.
    """
    paired_files = set()
    for rule in {field._source_spec.file for field in fields} - {None}:
        for path in files:
            if isinstance(rule, tuple) and rule[0] not in path:  # It has nothing to replace.
                continue
            other = paired_file(rule, path)
            if other != path:
                paired_files.add(other)
    return [path for path in files if path not in paired_files] or files


def _aligned(
    scanned: ScanResult, dataset_keys: tuple[DatasetKey, ...], paths: list[str], groups: list[str]
) -> ShardIndex:
    """An index of just these shards, in this order. Those that the scan did not find have nothing to read."""
    index = scanned.shards
    if index.paths == paths and index.groups == groups:
        return index
    number_of = {shard: number for number, shard in enumerate(zip(index.paths, index.groups, strict=True))}
    absent = [shard for shard in dict.fromkeys(zip(paths, groups, strict=True)) if shard not in number_of]
    number_of.update(zip(absent, range(len(index), len(index) + len(absent)), strict=True))
    causes = {fault.file: fault.cause for fault in scanned.faults}
    versions = {index.paths[file]: index.versions[file].tolist() for file in index.files.tolist()}
    dataset_index = DatasetIndex.of(
        [ScannedDataset(DatasetFormat.unreadable(causes.get(path, NO_GROUP))) for path, _ in absent]
    )
    columns = index.versions.shape[1]
    absent_index = ShardIndex(
        [path for path, _ in absent],
        [group for _, group in absent],
        np.array([versions.get(path, [0] * columns) for path, _ in absent], np.int64).reshape(-1, columns),
        dict.fromkeys(dataset_keys, dataset_index),
        {},
    )
    return ShardIndex.join([index, absent_index]).take([number_of[shard] for shard in zip(paths, groups, strict=True)])
