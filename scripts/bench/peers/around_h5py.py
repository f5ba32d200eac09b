"""Loaders around h5py, written as a careful user would: files kept open in each worker, and workers kept alive."""

from __future__ import annotations

import functools
import itertools
import multiprocessing.util
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bench.check import Integers
from bench.timing import Epochs
from bench.workloads.base import WORKERS, Batch, Reads, Workload


class H5pyBatches:
    """A function from the numbers of samples to their batch. It opens each file when it first needs it."""

    def __init__(self, workload: Workload, paths: list[str], way: Reads, *, tuned: bool = False) -> None:
        self.way = way
        self.weights = workload.weights()
        self._workload = workload
        self._paths = paths
        self._collate = workload.tuned_collate(paths) if tuned else workload.collate(paths)
        self._open: dict[int, Any] = {}

    def __call__(self, samples: Sequence[int]) -> Batch:
        x, *others, labels = self._workload.read(self._opened, samples, self.way)
        return [self._collate(x), *map(np.asarray, others)], np.asarray(labels)

    def _opened(self, number: int) -> Any:
        if number not in self._open:
            self._open[number] = self._workload.open(self._paths[number])
        return self._open[number]


class _BlockSampler:
    """A sampler of batches that are made of shuffled runs of 16 consecutive samples."""

    def __init__(self, samples: Integers, batch: int) -> None:
        self._runs, self._batch = samples.reshape(-1, 16), batch
        self._rng = np.random.default_rng(0)

    def __iter__(self) -> Iterator[list[int]]:
        yield from (self._rng.permutation(self._runs).reshape(-1, self._batch).tolist())


def torch_epochs(read: H5pyBatches, samples: Integers, batch: int, *, pinned: bool = False) -> Epochs:
    import torch
    from torch.utils import data

    class Batches(data.Dataset):  # type: ignore[misc]
        def __getitem__(self, numbers: list[int]) -> Batch:
            return read(numbers)

    torch.set_num_threads(1)
    if read.way is Reads.RUNS:
        sampler = data.SubsetRandomSampler([range(start, start + batch) for start in samples[::batch].tolist()])
    elif read.way is Reads.SHORT_RUNS:
        sampler = _BlockSampler(samples, batch)
    elif read.weights is not None:
        sampler = data.BatchSampler(data.WeightedRandomSampler(read.weights.tolist(), len(samples)), batch, False)
    else:
        sampler = data.BatchSampler(data.SubsetRandomSampler(samples.tolist()), batch, False)
    loader = data.DataLoader(
        Batches(),
        sampler=sampler,
        batch_size=None,
        num_workers=WORKERS,
        persistent_workers=True,
        pin_memory=pinned and torch.cuda.is_available(),
        multiprocessing_context="fork",
    )
    return lambda: loader


def grain_epochs(read: H5pyBatches, samples: Integers, batch: int) -> Epochs:
    import grain
    from absl import flags  # type: ignore[import-untyped,import-not-found,unused-ignore]

    flags.FLAGS.mark_as_parsed()
    dataset = grain.MapDataset.source(samples.tolist()).shuffle(seed=0).repeat().batch(batch).map(read)
    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)  # h5py has one lock, so threads only cost.
    workers = grain.MultiprocessingOptions(num_workers=WORKERS, per_worker_buffer_size=2)
    batches = iter(dataset.to_iter_dataset(options).mp_prefetch(workers))
    return lambda: itertools.islice(batches, len(samples) // batch)


def keras_epochs(read: H5pyBatches, samples: Integers, batch: int) -> Epochs:
    """An endless `PyDataset`, as with `steps_per_epoch`. Keras would start a finite one's workers anew each epoch."""
    multiprocessing.set_start_method("fork", force=True)
    import keras
    from keras.src.trainers.data_adapters import get_data_adapter

    steps = len(samples) // batch

    @functools.lru_cache(2)
    def order(epoch: int) -> Integers:
        return np.random.default_rng(epoch).permutation(samples).reshape(steps, batch)

    class Batches(keras.utils.PyDataset):  # type: ignore[misc]
        num_batches = None

        def __getitem__(self, index: int) -> Batch:
            return read(order(index // steps)[index % steps].tolist())

    # What fit() does, without a model.
    adapter = get_data_adapter(Batches(workers=WORKERS, use_multiprocessing=True))
    adapter.on_epoch_begin()
    multiprocessing.util.Finalize(None, adapter.on_epoch_end, exitpriority=100)
    batches = adapter.get_numpy_iterator()
    return lambda: itertools.islice(batches, steps)
