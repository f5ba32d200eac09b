"""The job spec: what a worker is given once, so that a task need only say which samples it is for."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np

from tensorgen.plan.read_size import ragged_row_bytes, read_size_of
from tensorgen.samples.mixture import Mixture
from tensorgen.samples.sample_set import SampleSet
from tensorgen.settings import Settings
from tensorgen.util.arrays import DType, Shape
from tensorgen.util.packing import ArrayPacking, pack

_BYTE = np.dtype("u1")
# The size of an element whose type is not known yet. A batch that outgrows its slot travels in its result.
_ASSUMED_ITEM_BYTES = 4


@dataclass(frozen=True)
class JobSpec:
    """The samples and the settings: all that a worker needs to make any batch, given that batch's sample numbers.

    The trainer's process and the workers each have a copy, and work out from it the same packing of arrays into shared
    memory.
    """

    mixture: Mixture
    settings: Settings
    _packings: dict[int, ArrayPacking] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def transformed(self) -> bool:
        functions = self.settings.transform, self.settings.collate_fn, self.settings.batch_transform
        return any(function is not None for function in functions)

    @property
    def calls_functions(self) -> bool:
        """Whether making a batch runs a function of the user's, or an image's decoder."""
        return self.transformed or any(sample_set.calls_functions for sample_set in self.mixture.sample_sets)

    @cached_property
    def read_size(self) -> int:
        """The `read_size` that was given, or else the largest default for its files."""
        return max(read_size_of(sample_set, self.settings) for sample_set in self.mixture.sample_sets)

    @cached_property
    def _ragged_row_bytes(self) -> Callable[[SampleSet, int], int]:
        return cache(ragged_row_bytes)

    @property
    def batch_bytes(self) -> int:
        """The bytes of a full batch, before any transform."""
        return self.packing(min(self.settings.batch_size, len(self.mixture))).size

    @cached_property
    def fixed(self) -> bool:
        """Whether a batch's shapes and types are known beforehand, so that it can be built straight in its slot."""
        return not self.transformed and all(spec.fixed for spec in self.mixture.specs)

    def packing(self, count: int) -> ArrayPacking:
        """How the arrays of a batch of `count` samples lie in its slot, before any transform.

        A leaf whose samples differ in shape gets plain bytes, with room for the largest.
        """
        if count not in self._packings:
            self._packings[count] = pack(
                ((count, *(spec.whole_shape or ())), spec.dtype)
                if spec.fixed and spec.dtype is not None
                else ((count, self._sample_room(leaf)), _BYTE)
                for leaf, spec in enumerate(self.mixture.specs)
            )
        return self._packings[count]

    def buffer_packing(
        self, component: int, source_ids: tuple[int, ...], capacity: int, *, by_row: bool
    ) -> ArrayPacking:
        """How the arrays of a block buffer or a row cache lie in memory: one for each source, then the row statuses.

        Each has `capacity` entries, which are stored rows if `by_row`, and otherwise whole samples.
        """
        arrays: list[tuple[Shape, DType]] = []
        for source_id in source_ids:
            sample_set = self.mixture.selection(component).sample_set
            source = sample_set.sources[source_id]
            if by_row and not source.dense:
                arrays.append(((capacity, self._ragged_row_bytes(sample_set, source_id)), _BYTE))
                continue
            shape = source.row_shape if by_row else source.spec.whole_shape
            arrays.append(((capacity, *(shape or ())), np.dtype(source.spec.dtype)))
        return pack([*arrays, ((capacity,), _BYTE)])

    def _sample_room(self, leaf: int) -> int:
        """The bytes to set aside for one sample of a leaf whose shape or type is not known beforehand."""
        sizes = []
        for sample_set in self.mixture.sample_sets:
            field = sample_set.fields[leaf]
            stored_bytes = sum(sample_set.sources[source_id].sample_bytes for source_id, _ in field.source_refs)
            shape = field.spec.whole_shape
            sizes.append(stored_bytes if shape is None else math.prod(shape) * _ASSUMED_ITEM_BYTES)
        return max(sizes)
