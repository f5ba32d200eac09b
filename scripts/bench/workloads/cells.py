"""The workload of single cells."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import h5py
import numpy as np
import scipy.sparse  # type: ignore[import-untyped,import-not-found,unused-ignore]

from bench.check import Array
from bench.workloads.base import Collate, Opened, Reads, Workload, open_with_chunk_cache


class Sparse(Workload):
    """Counts of genes as anndata saves them with gzip, made dense. About a tenth of a cell's genes are counted.

    The peer is a block sampler: it reads a few runs of consecutive cells for each batch, and makes them dense in SciPy.
    """

    needs = "features"

    def shrunk(self) -> Workload:
        return replace(super().shrunk(), batch=16)

    def write(self, file: h5py.File, labels: Array, rng: np.random.Generator) -> None:
        (genes,) = self.shape
        rates = np.minimum(rng.lognormal(0, 1, genes) * 0.062, 1)
        depths = rng.uniform(0.7, 1.3, len(labels))
        rows = [np.append(0, 1 + np.flatnonzero(rng.random(genes - 1) < rates[1:] * depth)) for depth in depths]
        indptr = np.cumsum([0, *map(len, rows)], dtype=np.int32)
        counts = rng.geometric(0.5, indptr[-1]).astype(np.float32)
        counts[indptr[:-1]] = labels % 256
        matrix = file.create_group("x")
        matrix.attrs.update({"encoding-type": "csr_matrix", "shape": (len(labels), genes)})
        for name, values in ("data", counts), ("indices", np.concatenate(rows, dtype=np.int32)), ("indptr", indptr):
            matrix.create_dataset(name, data=values, maxshape=(None,), compression="gzip")
        file["y"] = labels

    @property
    def ways(self) -> tuple[Reads, ...]:
        return (Reads.SHORT_RUNS,)

    def open(self, path: str) -> Any:
        file = open_with_chunk_cache(path, 2 * self.files)
        return file["x/data"], file["x/indices"], file["x/indptr"][()], file["y"][()]

    def read(self, opened: Opened, samples: Sequence[int], way: Reads) -> list[Any]:
        assert self.rows
        numbers = np.asarray(samples)
        begins_run = (np.diff(numbers) != 1) | (numbers[1:] % self.rows == 0)
        parts = []
        for run in np.split(numbers, np.flatnonzero(begins_run) + 1):
            shard, start = divmod(run.item(0), self.rows)
            data, indices, indptr, labels = opened(shard)
            offsets = indptr[start : start + len(run) + 1]
            entries = slice(offsets[0], offsets[-1])
            parts.append((data[entries], indices[entries], np.diff(offsets), labels[start : start + len(run)]))
        data, indices, lengths, labels = map(np.concatenate, zip(*parts, strict=True))
        matrix = scipy.sparse.csr_matrix((data, indices, np.append(0, lengths.cumsum())), (len(labels), *self.shape))
        return [matrix, labels]

    def collate(self, paths: list[str]) -> Collate:
        return lambda matrix: matrix.toarray()
