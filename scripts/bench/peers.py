"""The other loaders, written as a careful user would: files kept open in each worker, and workers kept alive."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from bench.timing import Effort, Epochs, Rate, steady_rate, timed_epoch
from bench.workloads import SHUFFLE_BUFFER, WORKERS, Workload, drop_from_page_cache

Integers = NDArray[np.int64]
Batch = tuple[list[NDArray[Any]], NDArray[Any]]

_WARM_EPOCH_SECONDS, _COLD_EPOCH_SECONDS = 5, 20


class H5pyBatches:
    """Reads a batch with h5py: row by row, or with one sorted read of each file."""

    def __init__(self, workload: Workload, paths: list[str], sorted_reads: bool) -> None:
        self._workload = workload
        self._paths = paths
        self._sorted = sorted_reads
        self._names = [*workload.inputs, "y"]
        self._open: dict[int, Any] = {}

    def __call__(self, samples: Sequence[int]) -> Batch:
        rows = self._workload.rows
        if rows is None:
            parts = [[self._file(sample)[name][()][np.newaxis] for name in self._names] for sample in samples]
        elif self._sorted:
            shards, within = np.divmod(np.sort(samples), rows)
            parts = [[d[within[shards == shard]] for d in self._file(shard)] for shard in np.unique(shards)]
        else:
            parts = [[d[sample % rows][np.newaxis] for d in self._file(sample // rows)] for sample in samples]
        *inputs, labels = (np.concatenate(column) for column in zip(*parts, strict=True))
        return inputs, labels

    def _file(self, number: int) -> Any:
        if number not in self._open:
            # Where rows share chunks, HDF5's chunk cache gets as much memory as tensorgen's shuffle buffer.
            shared_chunks = self._workload.rows and self._workload.storage == "own"
            cache = SHUFFLE_BUFFER // WORKERS // len(self._paths) if shared_chunks else None
            file = h5py.File(self._paths[number], "r", rdcc_nbytes=cache)
            # An open dataset of a one-sample file would keep all its values, which is a cache of the data set.
            self._open[number] = [file[name] for name in self._names] if self._workload.rows else file
        return self._open[number]


def torch_epochs(read: H5pyBatches, samples: Integers, batch: int, *, pinned: bool = False) -> Epochs:
    import torch

    class Batches(torch.utils.data.Dataset):  # type: ignore[misc]
        def __getitem__(self, numbers: list[int]) -> Batch:
            return read(numbers)

    torch.set_num_threads(1)
    sampler = torch.utils.data.BatchSampler(torch.utils.data.SubsetRandomSampler(samples.tolist()), batch, False)
    loader = torch.utils.data.DataLoader(
        Batches(),
        sampler=sampler,
        batch_size=None,
        num_workers=WORKERS,
        persistent_workers=True,
        pin_memory=pinned and torch.cuda.is_available(),
        multiprocessing_context="fork",
    )
    return lambda: loader


def _grain(read: H5pyBatches, samples: Integers, batch: int) -> Epochs:
    import grain
    from absl import flags  # type: ignore[import-untyped,import-not-found,unused-ignore]

    flags.FLAGS.mark_as_parsed()
    dataset = grain.MapDataset.source(samples.tolist()).shuffle(seed=0).repeat().batch(batch).map(read)
    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)  # h5py has one lock, so threads only cost.
    workers = grain.MultiprocessingOptions(num_workers=WORKERS, per_worker_buffer_size=2)
    batches = iter(dataset.to_iter_dataset(options).mp_prefetch(workers))
    return lambda: itertools.islice(batches, len(samples) // batch)


def _keras(read: H5pyBatches, samples: Integers, batch: int) -> Epochs:
    os.environ["KERAS_BACKEND"] = "torch"
    multiprocessing.set_start_method("fork", force=True)
    import keras
    from keras.src.trainers.data_adapters import get_data_adapter

    rng = np.random.default_rng(0)

    class Batches(keras.utils.PyDataset):  # type: ignore[misc]
        order = rng.permutation(samples)

        def __len__(self) -> int:
            return len(samples) // batch

        def __getitem__(self, index: int) -> Batch:
            return read(self.order[index * batch : (index + 1) * batch].tolist())

        def on_epoch_end(self) -> None:
            self.order = rng.permutation(samples)

    adapter = get_data_adapter(Batches(workers=WORKERS, use_multiprocessing=True))

    def epoch() -> Iterator[Any]:  # What fit() does, without a model.
        adapter.on_epoch_begin()
        yield from adapter.get_numpy_iterator()
        adapter.on_epoch_end()

    return epoch


PEERS: dict[str, Callable[[H5pyBatches, Integers, int], Epochs]] = {
    "PyTorch": torch_epochs,
    "Grain": _grain,
    "Keras": _keras,
}


def _epoch_for(workload: Workload, paths: list[str], sorted_reads: bool, seconds: float) -> Integers:
    """All samples or, where they would take longer than this, a random choice of whole batches from all files."""
    shuffled = np.random.default_rng(0).permutation(workload.samples)
    read = H5pyBatches(workload, paths, sorted_reads)
    timings = []
    for _ in range(2):
        began = time.perf_counter()
        read(shuffled[: workload.batch].tolist())
        timings.append(time.perf_counter() - began)
    batches = max(int(seconds / min(timings)), 2) * WORKERS
    return np.sort(shuffled[: batches * workload.batch])


def warm_rate(peer: str, workload: Workload, paths: list[str], sorted_reads: bool, effort: Effort) -> Rate:
    samples = _epoch_for(workload, paths, sorted_reads, _WARM_EPOCH_SECONDS)
    epochs = PEERS[peer](H5pyBatches(workload, paths, sorted_reads), samples, workload.batch)
    return steady_rate(epochs, samples, effort)


def cold_rate(peer: str, workload: Workload, paths: list[str], sorted_reads: bool) -> float:
    """The first epoch, timed from its first batch, so that a peer's start costs it nothing."""
    samples = _epoch_for(workload, paths, sorted_reads, _COLD_EPOCH_SECONDS)
    drop_from_page_cache(paths)
    epochs = PEERS[peer](H5pyBatches(workload, paths, sorted_reads), samples, workload.batch)
    return (len(samples) - workload.batch) / timed_epoch(epochs, samples, from_first_batch=True)
