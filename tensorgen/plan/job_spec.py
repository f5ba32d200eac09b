"""All that a worker needs to make any batch, given its samples."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tensorgen.samples.mixture import Mixture
from tensorgen.samples.value_sources import Hdf5Source
from tensorgen.settings import Settings
from tensorgen.util.packing import ArrayPacking, pack

_BYTE = np.dtype("u1")


@dataclass(frozen=True)
class JobSpec:
    samples: Mixture
    settings: Settings
    _packings: dict[int, ArrayPacking] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def transformed(self) -> bool:
        return self.settings.transform is not None or self.settings.batch_transform is not None

    @property
    def batch_bytes(self) -> int:
        """What a full batch takes, before any transform."""
        return self.packing(min(self.settings.batch_size, len(self.samples))).size

    @cached_property
    def fixed(self) -> bool:
        """Whether a batch's shapes and types are known beforehand, so that it is made in its slot."""
        return not self.transformed and all(form.fixed for form in self.samples.forms)

    def packing(self, count: int) -> ArrayPacking:
        """The arrays of a batch of so many samples, before any transform. Where shapes differ, room for the largest."""
        if count not in self._packings:
            self._packings[count] = pack(
                ((count, *(form.whole_shape or ())), form.dtype)
                if form.fixed and form.dtype is not None
                else ((count, self._room(leaf)), _BYTE)
                for leaf, form in enumerate(self.samples.forms)
            )
        return self._packings[count]

    def shelving(self, part: int, origins: tuple[int, ...], capacity: int, *, by_row: bool) -> ArrayPacking:
        """The arrays of a shelf of rows or of samples: one for each origin, and then the marks."""
        arrays = []
        for origin in (self.samples.parts[part].base.origins[number] for number in origins):
            shape = origin.source.shape if by_row and isinstance(origin, Hdf5Source) else origin.form.whole_shape
            arrays.append(((capacity, *(shape or ())), np.dtype(origin.form.dtype)))
        return pack([*arrays, ((capacity,), _BYTE)])

    def _room(self, leaf: int) -> int:
        sizes = []
        for base in self.samples.bases:
            tensor = base.tensors[leaf]
            stored = sum(base.origins[number].sample_bytes for number, _ in tensor.pieces)
            whole = tensor.form.whole_shape
            sizes.append(stored if whole is None else math.prod(whole) * 4)
        return max(sizes)
