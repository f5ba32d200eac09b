"""All that a worker needs to make any batch, given its samples."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tensorgen.batches.packing import Packing, pack
from tensorgen.samples.sample_set import SampleSet
from tensorgen.settings import Settings


@dataclass(frozen=True)
class Recipe:
    samples: SampleSet
    settings: Settings
    _packings: dict[int, Packing] = field(default_factory=dict, init=False, repr=False, compare=False)

    @cached_property
    def as_stored(self) -> bool:
        """Whether a batch is just its rows, so that its shapes are known beforehand."""
        settings = self.settings
        return settings.transform is None and settings.batch_transform is None and not self.samples.ragged

    def packing(self, count: int) -> Packing:
        """The arrays of a batch of so many stored rows. Where shapes differ, there is room for the largest."""
        if count not in self._packings:
            sources = [self.samples.sources[number] for number in self.samples.request.leaves]
            self._packings[count] = pack(
                ((count, *s.shape), s.dtype) if s.shape is not None else ((count, s.row_bytes), np.dtype("u1"))
                for s in sources
            )
        return self._packings[count]

    def shelving(self, sources: tuple[int, ...], capacity: int) -> Packing:
        """The arrays of a shelf: one for each source, and then the marks."""
        chosen = [self.samples.sources[number] for number in sources]
        return pack([*(((capacity, *(s.shape or ())), s.dtype) for s in chosen), ((capacity,), np.dtype("u1"))])
