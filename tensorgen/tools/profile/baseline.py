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
    blend, settings = plan.recipe.samples, plan.recipe.settings
    order = Order(int(blend.starts[-1]), settings.batch_size, shuffle=settings.shuffle, seed=settings.seed)
    count, began = 0, time.monotonic()
    with contextlib.closing(_BaselineReader()) as files:
        for step in range(len(order) if one_epoch else 1 << 62):
            batch = []
            for sample in order.batch(*divmod(step, len(order))).samples.tolist():
                part = blend.part_of(sample)
                shard, row = blend.parts[part].locate(np.array([sample - blend.starts[part]]))
                with contextlib.suppress(Exception):  # A faulty sample is the loader's to report, or to skip.
                    batch.append(files.read(blend.parts[part].base, shard.item(), row.item()))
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

    def read(self, base: SampleSet, shard: int, row: int) -> list[Any]:
        numbering, values = base.frame.numbering, []
        dependents: dict[Any, Any] = {}
        for origin in (base.origins[number] for number in base.needed):
            index = base.indexes[origin.index if isinstance(origin, Hdf5Source) else 0]
            group = index.groups[shard]
            if isinstance(origin, FunctionSource):
                more = [numbering.index(shard, row)] if origin.indexed else []
                more = [dependents, False, False] if isinstance(origin.function, TensorMapReader) else more
                file = self._file(index.paths[shard])[0]
                values.append(origin.function(file[group] if group else file, *more))
            elif isinstance(origin, Hdf5Source) and not origin.source.column.storage(shard).fault:
                (file, datasets), want = self._file(index.paths[shard]), origin.source.want
                if want.attribute is not None:
                    values.append(file[dataset_path(file, group, want)].attrs[want.attribute])
                    continue
                if (group, want) not in datasets:
                    datasets[group, want] = h5py.Dataset(
                        open_dataset(file, dataset_path(file, group, want)), readonly=True
                    )
                values.append(datasets[group, want][_selection(origin, numbering.index(shard, row), row, shard)])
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


def _selection(origin: Hdf5Source, index: Any, row: int, shard: int) -> Any:
    axis, patch = origin.source.geometry(shard).axis, origin.source.view.patch
    if patch:
        cuts = iter(index)
        return tuple(next(cuts) if size else slice(None) for size in patch)
    if origin.offsets is not None:
        index = slice(max(row + int(origin.offsets.min()), 0), max(row + int(origin.offsets.max()) + 1, 1))
    return () if axis is None else (*[slice(None)] * axis, index)
