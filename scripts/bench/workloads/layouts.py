"""Workloads whose samples are not rows: groups, windows of episodes, and patches of volumes.

Each sample is a read of its own. A peer makes a batch's reads in stored order, which suits HDF5's caches.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import h5py
import numpy as np

import tensorgen
from bench.check import Array, Check, first_values
from bench.workloads import synthetic
from bench.workloads.base import Collate, Opened, Reads, Workload, open_with_chunk_cache, pad_to_longest


class _SortedReads(Workload):
    """A workload whose peer has only that one way to read."""

    @property
    def ways(self) -> tuple[Reads, ...]:
        return (Reads.SORTED,)

    def read(self, opened: Opened, samples: Sequence[int], way: Reads) -> list[Any]:
        places = (divmod(sample, self.samples // self.files) for sample in sorted(samples))
        return list(zip(*(self.read_sample(opened(file), sample) for file, sample in places), strict=True))

    def read_sample(self, opened: Any, sample: int) -> tuple[Any, ...]:
        """The inputs and the label of a sample, by its number within a file."""
        raise NotImplementedError


class Molecules(_SortedReads):
    """A group for each sample, with its atoms' positions. `shape` is the least and greatest number of atoms."""

    def shrunk(self) -> Workload:
        return replace(super().shrunk(), shape=self.shape)

    def write(self, file: h5py.File, labels: Array, rng: np.random.Generator) -> None:
        for number, label in enumerate(labels):
            x = rng.standard_normal((rng.integers(self.shape[0], self.shape[1] + 1), 3), np.float32)
            x[0, 0] = label % 256
            group = file.create_group(f"molecule_{number}")
            group["x"], group["y"] = x, label

    def arguments(self) -> dict[str, Any]:
        return {"inputs": [tensorgen.Field("x", shape=(None, 3))], "outputs": "y", "layout": tensorgen.Groups("/")}

    def open(self, path: str) -> Any:
        # As with one-sample files, open datasets would keep all their values.
        return h5py.File(path, "r")

    def read_sample(self, opened: Any, sample: int) -> tuple[Any, ...]:
        return opened[f"molecule_{sample}/x"][()], opened[f"molecule_{sample}/y"][()]

    def collate(self, paths: list[str]) -> Collate:
        return pad_to_longest


_FRAMES, _ACTIONS = 2, 8


class Episodes(_SortedReads):
    """Windows of 2 frames and 8 actions. `rows` is the episodes in a file, and `shape` that of an episode's video."""

    @property
    def _windows(self) -> int:
        """In one episode."""
        return self.shape[0] - _ACTIONS + 1

    @property
    def samples(self) -> int:
        return super().samples * self._windows

    def shrunk(self) -> Workload:
        return replace(super().shrunk(), rows=2)

    def write(self, file: h5py.File, labels: Array, rng: np.random.Generator) -> None:
        steps, side = self.shape[:2]
        scene = synthetic.scene(rng, 4 * side)
        for first in labels[:: self._windows]:
            y = first + np.arange(steps)
            x = synthetic.video(rng, scene, self.shape)
            x[:, 0, 0, 0] = y % 256
            group = file.create_group(f"data/demo_{first // self._windows:04}")
            group.create_dataset("x", data=x, compression="gzip")
            group["actions"], group["y"] = rng.standard_normal((steps, 7), np.float32), y

    def arguments(self) -> dict[str, Any]:
        return {
            "inputs": [tensorgen.Field("x", offsets=range(_FRAMES)), "actions"],
            "outputs": tensorgen.Field("y", offsets=0),
            "layout": tensorgen.Windows(_ACTIONS, within="/data"),
        }

    def open(self, path: str) -> Any:
        file = open_with_chunk_cache(path, self.samples // self._windows)
        return [(group["x"], group["actions"], group["y"]) for group in file["data"].values()]

    def read_sample(self, opened: Any, sample: int) -> tuple[Any, ...]:
        episode, start = divmod(sample, self._windows)
        x, actions, y = opened[episode]
        return x[start : start + _FRAMES], actions[start : start + _ACTIONS], y[start]


_PATCH, _STRIDE = 64, 32


class Patches(_SortedReads):
    """Overlapping cubes of a volume and its mask, with a volume in each file.

    There is no label. A patch's first voxel is its number, and that voxel of the mask is its mark.
    """

    @property
    def _grid(self) -> tuple[int, ...]:
        """The patches along each axis."""
        return tuple((size - _PATCH) // _STRIDE + 1 for size in self.shape)

    @property
    def samples(self) -> int:
        return self.files * math.prod(self._grid)

    def shrunk(self) -> Workload:
        return replace(self, shape=(64, 96, 96))

    def check(self, paths: list[str]) -> Check:
        return Check(lambda inputs, mask: (first_values(inputs[0]), first_values(mask)))

    def write(self, file: h5py.File, labels: Array, rng: np.random.Generator) -> None:
        x, mask = synthetic.scan(rng, self.shape)
        corners = tuple(slice(0, count * _STRIDE, _STRIDE) for count in self._grid)
        x[corners], mask[corners] = labels.reshape(self._grid), labels.reshape(self._grid) % 256
        file.create_dataset("x", data=x, compression="gzip")
        file.create_dataset("mask", data=mask, compression="gzip", chunks=file["x"].chunks)

    def arguments(self) -> dict[str, Any]:
        return {"inputs": ["x"], "outputs": "mask", "layout": tensorgen.Patches((_PATCH,) * 3, (_STRIDE,) * 3)}

    def open(self, path: str) -> Any:
        # The volumes alone get the whole share, and the masks as much again.
        file = open_with_chunk_cache(path, self.files)
        return file["x"], file["mask"]

    def read_sample(self, opened: Any, sample: int) -> tuple[Any, ...]:
        box = tuple(slice(at * _STRIDE, at * _STRIDE + _PATCH) for at in np.unravel_index(sample, self._grid))
        return tuple(dataset[box] for dataset in opened)
