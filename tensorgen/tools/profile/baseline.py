"""The loop that one would write with h5py alone: one process, a sample at a time, with the files kept open."""

from __future__ import annotations

import contextlib
import time
from collections import OrderedDict
from typing import Any

import h5py
import numpy as np

from tensorgen.fields.tensor_maps import TensorMapReader
from tensorgen.hdf5.filters import load_plugins
from tensorgen.hdf5.finder import dataset_path
from tensorgen.hdf5.handles import descriptor_limit
from tensorgen.hdf5.links import open_dataset
from tensorgen.hdf5.opening import open_hdf5
from tensorgen.order.order import Order
from tensorgen.plan.plan import Plan
from tensorgen.samples.sample_set import SampleSet
from tensorgen.samples.value_sources import FunctionSource, Hdf5Source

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
        dependents: dict[Any, Any] = {}
        for source in (sample_set.sources[number] for number in sample_set.used_sources):
            index = sample_set.indexes[source.index_number if isinstance(source, Hdf5Source) else 0]
            group = index.groups[shard]
            if isinstance(source, FunctionSource):
                more = [locator.h5py_index(shard, row)] if source.indexed else []
                more = [dependents, False, False] if isinstance(source.function, TensorMapReader) else more
                file = self._file(index.paths[shard])[0]
                values.append(source.function(file[group] if group else file, *more))
            elif isinstance(source, Hdf5Source) and not source.dataset.index.format_of(shard).fault:
                (file, datasets), dataset_key = self._file(index.paths[shard]), source.dataset.key
                if dataset_key.attribute is not None:
                    values.append(file[dataset_path(file, group, dataset_key)].attrs[dataset_key.attribute])
                    continue
                if (group, dataset_key) not in datasets:
                    datasets[group, dataset_key] = h5py.Dataset(
                        open_dataset(file, dataset_path(file, group, dataset_key)), readonly=True
                    )
                values.append(
                    datasets[group, dataset_key][_selection(source, locator.h5py_index(shard, row), row, shard)]
                )
        return values

    def close(self) -> None:
        for file, _ in self._open.values():
            file.close()

    def _file(self, path: str) -> tuple[h5py.File, dict[Any, h5py.Dataset]]:
        if path not in self._open:
            if len(self._open) >= min(_MOST_FILES, descriptor_limit() // 2):
                self._open.popitem(last=False)[1][0].close()
            self._open[path] = open_hdf5(path, isolated=False), {}
        return self._open[path]


def _selection(source: Hdf5Source, index: Any, row: int, shard: int) -> Any:
    axis, patch = source.dataset.geometry(shard).axis, source.dataset.sample_slice.patch
    if patch:
        cuts = iter(index)
        return tuple(next(cuts) if size else slice(None) for size in patch)
    if source.offsets is not None:
        index = slice(max(row + int(source.offsets.min()), 0), max(row + int(source.offsets.max()) + 1, 1))
    return () if axis is None else (*[slice(None)] * axis, index)
