"""`Samples` as the dataset of PyTorch's own `DataLoader`, against a dataset that is written by hand around h5py."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bench.timing import Effort, isolated
from bench.workloads import WORKERS, WORKLOADS, Workload, warm_paths
from tensorgen import Samples


class _H5pyDataset:
    """The usual dataset, written with care: each process opens a file once, and keeps its datasets."""

    def __init__(self, workload: Workload, paths: list[str]) -> None:
        self._workload = workload
        self._paths = paths
        self._open: dict[int, Any] = {}

    def __len__(self) -> int:
        return self._workload.samples

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        file, row = divmod(index, self._workload.rows or 1)
        if file not in self._open:
            self._open[file] = self._workload.open(self._paths[file])
        x, y = self._open[file]
        return x[row], y[row]


def _rate(batches: Iterator[Any], seconds: float) -> float:
    """Samples a second. Raises unless the last batch has its own labels' data."""
    count, began = 0, time.perf_counter()
    while not count or time.perf_counter() - began < seconds:
        x, y = next(batches)
        count += np.asarray(y).size
    elapsed, labels = time.perf_counter() - began, np.asarray(y).ravel()
    if (np.asarray(x).reshape(len(labels), -1)[:, 0] != labels % 256).any():
        raise AssertionError("A sample does not have its own data.")
    return count / elapsed


def _ratios(workload: Workload, paths: list[str], effort: Effort, workers: int | None) -> list[float]:
    """Each round's ratio, in a `DataLoader` with so many workers or, for None, by one index at a time."""
    import torch
    from torch.utils import data

    def endless(source: Any) -> Iterator[Any]:
        order = itertools.cycle(np.random.default_rng(0).permutation(len(source)).tolist())
        if workers is None:
            return map(source.__getitem__, order)
        context = "fork" if workers else None
        options: dict[str, Any] = {"sampler": order, "num_workers": workers, "multiprocessing_context": context}
        batches: Iterator[Any] = iter(data.DataLoader(source, workload.batch, **options))
        return batches

    torch.set_num_threads(1)
    contenders = endless(Samples(paths, "x", "y", num_workers=0)), endless(_H5pyDataset(workload, paths))
    rounds = [[_rate(batches, effort.seconds / 2) for batches in contenders] for _ in range(effort.rounds + 1)]
    return [ours / theirs for ours, theirs in rounds[1:]]


def dataset(data: Path, effort: Effort) -> Iterator[str]:
    for name in "rows", "images", "autochunk":
        workload = WORKLOADS[name] if effort.seconds else WORKLOADS[name].shrunk()
        paths = warm_paths(workload, data)
        for label, workers in (f"{WORKERS} workers", WORKERS), ("no workers", 0), ("samples[i]", None):
            ratios = isolated(_ratios, workload, paths, effort, workers, with_torch=True)
            yield (
                f"{name}, {label}: {statistics.median(ratios):.2f} times an h5py Dataset "
                f"({min(ratios):.2f} to {max(ratios):.2f})"
            )
