"""The workload of uneven classes that are made even."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import h5py
import numpy as np

import tensorgen
from bench.check import Array, Check, Integers
from bench.workloads import synthetic
from bench.workloads.base import Opened, Reads, Workload, open_with_chunk_cache

_CHUNK_ROWS = 32
# Each of the ten classes has 0.6 times the samples of the one before, so the first is 100 times the last.
_SHARES = 0.6 ** np.arange(10)


@dataclass(frozen=True)
class EvenClasses(Check):
    """The check of an epoch that is drawn with weights, in which each class should come equally often."""

    classes: Integers = field(kw_only=True)

    def verify_numbers(self, numbers: Integers, expected: Integers) -> None:
        counts = np.bincount(self.classes[numbers], minlength=len(_SHARES))[np.unique(self.classes)]
        due = len(expected) / len(counts)
        # The peer draws independently, so this allows for six deviations.
        if len(numbers) != len(expected) or np.abs(counts - due).max() > 6 * due**0.5:
            raise AssertionError(f"An epoch was not even: its classes came {counts} times, where {due:.0f} were due.")


class Weighted(Workload):
    """Images of ten uneven classes, many to a chunk. The peer has PyTorch's `WeightedRandomSampler`."""

    needs = "draw"

    def _classes(self) -> Integers:
        return np.random.default_rng(0).choice(len(_SHARES), self.samples, p=_SHARES / _SHARES.sum())

    def weights(self) -> Array:
        classes = self._classes()
        return np.asarray(1 / np.bincount(classes)[classes])

    def check(self, paths: list[str]) -> Check:
        return EvenClasses(classes=self._classes())

    def write(self, file: h5py.File, labels: Array, rng: np.random.Generator) -> None:
        x = synthetic.photographs(rng, len(labels), self.shape)
        x[:, 0, 0, 0] = labels % 256
        file.create_dataset("x", data=x, chunks=(min(_CHUNK_ROWS, len(x)), *self.shape), compression="gzip")
        file["y"] = labels

    def source(self, paths: list[str]) -> Any:
        return tensorgen.Samples(paths, **super().arguments()).draw(weights=self.weights())

    def arguments(self) -> dict[str, Any]:
        return {}

    def open(self, path: str) -> Any:
        file = open_with_chunk_cache(path, self.files)
        return [file["x"], file["y"]]

    def read(self, opened: Opened, samples: Sequence[int], way: Reads) -> list[Any]:
        if way is not Reads.SORTED:
            return super().read(opened, samples, way)
        distinct, counts = np.unique(samples, return_counts=True)  # h5py takes no row twice in one read.
        return [column.repeat(counts, axis=0) for column in super().read(opened, distinct.tolist(), way)]
