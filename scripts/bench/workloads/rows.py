"""Workloads of rows of numbers: with a transform, with other filters than gzip, ragged, and as records."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import h5py
import hdf5plugin
import numpy as np

import tensorgen
from bench.check import Array
from bench.workloads import synthetic
from bench.workloads.base import (
    Collate,
    Opened,
    Reads,
    Workload,
    open_with_chunk_cache,
    pad_to_longest,
    write_ragged,
)


class Noop(Workload):
    """A transform that returns its sample. The peer calls nothing."""

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"transform": lambda sample, rng: sample}


class Filtered(Workload):
    """Recordings with a row a chunk, under the byte shuffle and the filter that `storage` names."""

    def write(self, file: h5py.File, labels: Array, rng: np.random.Generator) -> None:
        filters: dict[str, dict[str, Any]] = {
            "lzf": {"shuffle": True, "compression": "lzf"},
            "blosc": {**hdf5plugin.Blosc("lz4", shuffle=hdf5plugin.Blosc.SHUFFLE)},
            "zstd": {"shuffle": True, **hdf5plugin.Zstd()},
        }
        x = synthetic.recordings(rng, len(labels), self.shape)
        x[:, 0, 0] = labels % 256
        file.create_dataset("x", data=x, chunks=(1, *self.shape), **filters[self.storage])
        file["y"] = labels


class Ragged(Workload):
    """Variable-length rows of tokens, padded to the batch's longest. `shape` is their least and greatest length."""

    def shrunk(self) -> Workload:
        return replace(super().shrunk(), shape=self.shape)

    def write(self, file: h5py.File, labels: Array, rng: np.random.Generator) -> None:
        ends = rng.integers(self.shape[0], self.shape[1] + 1, len(labels)).cumsum()
        tokens = rng.integers(1, 50_000, ends[-1], np.int32)
        tokens[np.r_[0, ends[:-1]]] = labels % 256
        write_ragged(file, "x", np.split(tokens, ends[:-1]))
        file["y"] = labels

    def arguments(self) -> dict[str, Any]:
        return {"inputs": [tensorgen.Field("x", shape=(None,))], "outputs": "y"}

    def collate(self, paths: list[str]) -> Collate:
        return pad_to_longest


_MEMBERS = [f"member_{number}" for number in range(20)]
_CHOSEN = [0, 1, 2, 4, 5, 7, 9, 10, 13, 14, 16, 19]


class Jets(Workload):
    """Rows of records of 20 floats, 100 rows an LZF chunk, of which 12 members are stacked.

    A row's last records are unused and zero, as a jet has fewer tracks than there is room for. The peer reads runs
    of consecutive rows, as such code does, since a shuffled read would decode a chunk for each row.
    """

    def write(self, file: h5py.File, labels: Array, rng: np.random.Generator) -> None:
        (slots,) = self.shape
        used = np.arange(slots) < np.clip(rng.poisson(0.4 * slots, (len(labels), 1)), 1, slots)
        values = np.zeros((len(labels), slots, len(_MEMBERS)), np.float32)
        tracks = rng.standard_normal((used.sum(), len(_MEMBERS)), np.float32)
        tracks[:, 12:] = np.round(np.abs(tracks[:, 12:]) * 3)  # Counts of hits.
        values[used] = tracks
        values[:, 0, 0] = labels % 256
        records = values.view([(name, np.float32) for name in _MEMBERS])[..., 0]
        file.create_dataset("x", data=records, chunks=(min(100, len(labels)), slots), compression="lzf")
        file["y"] = labels

    def arguments(self) -> dict[str, Any]:
        members = [_MEMBERS[number] for number in _CHOSEN]
        return {"inputs": [tensorgen.Field("x", member=members, dtype="float32")], "outputs": "y"}

    @property
    def ways(self) -> tuple[Reads, ...]:
        return (Reads.RUNS,)

    def open(self, path: str) -> Any:
        file = open_with_chunk_cache(path, self.files)
        return file["x"], file["y"]

    def read(self, opened: Opened, samples: Sequence[int], way: Reads) -> list[Any]:
        assert self.rows
        shard, start = divmod(samples[0], self.rows)
        return [dataset[start : start + len(samples)] for dataset in opened(shard)]

    def collate(self, paths: list[str]) -> Collate:
        # Whole records are quicker to read than HDF5's choice of members.
        return lambda records: records.view(np.float32).reshape(*records.shape, -1).take(_CHOSEN, axis=-1)
