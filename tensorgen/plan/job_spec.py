"""All that a worker needs to make any batch, given its samples."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tensorgen.samples.mixture import Mixture
from tensorgen.settings import Settings
from tensorgen.util.packing import ArrayPacking, pack

_BYTE = np.dtype("u1")


@dataclass(frozen=True)
class JobSpec:
    mixture: Mixture
    settings: Settings
    _packings: dict[int, ArrayPacking] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def transformed(self) -> bool:
        return self.settings.transform is not None or self.settings.batch_transform is not None

    @property
    def batch_bytes(self) -> int:
        """What a full batch takes, before any transform."""
        return self.packing(min(self.settings.batch_size, len(self.mixture))).size

    @cached_property
    def fixed(self) -> bool:
        """Whether a batch's shapes and types are known beforehand, so that it is made in its slot."""
        return not self.transformed and all(spec.fixed for spec in self.mixture.specs)

    def packing(self, count: int) -> ArrayPacking:
        """The arrays of a batch of so many samples, before any transform. Where shapes differ, room for the largest."""
        if count not in self._packings:
            self._packings[count] = pack(
                ((count, *(spec.whole_shape or ())), spec.dtype)
                if spec.fixed and spec.dtype is not None
                else ((count, self._room(leaf)), _BYTE)
                for leaf, spec in enumerate(self.mixture.specs)
            )
        return self._packings[count]

    def buffer_packing(
        self, component: int, source_ids: tuple[int, ...], capacity: int, *, by_row: bool
    ) -> ArrayPacking:
        """The arrays of a shelf of rows or of samples: one for each origin, and then the marks."""
        arrays = []
        for source in (self.mixture.components[component].sample_set.sources[number] for number in source_ids):
            shape = source.row_shape if by_row else source.spec.whole_shape
            arrays.append(((capacity, *(shape or ())), np.dtype(source.spec.dtype)))
        return pack([*arrays, ((capacity,), _BYTE)])

    def _room(self, leaf: int) -> int:
        sizes = []
        for sample_set in self.mixture.sample_sets:
            field = sample_set.fields[leaf]
            stored = sum(sample_set.sources[number].sample_bytes for number, _ in field.source_refs)
            whole = field.spec.whole_shape
            sizes.append(stored if whole is None else math.prod(whole) * 4)
        return max(sizes)
