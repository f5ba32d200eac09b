"""Batches from a server and from Dask, over loopback. Every process shares this machine's cores."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from bench.contest import Contest
from bench.ours import loader_for, warm_rate
from bench.timing import Effort, Rate, in_turns, isolated, steady_rate, timed_epoch
from bench.workloads import SHUFFLE_BUFFER, WORKERS, WORKLOADS, Workload, warm_paths
from tensorgen import Loader, connect
from tensorgen.service.client import ServerAddress

_CLIENTS = 8


@contextlib.contextmanager
def _server(workload: Workload, paths: list[str], transport: str = "tcp") -> Iterator[tuple[ServerAddress, int]]:
    with tempfile.TemporaryDirectory() as folder:
        where = ["tcp://127.0.0.1:0", "--key", f"{folder}/key"] if transport == "tcp" else [f"ipc://{folder}/socket"]
        loader = f"Loader({paths}, {workload.inputs}, 'y', shuffle_buffer={SHUFFLE_BUFFER}, num_workers=0)"
        Path(folder, "recipe.py").write_text(f"from tensorgen import Loader\ndef train(): return {loader}\n")
        command = [sys.executable, "-m", "tensorgen", "serve", f"{folder}/recipe.py:train", "--workers", str(WORKERS)]
        with subprocess.Popen(
            [*command, "--bind", *where], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as process:
            try:
                assert process.stdout is not None
                address = process.stdout.readline().decode().split()[-1]
                yield connect(address, f"{folder}/key.client" if transport == "tcp" else None), process.pid
            finally:
                process.terminate()


def _served_rate(workload: Workload, paths: list[str], transport: str, effort: Effort) -> Rate:
    with _server(workload, paths, transport) as (server, _), Loader(server, batch_size=workload.batch) as loader:
        return steady_rate(lambda: loader, np.arange(workload.samples), effort)


def _cpu_seconds(pid: int | None = None) -> Any:
    """Of the main thread, and of the others."""
    process = psutil.Process(pid)
    main = next(t.user_time + t.system_time for t in process.threads() if t.id == process.pid)
    return np.array([main, sum(process.cpu_times()[:2]) - main])


def _cpu_a_batch(loader: Loader, workload: Workload, effort: Effort, pids: list[int | None]) -> Any:
    """Milliseconds of each process's main thread, and of its others."""
    epoch = partial(timed_epoch, lambda: loader, np.arange(workload.samples))
    epochs = math.ceil(effort.rounds * effort.seconds / epoch()) or 1
    before = np.array(list(map(_cpu_seconds, pids)))
    for _ in range(epochs):
        epoch()
    return (np.array(list(map(_cpu_seconds, pids))) - before) * 1000 / (epochs * len(loader))


def _served_costs(workload: Workload, paths: list[str], effort: Effort) -> Any:
    with _server(workload, paths) as (server, pid), Loader(server, batch_size=workload.batch) as loader:
        return _cpu_a_batch(loader, workload, effort, [pid, None])


def _one_of_many(server: ServerAddress, batch_size: int, seed: int, barrier: Any, seconds: float) -> float:
    with Loader(server, batch_size=batch_size, seed=seed) as loader:
        sizes = (len(y) for _ in itertools.count() for _, y in loader)
        barrier.wait(60)
        began, count = time.monotonic(), 0
        for size in sizes:  # Every client is busy for a second before it counts, and for a second after.
            elapsed = time.monotonic() - began
            count += size * (1 < elapsed <= 1 + seconds)
            if elapsed > 2 + seconds:
                break
    return count / seconds


def _crowd(server: ServerAddress, batch_sizes: list[int], effort: Effort) -> list[float]:
    context, seconds = multiprocessing.get_context("spawn"), max(effort.rounds * effort.seconds, 0.5)
    with context.Manager() as manager, ProcessPoolExecutor(len(batch_sizes), context) as pool:
        barrier = manager.Barrier(len(batch_sizes))
        runs = [pool.submit(_one_of_many, server, size, n, barrier, seconds) for n, size in enumerate(batch_sizes)]
        return [run.result() for run in runs]


def _batch_megabytes(workload: Workload) -> float:
    return workload.batch * math.prod(workload.shape) * np.dtype(workload.dtype).itemsize / 1e6


def served(data: Path, effort: Effort) -> Iterator[str]:
    workload = WORKLOADS["images"]
    paths = warm_paths(workload, data)
    ways = [partial(_served_rate, workload, paths, transport) for transport in ("tcp", "ipc")]
    local, tcp, ipc = in_turns(effort, partial(warm_rate, workload, paths), *ways)
    name, peer = Contest(workload, paths, effort).peer_alone()
    yield f"images, samples a second: {local} with local workers, and {peer} with the best local peer ({name})"
    for label, rate in ("encrypted TCP", tcp), ("IPC", ipc):
        yield f"over {label}: {rate}, which is {rate.median / peer.median:.1f}x that peer"
    (loop, sending), (_, receiving) = isolated(_served_costs, workload, paths, effort)
    yield (
        f"CPU for a batch of {_batch_megabytes(workload):.2f} MB over TCP: {loop:.2f} ms in the server's loop, "
        f"{sending:.2f} ms to encrypt and send, and {receiving:.2f} ms to receive and decrypt"
    )
    with _server(workload, paths) as (server, _):
        for label, sizes in (
            ("alike", [workload.batch] * _CLIENTS),
            ("with batches of 16 to 256", [16, 32, 64, 256] * 2),
        ):
            rates = _crowd(server, sizes, effort)
            yield (
                f"{_CLIENTS} clients {label}: {sum(rates):,.0f} in all, and each has {min(rates) / np.mean(rates):.0%} "
                f"to {max(rates) / np.mean(rates):.0%} of an even share"
            )


@contextlib.contextmanager
def _on_dask(workload: Workload, paths: list[str]) -> Iterator[Loader]:
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=WORKERS,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster) as client,
        loader_for(workload, paths, engine=client, num_workers="auto") as loader,
    ):
        yield loader


def _dask_rate(workload: Workload, paths: list[str], effort: Effort) -> Rate:
    with _on_dask(workload, paths) as loader:
        return steady_rate(lambda: loader, np.arange(workload.samples), effort)


def _dask_costs(workload: Workload, paths: list[str], effort: Effort) -> tuple[float, int]:
    with _on_dask(workload, paths) as loader:
        return _cpu_a_batch(loader, workload, effort, [None]).sum(), loader.stats.chunks_decoded


def dask(data: Path, effort: Effort) -> Iterator[str]:
    for workload in WORKLOADS["ecg"], WORKLOADS["autochunk"]:
        paths = warm_paths(workload, data)
        local, cluster = in_turns(effort, partial(warm_rate, workload, paths), partial(_dask_rate, workload, paths))
        cost, chunks = isolated(_dask_costs, workload, paths, effort)
        with loader_for(workload, paths) as loader:
            for _ in range(2):
                timed_epoch(lambda: loader, np.arange(workload.samples))
        yield (
            f"{workload.name}, samples a second: {cluster} on Dask, which is {cluster.median / local.median:.0%} of "
            f"{local} with local workers, decoding {chunks / loader.stats.chunks_decoded:.2f}x as many chunks"
        )
        yield (
            f"CPU for a batch of {_batch_megabytes(workload):.2f} MB in the trainer's process, with the scheduler: "
            f"{cost:.1f} ms"
        )
