"""The stored rows that derived sources are made from, for a dataset whose type or width differs among the shards."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from tensorgen.discovery.schema import DatasetSchema
from tensorgen.fields.array_spec import PartialShape
from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.hdf5.finder import NO_GROUP
from tensorgen.hdf5.index import DatasetFormat, DatasetKey, ShardIndex
from tensorgen.hdf5.sample_slice import SampleSlice
from tensorgen.util.arrays import DType, Integers


def shards_by_forms(
    index: ShardIndex, keys: Sequence[DatasetKey], shards: Integers
) -> dict[tuple[Hashable, ...], Integers]:
    """Divide some shards by the forms that their rows of these datasets have."""
    datasets = [index.datasets[key] for key in keys]
    format_ids = np.stack([dataset.format_ids[shards] for dataset in datasets], axis=1)
    divided: dict[tuple[Hashable, ...], list[int]] = {}
    forms_of: dict[tuple[int, ...], tuple[Hashable, ...]] = {}
    for shard, ids in zip(shards.tolist(), map(tuple, format_ids.tolist()), strict=True):
        if ids not in forms_of:
            forms_of[ids] = tuple(row_form(dataset.format_of(shard)) for dataset in datasets)
        divided.setdefault(forms_of[ids], []).append(shard)
    return {forms: np.array(alike) for forms, alike in divided.items()}


def row_form(dataset_format: DatasetFormat) -> Hashable:
    """What formats must agree in for their rows to share an array: all but the number of rows and widths of text."""
    return dataset_format.fault, dataset_format.shape[1:], _without_widths(dataset_format.dtype)


def dataset_of_form(
    index: ShardIndex, key: DatasetKey, sample_slice: SampleSlice, form: Hashable
) -> tuple[ShardedDataset, PartialShape | None]:
    """A dataset in only those shards whose rows have this form, and the shape of a row."""
    whole = index.datasets[key]
    alike = whole.without(whole.per_shard([row_form(each) != form for each in whole.formats]) > 0, NO_GROUP)
    dataset, shape = DatasetSchema(replace(index, datasets={key: alike}), key, sample_slice).dataset(())
    if dataset.dtype.names:
        dataset = replace(dataset, dtype=_widest([each.dtype for each in alike.formats if not each.fault]))
    return dataset, shape


def _without_widths(dtype: DType) -> Hashable:
    if dtype.names:
        return tuple((name, dtype[name].shape, _without_widths(dtype[name].base)) for name in dtype.names)
    return "S" if dtype.kind == "S" else dtype.newbyteorder("=")


def _widest(record_types: list[DType]) -> DType:
    """The type that holds records of all these types, which differ only in their widths of text."""
    members = {name: [each[name] for each in record_types] for name in record_types[0].names or ()}
    return np.dtype([(name, max(types, key=lambda each: each.itemsize)) for name, types in members.items()])
