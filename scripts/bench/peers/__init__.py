"""The other loaders, and their rates on a workload."""

from __future__ import annotations

import importlib
import importlib.util
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from bench.check import Integers
from bench.page_cache import drop_from_page_cache, load_into_page_cache
from bench.peers import lit_data, tf_data
from bench.peers.around_h5py import H5pyBatches, grain_epochs, keras_epochs, torch_epochs
from bench.peers.conversion import Convert, converted
from bench.timing import Effort, Epochs, Rate, first_epoch_rate, steady_rate
from bench.workloads import WORKERS, Reads, Workload

_COLD_EPOCH_SECONDS = 20


class Trial(NamedTuple):
    """What a peer is timed on."""

    #: The files that it reads.
    files: list[str]
    #: The numbers of its epoch's samples.
    samples: Integers
    #: Builds the loader.
    start: Callable[[], Epochs]


@dataclass(frozen=True)
class AroundH5py:
    """A loader that reads the HDF5 files."""

    package: str
    epochs: Callable[[H5pyBatches, Integers, int], Epochs]
    tuned: bool = False

    def trial(self, workload: Workload, paths: list[str], way: Reads, seconds: float) -> Trial:
        reader = partial(H5pyBatches, workload, paths, way, tuned=self.tuned)
        samples = _epoch_of(workload, reader(), seconds)
        return Trial(paths, samples, partial(self.epochs, reader(), samples, workload.batch))


@dataclass(frozen=True)
class OnConverted:
    """A loader that reads a copy in its own format, always in whole epochs."""

    package: str
    epochs: Callable[[Workload, list[str]], Epochs]
    convert: Convert

    def trial(self, workload: Workload, paths: list[str], way: Reads, seconds: float) -> Trial:
        files = converted(paths, self.package, self.convert)
        return Trial(files, np.arange(workload.samples), partial(self.epochs, workload, files))


PEERS: dict[str, AroundH5py | OnConverted] = {
    "PyTorch": AroundH5py("torch", torch_epochs),
    "PyTorch with tuned NumPy": AroundH5py("torch", torch_epochs, tuned=True),
    "Grain": AroundH5py("grain", grain_epochs),
    "Keras": AroundH5py("keras", keras_epochs),
    "tf.data": OnConverted("tensorflow", tf_data.epochs, tf_data.convert),
    "LitData": OnConverted("litdata", lit_data.epochs, lit_data.convert),
}


def is_installed(name: str) -> bool:
    return importlib.util.find_spec(PEERS[name].package) is not None


def uses_torch(name: str) -> bool:
    return PEERS[name].package in {"torch", "keras", "litdata"}


def _epoch_of(workload: Workload, read: H5pyBatches, seconds: float) -> Integers:
    """All samples or, where they would take longer than this, a random choice of whole batches from all files."""
    if read.way in (Reads.RUNS, Reads.SHORT_RUNS):
        return np.arange(workload.samples)
    shuffled = np.random.default_rng(0).permutation(workload.samples)
    read(shuffled[:1].tolist())
    began = time.perf_counter()
    read(shuffled[-workload.batch :].tolist())
    batches = max(int(seconds / (time.perf_counter() - began)), 2) * WORKERS
    return np.sort(shuffled[: min(batches, workload.samples // workload.batch) * workload.batch])


def _trial(name: str, workload: Workload, paths: list[str], way: Reads, seconds: float) -> Trial:
    """The trial, with the peer's package imported, so that no clock counts that."""
    os.environ.update(KERAS_BACKEND="torch", TF_CPP_MIN_LOG_LEVEL="3", LITDATA_DISABLE_VERSION_CHECK="1")
    importlib.import_module(PEERS[name].package)
    return PEERS[name].trial(workload, paths, way, seconds)


def warm_rate(name: str, workload: Workload, paths: list[str], way: Reads, effort: Effort) -> Rate:
    trial = _trial(name, workload, paths, way, effort.seconds)
    load_into_page_cache(trial.files)
    return steady_rate(trial.start(), trial.samples, effort, workload.check(paths))


def cold_rate(name: str, workload: Workload, paths: list[str], way: Reads, effort: Effort) -> Rate:
    """The first epoch, with the start of the loader and its workers."""
    trial, check = _trial(name, workload, paths, way, _COLD_EPOCH_SECONDS), workload.check(paths)
    drop_from_page_cache(trial.files)
    return first_epoch_rate(trial.start, trial.samples, workload.samples, check)
