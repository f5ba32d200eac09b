"""The limit: two processes that only copy or inflate the stored bytes, and deliver nothing."""

from __future__ import annotations

import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import deflate
import h5py
import numpy as np

from bench.timing import Effort, Rate
from bench.workloads import WORKERS, Workload


def limit_rate(workload: Workload, paths: list[str], effort: Effort) -> Rate:
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(WORKERS, context, _keep, (context.Barrier(WORKERS),)) as executor:
        futures = [executor.submit(_rates, workload, paths[part::WORKERS], effort) for part in range(WORKERS)]
        return Rate([sum(rates) for rates in zip(*(future.result() for future in futures), strict=True)])


_barriers: list[Any] = []


def _keep(barrier: Any) -> None:
    _barriers.append(barrier)


def _rates(workload: Workload, paths: list[str], effort: Effort) -> list[float]:
    one_pass = _copier(workload, paths) if workload.storage == "contiguous" else _inflater(workload, paths)
    one_pass()
    rates = []
    for _ in range(effort.rounds):
        _barriers[0].wait()
        began, passes = time.perf_counter(), 0
        while not passes or time.perf_counter() - began < effort.seconds:
            one_pass()
            passes += 1
        rates.append(passes * len(paths) * (workload.rows or 1) / (time.perf_counter() - began))
    return rates


def _copier(workload: Workload, paths: list[str]) -> Callable[[], None]:
    assert workload.rows
    shards = []
    for path in paths:
        with h5py.File(path, "r") as file:
            offset, shape = file["x"].id.get_offset(), file["x"].shape
        shards.append(np.asarray(np.memmap(path, workload.dtype, "r", offset, shape)))
    batches = np.random.default_rng(0).permutation(workload.rows).reshape(-1, workload.batch)
    out = np.empty((workload.batch, *workload.shape), workload.dtype)

    def one_pass() -> None:
        for rows in batches:
            for shard in shards:
                shard.take(rows, axis=0, out=out, mode="clip")

    return one_pass


def _inflater(workload: Workload, paths: list[str]) -> Callable[[], None]:
    chunks = []
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        with h5py.File(path, "r") as file:
            for dataset in file.values():
                if dataset.chunks:
                    found: list[Any] = []
                    dataset.id.chunk_iter(found.append)
                    size = int(np.prod(dataset.chunks)) * dataset.dtype.itemsize
                    chunks += [(descriptor, chunk.size, chunk.byte_offset, size) for chunk in found]

    def one_pass() -> None:
        for descriptor, stored, offset, size in chunks:
            deflate.zlib_decompress(os.pread(descriptor, stored, offset), size)

    return one_pass
