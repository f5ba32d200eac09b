"""Paths with a leading slash, where the shards are groups. Each is looked for in the group, and then at the root."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorgen.discovery.requested import KeyChoices, accesses_of
from tensorgen.discovery.scanner import Scanner
from tensorgen.faults import FaultKind
from tensorgen.fields.field import Field
from tensorgen.hdf5.index import DatasetIndex, DatasetKey, ShardIndex
from tensorgen.samples.file_set import FileSet
from tensorgen.util.arrays import Flags


def look_at_roots(
    scanner: Scanner, indexes: Mapping[Any, ShardIndex], fields: Sequence[Field]
) -> tuple[frozenset[tuple[Any, DatasetKey]], tuple[str, ...]]:
    """Find the fields' paths with a leading slash at the files' roots. `indexes` is what the groups have.

    Returns those that some group needs from its root, as `KeyChoices.at_root`, and a warning for each that both have.
    """
    keys_by_rule: dict[Any, dict[DatasetKey, None]] = {}
    for field in fields:
        for access, _ in accesses_of(field, KeyChoices()):
            if access.key.path in field._source_spec.rooted_paths:
                keys_by_rule.setdefault(access.file_rule, {})[access.key] = None
    at_root = set()
    warnings = []
    for file_rule, dataset_keys in keys_by_rule.items():
        index = indexes[file_rule]
        is_group = np.array(list(map(bool, index.groups)))
        for dataset_key, root_has in _roots_have(scanner, index, tuple(dataset_keys)).items():
            group_has = _is_present(index.datasets[dataset_key])
            if (root_has & ~group_has).any():
                at_root.add((file_rule, dataset_key))
            if (both := root_has & group_has & is_group).any():
                warnings.append(_both_have(index, int(both.argmax()), dataset_key))
    return frozenset(at_root), tuple(warnings)


def root_hint(scanner: Scanner, index: ShardIndex, dataset_key: DatasetKey) -> str | None:
    """The words of the error for what no group has, if a file's root has it."""
    if not any(index.groups):
        return None
    root_has = _roots_have(scanner, index, (dataset_key,))[dataset_key]
    if not root_has.any():
        return None
    shard = int(root_has.argmax())
    return (
        f"No group such as {index.where(shard)} has {dataset_key.name()!r}, but the file's root does. "
        f"For that one, pass {_field_text(dataset_key, posixpath.normpath('/' + dataset_key.path))}."
    )


def _roots_have(scanner: Scanner, index: ShardIndex, dataset_keys: tuple[DatasetKey, ...]) -> dict[DatasetKey, Flags]:
    """For each key, and for each shard, whether the root of its file has that."""
    roots = scanner.scan(FileSet(list(dict.fromkeys(index.paths))), dataset_keys).shards
    number_of = {path: number for number, path in enumerate(roots.paths)}
    files = [number_of.get(path, -1) for path in index.paths]
    return {key: np.append(_is_present(roots.datasets[key]), False)[files] for key in dataset_keys}


def _is_present(dataset_index: DatasetIndex) -> Flags:
    """For each shard, whether it has the dataset, be that sound or not."""
    return dataset_index.per_shard([not each.has_fault(FaultKind.ABSENT) for each in dataset_index.formats]) > 0


def _both_have(index: ShardIndex, shard: int, dataset_key: DatasetKey) -> str:
    upwards = posixpath.relpath(f"/{dataset_key.path}", f"/{index.groups[shard]}")
    return (
        f"Both {index.where(shard)} and that file's root have {dataset_key.name()!r}, and the group's is read. If that "
        f"is meant, pass {_field_text(dataset_key, dataset_key.path)}. For the root's, pass "
        f"{_field_text(dataset_key, upwards)}."
    )


def _field_text(dataset_key: DatasetKey, path: str) -> str:
    """How a user writes the field that reads this at `path`."""
    return repr(path) if dataset_key.attribute is None else f"Field({path!r}, attribute={dataset_key.attribute!r})"
