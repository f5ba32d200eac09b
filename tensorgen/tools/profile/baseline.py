"""The loop that one would write with h5py alone: one process, a sample at a time, with the files kept open."""

from __future__ import annotations

import contextlib
import time
from collections import OrderedDict
from typing import Any

import h5py
import numpy as np

from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.hdf5.finder import dataset_path
from tensorgen.hdf5.index import ShardIndex
from tensorgen.hdf5.links import open_dataset
from tensorgen.hdf5.opening import open_hdf5
from tensorgen.hdf5.plugins import load_plugins
from tensorgen.order.order import Order
from tensorgen.plan.plan import Plan
from tensorgen.samples.read_function import SampleCall
from tensorgen.samples.sample_set import SampleSet
from tensorgen.storage.open_files import descriptor_limit
from tensorgen.util.arrays import Integers

_MOST_FILES = 512


def baseline_rate(plan: Plan, seconds: float, *, one_epoch: bool) -> float:
    """Samples a second, for reading and stacking alone: no field's steps and no transform."""
    mixture, settings = plan.job_spec.mixture, plan.job_spec.settings
    order = Order(int(mixture.starts[-1]), settings.batch_size, shuffle=settings.shuffle, seed=settings.seed)
    count, began = 0, time.monotonic()
    with contextlib.closing(_BaselineReader()) as files:
        for step in range(len(order) if one_epoch else 1 << 62):
            batch = []
            for sample in order.batch(*divmod(step, len(order))).samples.tolist():
                component = mixture.component_of(sample)
                shard, row = mixture.components[component].locate(np.array([sample - mixture.starts[component]]))
                with contextlib.suppress(Exception):  # A faulty sample is the loader's to report, or to skip.
                    batch.append(files.read(mixture.components[component].sample_set, shard.item(), row.item()))
                count += 1
                if time.monotonic() - began >= seconds:
                    return count / (time.monotonic() - began)
            for column in zip(*batch, strict=False):
                with contextlib.suppress(ValueError):  # They differ in shape.
                    np.stack(column)
    return count / (time.monotonic() - began)


class _BaselineReader:
    def __init__(self) -> None:
        load_plugins()
        self._open: OrderedDict[str, tuple[h5py.File, dict[Any, h5py.Dataset]]] = OrderedDict()

    def read(self, sample_set: SampleSet, shard: int, row: int) -> list[Any]:
        locator, values = sample_set.sample_index.locator, []
        call = SampleCall(locator, shard, row, {}, augment=False, caching=False)
        for source in (sample_set.sources[number] for number in sample_set.used_sources):
            if source.function is not None:
                index = sample_set.indexes[0]
                file, group = self._file(index.paths[shard])[0], index.groups[shard]
                values.append(
                    source.function.callable(file[group] if group else file, *source.function.arguments(call))
                )
            for dataset in source.datasets:
                if not dataset.index.format_of(shard).fault:
                    selection = _selection(dataset, source.offsets, locator.h5py_index(shard, row), row, shard)
                    values.append(self._value(sample_set.indexes[dataset.index_number], shard, dataset, selection))
        return values

    def _value(self, index: ShardIndex, shard: int, dataset: ShardedDataset, selection: Any) -> Any:
        (file, opened), group, key = self._file(index.paths[shard]), index.groups[shard], dataset.key
        if key.attribute is not None:
            return file[dataset_path(file, group, key)].attrs[key.attribute]
        if (group, key) not in opened:
            opened[group, key] = h5py.Dataset(open_dataset(file, dataset_path(file, group, key)), readonly=True)
        return opened[group, key][selection]

    def close(self) -> None:
        for file, _ in self._open.values():
            file.close()

    def _file(self, path: str) -> tuple[h5py.File, dict[Any, h5py.Dataset]]:
        if path not in self._open:
            if len(self._open) >= min(_MOST_FILES, descriptor_limit() // 2):
                self._open.popitem(last=False)[1][0].close()
            self._open[path] = open_hdf5(path, isolated=False), {}
        return self._open[path]


def _selection(dataset: ShardedDataset, offsets: Integers | None, index: Any, row: int, shard: int) -> Any:
    """What takes one sample out of an h5py dataset."""
    axis, patch = dataset.geometry(shard).axis, dataset.sample_slice.patch
    if patch:
        cuts = iter(index)
        return tuple(next(cuts) if size else slice(None) for size in patch)
    if offsets is not None:
        index = slice(max(row + int(offsets.min()), 0), max(row + int(offsets.max()) + 1, 1))
    return () if axis is None else (*[slice(None)] * axis, index)
