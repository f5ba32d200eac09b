"""Measurements besides throughput: training, starting, scale and memory. Each yields lines to print."""

from __future__ import annotations

import itertools
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import psutil

from bench.as_dataset import dataset
from bench.long_tables import ids, table
from bench.object_store import read_size, store
from bench.ours import loader_for, warm_rate
from bench.remote import dask, served
from bench.timing import Effort, in_turns, isolated, steady_rate, timed_epoch
from bench.waiting import waits
from bench.workloads import AS_STORED, WORKERS, WORKLOADS, Workload, warm_paths
from tensorgen import Loader

Scenario = Callable[[Path, Effort], Iterator[str]]

_COHORT = Workload("cohort", 10_000, None, (64, 2), "float32", "own", 64)


def _megabytes(loader: Loader, *, parent: bool = True) -> float:
    """Private memory, and shared memory counted once. Mapped files are the page cache's, and are left out."""
    total = 0
    for pid in [os.getpid()] * parent + loader.worker_pids:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        total += sum(int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))
    return total * 1024 / 1e6


def _fit_shares(backend: str, paths: list[str], rounds: int) -> tuple[list[float], float]:
    os.environ.update(KERAS_BACKEND=backend, TF_CPP_MIN_LOG_LEVEL="3")
    import keras

    from tensorgen import TensorGenerator

    workload = WORKLOADS["rows"]
    train = TensorGenerator(paths, "x", "y", batch_size=workload.batch, num_workers=WORKERS)
    batch = tuple(array.copy() for array in train.batch(0))

    class Replay(keras.utils.PyDataset):  # type: ignore[misc]
        def __len__(self) -> int:
            return len(train)

        def __getitem__(self, index: int) -> Any:
            return batch

    layers = keras.layers
    model = keras.Sequential(
        [keras.Input(workload.shape), layers.Flatten(), layers.Dense(128, activation="relu"), layers.Dense(1)]
    )
    model.compile("adam", "mae")

    def seconds(data: Any) -> float:
        began = time.perf_counter()
        model.fit(data, verbose=0)
        return time.perf_counter() - began

    pairs = [(seconds(Replay()), seconds(train)) for _ in range(2 * rounds + 1)][1:]
    assert train.stats.samples == workload.samples
    return [replay / ours for replay, ours in pairs], statistics.median(replay for replay, _ in pairs) / len(train)


def fit(data: Path, effort: Effort) -> Iterator[str]:
    paths = warm_paths(WORKLOADS["rows"], data)
    for backend in "tensorflow", "jax", "torch":
        shares, step = isolated(_fit_shares, backend, paths, effort.rounds)
        yield (
            f"{backend}: {statistics.median(shares):.0%} of the speed on one batch replayed from memory "
            f"({min(shares):.0%} to {max(shares):.0%}), with steps of {step * 1000:.1f} ms"
        )


def _start_seconds(workload: Workload, paths: list[str]) -> tuple[float, float]:
    """To the first batch, with an empty index cache and then with a filled one."""
    times = []
    with tempfile.TemporaryDirectory() as os.environ["TENSORGEN_CACHE"]:
        for _ in range(2):
            began = time.perf_counter()
            with loader_for(workload, paths) as loader:
                next(iter(loader))
                times.append(time.perf_counter() - began)
    return times[0], times[1]


def start(data: Path, effort: Effort) -> Iterator[str]:
    for workload in *AS_STORED, _COHORT:
        first, second = isolated(_start_seconds, workload, warm_paths(workload, data))
        yield (
            f"{workload.name} ({workload.files:,} files): first batch after {first:.2f} s, "
            f"and after {second:.2f} s on a second start ({first / second:.1f}x)"
        )


def _billion(path: str) -> str:
    began = time.perf_counter()
    with Loader(path, batch_size=256, num_workers=WORKERS) as loader:
        batches = iter(loader)
        next(batches)
        seconds = time.perf_counter() - began
        for _ in itertools.islice(batches, 100):
            pass
        return f"first batch after {seconds:.2f} s; {_megabytes(loader):.0f} MB in all processes after 100 more"


def billion(data: Path, effort: Effort) -> Iterator[str]:
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    creation.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    with tempfile.TemporaryDirectory(dir=data) as folder:
        with h5py.File(f"{folder}/billion.h5", "w") as file:  # A sparse file, which takes no room.
            for name, shape in (b"x", (10**9, 16)), (b"y", (10**9,)):
                h5py.h5d.create(file.id, name, h5py.h5t.IEEE_F32LE, h5py.h5s.create_simple(shape), creation)
        yield f"a billion contiguous rows: {isolated(_billion, f'{folder}/billion.h5')}"


def _cost(workload: Workload, paths: list[str], effort: Effort) -> tuple[float, float]:
    with loader_for(workload, paths, shuffle_buffer="8MiB") as loader:
        rate = steady_rate(lambda: loader, np.arange(workload.samples), effort)
        return 1e6 / rate.median, _megabytes(loader)


def scale(data: Path, effort: Effort) -> Iterator[str]:
    rows = Workload("scale", 4, 16384, (128, 2), "float32", "contiguous", 256)
    chunks = Workload("scale", 4, 4096, (16, 16, 3), "uint8", "row", 64)
    blocks = Workload("scale", 4, 2048, (32, 32, 3), "uint8", "own", 64)
    for what, small, large in (
        ("shards", rows, replace(rows, files=40)),
        ("rows", rows, replace(rows, rows=163840)),
        ("one-row chunks", chunks, replace(chunks, rows=40960)),
        ("many-row chunks", blocks, replace(blocks, files=40)),
        ("one-sample files", replace(_COHORT, files=1000), _COHORT),
    ):
        (time_1, memory_1), (time_10, memory_10) = (
            isolated(_cost, workload, warm_paths(workload, data), effort) for workload in (small, large)
        )
        yield (
            f"ten times the {what}: {time_1:.2f} to {time_10:.2f} µs a sample ({time_10 / time_1:.2f}x), "
            f"{memory_1:.0f} to {memory_10:.0f} MB"
        )


def _many_files(workload: Workload, paths: list[str]) -> str:
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    with loader_for(workload, paths) as loader:
        sizes = []
        for _ in range(4):
            timed_epoch(lambda: loader, np.arange(workload.samples))
            sizes.append(f"{_megabytes(loader, parent=False):.0f}")
    return f"{workload.files:,} files under a limit of 1,024: the workers hold {', '.join(sizes)} MB after each epoch"


def files(data: Path, effort: Effort) -> Iterator[str]:
    workload = replace(_COHORT, files=100_000)
    yield isolated(_many_files, workload, workload.paths(data))


def workers(data: Path, effort: Effort) -> Iterator[str]:
    effort = effort._replace(seconds=2 * effort.seconds)  # Eight workers on few cores take longer to settle.
    for workload in AS_STORED:
        paths = warm_paths(workload, data)
        two, eight = in_turns(effort, *(partial(warm_rate, workload, paths, workers=count) for count in (2, 8)))
        yield f"{workload.name}: 8 workers give {eight.median / two.median:.0%} of what 2 do ({eight} and {two})"
    with loader_for(workload, paths, num_workers=8) as loader:
        next(iter(loader))
        processes = list(map(psutil.Process, loader.worker_pids))
        used = []
        for _ in range(2):
            time.sleep(5)
            used.append(sum(sum(process.cpu_times()[:2]) for process in processes))
    yield f"8 idle workers use {used[1] - used[0]:.2f} s of CPU in 5 s"


def _large_batches(paths: list[str]) -> str:
    with loader_for(WORKLOADS["volumes"], paths, batch_size=24, num_workers=8) as loader:
        peak = max(_megabytes(loader) for _ in range(6) for _ in loader)
    return f"batches of 100 MB with 8 workers: at most {peak:,.0f} MB in all processes"


def memory(data: Path, effort: Effort) -> Iterator[str]:
    yield isolated(_large_batches, WORKLOADS["volumes"].paths(data))


def stalls(data: Path, effort: Effort) -> Iterator[str]:
    workload = WORKLOADS["autochunk"]
    paths = warm_paths(workload, data)
    for step in 0.005, 0:
        pauses = []
        with loader_for(workload, paths) as loader:
            for _ in range(4):
                began = time.perf_counter()
                for _ in loader:
                    pauses.append((time.perf_counter() - began) * 1000)
                    time.sleep(step)
                    began = time.perf_counter()
        yield (
            f"autochunk with steps of {step * 1000:.0f} ms: the first batch takes {pauses[0]:.0f} ms, and later ones "
            f"{np.mean(pauses[1:]):.1f} ms on average and {max(pauses[1:]):.0f} ms at most"
        )


SCENARIOS: dict[str, Scenario] = {
    scenario.__name__: scenario
    for scenario in (
        fit,
        start,
        billion,
        scale,
        files,
        table,
        ids,
        workers,
        memory,
        stalls,
        waits,
        dataset,
        served,
        dask,
        store,
        read_size,
    )
}
