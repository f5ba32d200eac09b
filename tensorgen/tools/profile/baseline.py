"""The baseline of a profile: a plain h5py loop in one process, which reads a sample at a time and keeps files open."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections import OrderedDict
from typing import Any

import h5py
import numpy as np

from tensorgen.hdf5.bit_fields import read_attribute, readable
from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.hdf5.finder import dataset_path
from tensorgen.hdf5.index import ShardIndex
from tensorgen.hdf5.links import open_dataset
from tensorgen.hdf5.opening import open_hdf5
from tensorgen.hdf5.plugins import load_plugins
from tensorgen.order.order import Order
from tensorgen.plan.plan import Plan
from tensorgen.samples.episode_locator import EpisodeLocator
from tensorgen.samples.read_function import SampleCall
from tensorgen.samples.sample_set import SampleSet
from tensorgen.samples.value_source import ValueSource
from tensorgen.storage.open_files import descriptor_limit
from tensorgen.util.arrays import Integers

_MOST_FILES = 512


def baseline_rate(plan: Plan, seconds: float, *, one_epoch: bool) -> float:
    """Run the plain loop for `seconds`, or to the end of `one_epoch` if that is sooner, and return samples a second.

    It only reads and stacks. No field's processing and no transform is run.
    """
    mixture, settings = plan.job_spec.mixture, plan.job_spec.settings
    order = Order(int(mixture.starts[-1]), settings.batch_size, shuffle=settings.shuffle, seed=settings.seed)
    count = 0
    began = time.monotonic()
    with contextlib.closing(_BaselineReader()) as reader:
        steps = range(len(order)) if one_epoch else itertools.count()
        for step in steps:
            batch = []
            for sample in order.batch(*divmod(step, len(order))).samples.tolist():
                component = mixture.component_of(sample)
                shard, row = mixture.components[component].locate(np.array([sample - mixture.starts[component]]))
                with contextlib.suppress(Exception):  # A faulty sample is the loader's to report, or to skip.
                    batch.append(reader.read(mixture.components[component].sample_set, shard.item(), row.item()))
                count += 1
                if time.monotonic() - began >= seconds:
                    return count / (time.monotonic() - began)
            for column in zip(*batch, strict=False):
                with contextlib.suppress(ValueError):  # They differ in shape.
                    np.stack(column)
    return count / (time.monotonic() - began)


class _BaselineReader:
    """A reader of single samples through h5py, which keeps files and datasets open as a careful user would."""

    def __init__(self) -> None:
        load_plugins()
        #: By path, oldest first: each open file, and its open datasets.
        self._open_files: OrderedDict[str, tuple[h5py.File, dict[Any, h5py.Dataset]]] = OrderedDict()

    def read(self, sample_set: SampleSet, shard: int, row: int) -> list[Any]:
        """Return a sample's values from each dataset and function. Those from tables need no reading."""
        locator = sample_set.sample_index.locator
        values = []
        call = SampleCall(locator, shard, row, {}, augment=False, caching=False)
        for source in (sample_set.sources[number] for number in sample_set.used_sources):
            if source.function is not None:
                index = sample_set.indexes[0]
                file, _ = self._file(index.paths[shard])
                group = index.groups[shard]
                values.append(
                    source.function.callable(file[group] if group else file, *source.function.arguments(call))
                )
            for dataset in source.datasets:
                if not dataset.index.format_of(shard).fault:
                    index = sample_set.indexes[dataset.index_number]
                    if isinstance(locator, EpisodeLocator):
                        keys = _episode_keys(source, dataset, locator, shard, row)
                    else:
                        keys = {shard: _h5py_key(dataset, source.offsets, locator.h5py_index(shard, row), row, shard)}
                    values += [self._read_dataset(index, each, dataset, key) for each, key in keys.items()]
        return values

    def _read_dataset(self, index: ShardIndex, shard: int, dataset: ShardedDataset, h5py_key: Any) -> Any:
        file, open_datasets = self._file(index.paths[shard])
        group = index.groups[shard]
        key = dataset.key
        if key.attribute is not None:
            return read_attribute(file[dataset_path(file, group, key)], key.attribute)
        if (group, key) not in open_datasets:
            open_datasets[group, key] = readable(open_dataset(file, dataset_path(file, group, key)))
        return open_datasets[group, key][h5py_key]

    def close(self) -> None:
        for file, _ in self._open_files.values():
            file.close()

    def _file(self, path: str) -> tuple[h5py.File, dict[Any, h5py.Dataset]]:
        if path not in self._open_files:
            if len(self._open_files) >= min(_MOST_FILES, descriptor_limit() // 2):
                _, (oldest_file, _) = self._open_files.popitem(last=False)
                oldest_file.close()
            self._open_files[path] = open_hdf5(path, isolated=False), {}
        return self._open_files[path]


def _episode_keys(
    source: ValueSource, dataset: ShardedDataset, locator: EpisodeLocator, shard: int, row: int
) -> dict[int, Any]:
    """For each shard that a window takes rows from, the subscript of those rows."""
    axis = dataset.sample_slice.axis
    if axis is None:
        return {shard: ()}
    sample = locator.located(locator.first_sample_from(np.array([shard]), np.array([row])))
    shards, rows = source.shards_to_read(sample).ravel(), source.rows_to_read(sample).ravel()
    keys = {}
    for each in np.unique(shards).tolist():
        shape, own = dataset.index.format_of(each).shape, rows[shards == each]
        before: list[Any] = [slice(None)] * (axis % len(shape))
        if dataset.sample_slice.flattens:
            *episode, own = np.unravel_index(own, shape[: axis + 1])
            before = [position.item(0) for position in episode]
        keys[each] = (*before, slice(int(own.min()), int(own.max()) + 1))
    return keys


def _h5py_key(dataset: ShardedDataset, offsets: Integers | None, index: Any, row: int, shard: int) -> Any:
    """Return the subscript that takes one sample out of an h5py dataset: a patch, some rows, or all of it."""
    axis = dataset.geometry(shard).axis
    patch = dataset.sample_slice.patch
    if patch:
        cuts = iter(index)
        return tuple(next(cuts) if size else slice(None) for size in patch)
    if offsets is not None:
        index = slice(max(row + int(offsets.min()), 0), max(row + int(offsets.max()) + 1, 1))
    return () if axis is None else (*[slice(None)] * axis, index)
