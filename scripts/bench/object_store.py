"""Reading from an object store with a simulated latency, beside h5py over fsspec and LitData."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import os
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from bench.object_server import ObjectServer
from bench.ours import loader_for
from bench.peers import lit_data
from bench.peers.around_h5py import H5pyBatches, torch_epochs
from bench.peers.conversion import converted
from bench.timing import Effort, Epochs, Rate, first_epoch_rate, isolated, steady_rate
from bench.workloads import WORKERS, Reads, Workload, warm_paths

LATENCY_SECONDS = 0.03

_IMAGES = {
    "contiguous": Workload("store", 4, 8192, (64, 64, 3), "uint8", "contiguous", 64),
    "one to a gzip chunk": Workload("store", 4, 8192, (64, 64, 3), "uint8", "row", 64),
}
# fsspec's default reads 5 MiB ahead, which a shuffled read wastes.
_FSSPEC_CACHES = "none", "bytes"
_READ_SIZES = "64KiB", "128KiB", "256KiB", "512KiB", "1MiB", "2MiB", "4MiB"


@dataclass(frozen=True)
class _OverFsspec(Workload):
    """A workload whose peer opens URLs with fsspec."""

    cache_type: str = "none"

    def open(self, path: str) -> Any:
        source = importlib.import_module("fsspec").open(path, "rb", cache_type=self.cache_type).open()
        file = h5py.File(source, "r")
        return [file[name] for name in (*self.inputs, "y")]


def _urls(paths: list[str], data: Path, root: str = "s3:/") -> list[str]:
    return [f"{root}/{Path(path).relative_to(data)}" for path in paths]


def _first_epoch(workload: Workload, urls: list[str], options: dict[str, Any]) -> tuple[float, Rate]:
    """The seconds to tensorgen's first batch, and its first epoch's rate. Both count the scan."""
    with tempfile.TemporaryDirectory() as index_cache, contextlib.ExitStack() as stack:
        os.environ["TENSORGEN_CACHE"] = index_cache
        began, arrivals = time.perf_counter(), []

        def batches() -> Iterator[Any]:
            for batch in stack.enter_context(loader_for(workload, urls, storage_options=options)):
                arrivals.append(time.perf_counter() - began)
                yield batch

        rate = first_epoch_rate(lambda: batches, np.arange(workload.samples), workload.samples, workload.check(urls))
        return arrivals[0], rate


def _later_epochs(workload: Workload, urls: list[str], effort: Effort, changes: dict[str, Any]) -> tuple[Rate, int]:
    """tensorgen's steady rate, and how many epochs it ran in all."""
    with loader_for(workload, urls, **changes) as loader:
        rate = steady_rate(lambda: loader, np.arange(workload.samples), effort)
        return rate, loader.state_dict()["epoch"]


def _h5py_rate(workload: Workload, urls: list[str], cache_type: str, effort: Effort) -> float:
    """The rate of h5py over fsspec on a part of an epoch, once its workers have opened the files."""
    over_fsspec = _OverFsspec(**asdict(workload), cache_type=cache_type)
    reader = H5pyBatches(over_fsspec, urls, Reads.BY_SAMPLE)
    batches = iter(torch_epochs(reader, np.arange(workload.samples), workload.batch)())
    list(itertools.islice(batches, WORKERS))
    began = time.perf_counter()
    count = sum(len(labels) for _, labels in itertools.islice(batches, WORKERS * effort.rounds))
    return count / (time.perf_counter() - began)


def _litdata_first_epoch(workload: Workload, urls: list[str], address: str) -> Rate:
    # With no keys, boto3 would ask a cloud's metadata address for some.
    os.environ.update(AWS_ACCESS_KEY_ID="key", AWS_SECRET_ACCESS_KEY="secret", AWS_EC2_METADATA_DISABLED="true")
    options = {"endpoint_url": address, "aws_access_key_id": "key", "aws_secret_access_key": "secret"}
    lit_data.import_litdata()
    # It has no setting that lets its client use plain HTTP.
    importlib.import_module("litdata.streaming.downloader")._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    with tempfile.TemporaryDirectory() as chunks:

        def start() -> Epochs:
            return lit_data.epochs(workload, urls, cache_dir=chunks, storage_options=options)

        return first_epoch_rate(start, np.arange(workload.samples), workload.samples, workload.check(urls))


def _compared(workload: Workload, data: Path, server: ObjectServer, effort: Effort) -> Iterator[str]:
    paths = warm_paths(workload, data)
    urls, options = _urls(paths, data), server.storage_options
    server.log.clear()
    rate, epochs = isolated(_later_epochs, workload, urls, effort, {"storage_options": options})
    requests = len(server.log) / epochs / workload.samples
    fetched = sum(request.size for request in server.log) / epochs / sum(map(os.path.getsize, paths))
    yield f"{rate} samples a second, {requests:.3f} requests a sample, {fetched:.2f} times the stored bytes an epoch"
    if importlib.util.find_spec("fsspec") and importlib.util.find_spec("aiohttp"):
        addresses = _urls(paths, data, server.address)
        for cache_type in _FSSPEC_CACHES:
            theirs = isolated(_h5py_rate, workload, addresses, cache_type, effort, with_torch=True)
            yield f"{rate.median / theirs:,.0f} times h5py over fsspec with cache_type={cache_type!r} ({theirs:,.1f})"
    else:
        yield "h5py over fsspec is skipped, since fsspec or aiohttp is not installed"
    runs = [isolated(_first_epoch, workload, urls, options) for _ in range(effort.rounds)]
    first = Rate([rate.median for _, rate in runs])
    yield f"the first batch within {max(seconds for seconds, _ in runs):.1f} s, and {first} in the first epoch"
    if importlib.util.find_spec("litdata"):
        chunks = _urls(isolated(converted, paths, "litdata", lit_data.convert), data)
        arguments = workload, chunks, server.address
        rounds = [isolated(_litdata_first_epoch, *arguments, with_torch=True).median for _ in range(effort.rounds)]
        yield f"{first.median / Rate(rounds).median:.2f} times LitData's first epoch ({Rate(rounds)})"
    else:
        yield "LitData is skipped, since it is not installed"


def store(data: Path, effort: Effort) -> Iterator[str]:
    with ObjectServer(data, LATENCY_SECONDS) as server:
        for name, workload in _IMAGES.items():
            for line in _compared(workload if effort.seconds else workload.shrunk(), data, server, effort):
                yield f"{name}: {line}"


def read_size(data: Path, effort: Effort) -> Iterator[str]:
    workload = _IMAGES["contiguous"] if effort.seconds else _IMAGES["contiguous"].shrunk()
    urls = _urls(warm_paths(workload, data), data)
    with ObjectServer(data, LATENCY_SECONDS) as server:
        for size in _READ_SIZES:
            changes = {"storage_options": server.storage_options, "read_size": size}
            rate, _ = isolated(_later_epochs, workload, urls, effort, changes)
            yield f"read_size={size}: {rate} samples a second"
