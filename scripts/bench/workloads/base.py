"""What every workload has: its files, tensorgen's arguments, the h5py code of its peers, and its check."""

from __future__ import annotations

import enum
import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import h5py
import numpy as np

import tensorgen
from bench.check import PLAIN, Array, Check

WORKERS = 2
SHUFFLE_BUFFER = 64 << 20

Batch = tuple[list[Array], Array]
#: From the stored rows of `x`, as an array or a list, to their batch.
Collate = Callable[[Any], Array]
#: From a file's number to what `Workload.open` returned for it.
Opened = Callable[[int], Any]


class Reads(enum.Enum):
    """A way for a peer to read a batch with h5py."""

    BY_SAMPLE = "a read a sample"
    SORTED = "sorted reads"
    RUNS = "unshuffled runs"
    SHORT_RUNS = "runs of 16 rows"


@dataclass(frozen=True)
class Workload:
    """Arrays that are delivered as they are stored. Subclasses store other data, or do work on it.

    A sample's label `y` is its number, and `x` starts with that number's low byte.
    """

    name: str
    files: int
    #: Rows or groups in a file, or None where a file is one sample.
    rows: int | None
    shape: tuple[int, ...]
    dtype: str
    #: "contiguous", gzip with one "row" a chunk or with h5py's "own" chunks, or what a subclass names.
    storage: str
    batch: int
    scalars: int = 0
    #: The least that tensorgen should reach: times the best peer, the same in a cold run, and as a share of the limit.
    floor: float | None = None
    cold_floor: float | None = None
    share_floor: float | None = None
    #: The loaders around h5py. The best of them is the peer that the floor refers to.
    peers: tuple[str, ...] = ("PyTorch",)
    #: Loaders that are compared one by one, and that tensorgen should be ahead of.
    further_peers: tuple[str, ...] = ()
    #: The workload whose files this one reads, if it has none of its own.
    files_of: str | None = None

    #: An argument of `Field` or a method of `Samples` that the workload needs, and that older commits lack.
    needs: ClassVar[str | None] = None

    @property
    def samples(self) -> int:
        return self.files * (self.rows or 1)

    @property
    def inputs(self) -> list[str]:
        return ["x", *(f"scalar_{number}" for number in range(self.scalars))]

    def shrunk(self) -> Workload:
        """A tiny version, which shows only that the benchmark runs."""
        shape = tuple(min(size, 16) for size in self.shape)
        files, rows = (self.files, 16) if self.rows else (16, None)
        return replace(
            self, files=files, rows=rows, shape=shape, batch=min(self.batch, 8), scalars=min(self.scalars, 2)
        )

    def check(self, paths: list[str]) -> Check:
        return PLAIN

    def weights(self) -> Array | None:
        """Each sample's weight, unless an epoch has each once."""
        return None

    # The files

    def paths(self, data: Path) -> list[str]:
        """The files, which are written the first time."""
        parts = self.files_of or self.name, self.files, self.rows, *self.shape, self.storage
        folder = data / "-".join(map(str, parts))
        paths = [str(folder / f"{number}.h5") for number in range(self.files)]
        if not (folder / "complete").exists():
            folder.mkdir(parents=True, exist_ok=True)
            for number, path in enumerate(paths):
                with h5py.File(path, "w") as file:
                    count = self.samples // self.files
                    self.write(file, np.arange(count) + number * count, np.random.default_rng(number))
            os.sync()  # Pages that are still to be written cannot be dropped from the page cache.
            (folder / "complete").touch()
        return paths

    def write(self, file: h5py.File, labels: Array, rng: np.random.Generator) -> None:
        """Writes the samples that have these numbers."""
        x = self._values(rng, len(labels))
        x.reshape(len(x), -1)[:, 0] = labels % 256
        options: dict[str, Any] = {} if self.storage == "contiguous" else {"compression": "gzip"}
        chunks = (1, *self.shape) if self.storage == "row" else None
        file.create_dataset("x", data=x if self.rows else x[0], chunks=chunks, **options)
        file.create_dataset("y", data=labels, **({} if self.rows else options))
        for name in self.inputs[1:]:
            file.create_dataset(name, data=rng.random(1, np.float32), **options)

    def _values(self, rng: np.random.Generator, count: int) -> Array:
        if self.dtype == "uint8":  # Patches of one colour, with noise.
            height, width, channels = self.shape
            patches = rng.integers(0, 232, (count, height // 8, width // 8, channels), np.uint8)
            return np.asarray(patches.repeat(8, 1).repeat(8, 2) + rng.integers(0, 24, (count, *self.shape), np.uint8))
        noise = rng.standard_normal((count, *self.shape), np.float32)
        # A trace is a random walk in whole microvolts, as recorders store them.
        return noise if self.rows else np.round(noise.cumsum(axis=1) * 8)

    # tensorgen

    def is_supported(self) -> bool:
        """Whether the tensorgen that this process imports can run it."""
        return self.needs in {None, *inspect.signature(tensorgen.Field).parameters, *dir(tensorgen.Samples)}

    def source(self, paths: list[str]) -> Any:
        """The first argument of `Loader`."""
        return paths

    def arguments(self) -> dict[str, Any]:
        """The arguments of `Loader` that say what a sample is. The inputs are always a list."""
        return {"inputs": self.inputs, "outputs": "y"}

    # The peers

    @property
    def ways(self) -> tuple[Reads, ...]:
        return (Reads.BY_SAMPLE, Reads.SORTED) if self.rows else (Reads.BY_SAMPLE,)

    def open(self, path: str) -> Any:
        """What a peer's worker keeps open of a file."""
        if not self.rows:
            # An open dataset of a one-sample file would keep all its values, which is a cache of the data set.
            return h5py.File(path, "r")
        file = open_with_chunk_cache(path, self.files) if self.storage == "own" else h5py.File(path, "r")
        return [file[name] for name in (*self.inputs, "y")]

    def read(self, opened: Opened, samples: Sequence[int], way: Reads) -> list[Any]:
        """The samples' stored values: an array or a list for each input, and then for the label."""
        if self.rows is None:
            return [[opened(sample)[name][()] for sample in samples] for name in (*self.inputs, "y")]
        if way is Reads.SORTED:
            shards, within = np.divmod(np.sort(samples), self.rows)
            parts = [[dataset[within[shards == shard]] for dataset in opened(shard)] for shard in np.unique(shards)]
            return [np.concatenate(column) for column in zip(*parts, strict=True)]
        rows = [[dataset[sample % self.rows] for dataset in opened(sample // self.rows)] for sample in samples]
        return list(zip(*rows, strict=True))

    def collate(self, paths: list[str]) -> Collate:
        """The work that a peer does on `x`."""
        return np.asarray

    def tuned_collate(self, paths: list[str]) -> Collate:
        """The same work, in the quickest NumPy that is known."""
        return self.collate(paths)


def open_with_chunk_cache(path: str, datasets: int) -> h5py.File:
    """A file whose chunk caches, over all workers and that many large datasets, add up to the shuffle buffer.

    HDF5 has a cache for each open dataset. None gets less than the 1 MiB that it would have had anyway.
    """
    return h5py.File(path, "r", rdcc_nbytes=max(SHUFFLE_BUFFER // WORKERS // datasets, 1 << 20), rdcc_nslots=10007)


def pad_to_longest(rows: Sequence[Array]) -> Array:
    batch = np.zeros((len(rows), max(map(len, rows)), *rows[0].shape[1:]), rows[0].dtype)
    for padded, row in zip(batch, rows, strict=True):
        padded[: len(row)] = row
    return batch


def write_ragged(file: h5py.File, name: str, rows: Sequence[Array]) -> None:
    """Writes variable-length rows."""
    objects = np.empty(len(rows), h5py.vlen_dtype(rows[0].dtype))
    for number, row in enumerate(rows):
        objects[number] = row
    file.create_dataset(name, data=objects)
