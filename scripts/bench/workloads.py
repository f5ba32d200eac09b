"""The data that the benchmark reads. A sample's label is its number, and `x` starts with that number's low byte."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

WORKERS = 2
SHUFFLE_BUFFER = 64 << 20


@dataclass(frozen=True)
class Workload:
    name: str
    files: int
    #: Rows in a file, or None where a file is one sample.
    rows: int | None
    shape: tuple[int, ...]
    dtype: str
    #: "contiguous", or gzip with one "row" a chunk or with h5py's "own" chunks.
    storage: str
    batch: int
    scalars: int = 0

    @property
    def samples(self) -> int:
        return self.files * (self.rows or 1)

    @property
    def inputs(self) -> list[str]:
        return ["x", *(f"scalar_{number}" for number in range(self.scalars))]

    def shrunk(self) -> Workload:
        """A tiny version, which shows only that the benchmark runs."""
        shape = tuple(min(size, 16) for size in self.shape)
        files, rows = (self.files, 2 * self.batch) if self.rows else (2 * self.batch, None)
        return replace(self, files=files, rows=rows, shape=shape, scalars=min(self.scalars, 2))

    def paths(self, data: Path) -> list[str]:
        """The files, which are written the first time."""
        folder = data / "-".join(map(str, (self.name, self.files, self.rows, *self.shape, self.storage)))
        paths = [str(folder / f"{number}.h5") for number in range(self.files)]
        if not (folder / "complete").exists():
            folder.mkdir(parents=True, exist_ok=True)
            for number, path in enumerate(paths):
                self._write(path, number)
            os.sync()
            (folder / "complete").touch()
        return paths

    def _write(self, path: str, number: int) -> None:
        rng = np.random.default_rng(number)
        count = self.rows or 1
        labels = np.arange(count) + number * count
        x = self._values(rng, count)
        x.reshape(count, -1)[:, 0] = labels % 256
        options: dict[str, Any] = {} if self.storage == "contiguous" else {"compression": "gzip"}
        with h5py.File(path, "w") as file:
            chunks = (1, *self.shape) if self.storage == "row" else None
            file.create_dataset("x", data=x if self.rows else x[0], chunks=chunks, **options)
            file.create_dataset("y", data=labels, **({} if self.rows else options))
            for name in self.inputs[1:]:
                file.create_dataset(name, data=rng.random(1, np.float32), **options)

    def _values(self, rng: np.random.Generator, count: int) -> NDArray[Any]:
        if self.dtype == "uint8":  # Patches of one colour, with noise.
            height, width, channels = self.shape
            patches = rng.integers(0, 232, (count, height // 8, width // 8, channels), np.uint8)
            return np.asarray(patches.repeat(8, 1).repeat(8, 2) + rng.integers(0, 24, (count, *self.shape), np.uint8))
        noise = rng.standard_normal((count, *self.shape), np.float32)
        # A trace is a random walk in whole microvolts, as recorders store them.
        return noise if self.rows else np.round(noise.cumsum(axis=1) * 8)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("rows", 4, 65536, (128, 2), "float32", "contiguous", 256),
        Workload("images", 4, 2048, (96, 96, 3), "uint8", "row", 64),
        Workload("autochunk", 4, 4096, (64, 64, 3), "uint8", "own", 64),
        Workload("volumes", 4, 48, (64, 128, 128), "float32", "contiguous", 4),
        Workload("ecg", 1024, None, (5000, 12), "float32", "own", 64, scalars=19),
    )
}


def drop_from_page_cache(paths: list[str]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def load_into_page_cache(paths: list[str]) -> None:
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while file.read(1 << 22):
                pass


def warm_paths(workload: Workload, data: Path) -> list[str]:
    paths = workload.paths(data)
    load_into_page_cache(paths)
    return paths
