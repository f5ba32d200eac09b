"""Samples that differ in shape, held as one flat array and offsets."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorgen import kernels
from tensorgen.util.arrays import Array, DType, Integers, Shape, starts_of


@dataclass(frozen=True, eq=False)
class RaggedArray:
    """Arrays of one type and one rank, end to end. Sample i is `values[offsets[i]:offsets[i + 1]]`, in `shapes[i]`."""

    values: Array
    offsets: Integers
    shapes: Integers

    @classmethod
    def empty(cls, shapes: Integers, dtype: DType) -> RaggedArray:
        """One with room for samples of these shapes, and any values."""
        offsets = starts_of(shapes.prod(axis=1))
        return cls(np.empty(offsets.item(-1), dtype), offsets, shapes)

    @classmethod
    def of(cls, samples: Sequence[Array | None] | Array) -> RaggedArray | None:
        """A copy of these samples, or None unless all are arrays of numbers or records, of one type and one rank."""
        arrays = [sample for sample in samples if sample is not None]
        if len(arrays) < len(samples) or len({(array.dtype, array.ndim) for array in arrays}) != 1:
            return None
        if arrays[0].dtype.kind not in "biufc" and not arrays[0].dtype.names:
            return None
        shapes = np.array([array.shape for array in arrays], np.int64)
        values = np.concatenate(arrays, axis=None, dtype=arrays[0].dtype)
        return cls(values, starts_of(shapes.prod(axis=1)), shapes)

    @classmethod
    def of_dense(cls, array: Array) -> RaggedArray:
        """A view of an array whose first axis runs over the samples."""
        shapes = np.tile(np.array(array.shape[1:], np.int64), (len(array), 1))
        return cls(array.reshape(-1), starts_of(shapes.prod(axis=1)), shapes)

    @classmethod
    def merged(cls, count: int, parts: Sequence[tuple[Integers, RaggedArray]]) -> RaggedArray:
        """One of `count` samples, from others of one type and rank, each with the places that its samples take."""
        first = parts[0][1]
        shapes = np.zeros((count, first.rank), np.int64)
        for places, part in parts:
            shapes[places] = part.shapes
        merged = cls.empty(shapes, first.dtype)
        for places, part in parts:
            copy_runs(part.values, part.offsets[:-1], np.diff(part.offsets), merged.values, merged.offsets[places])
        return merged

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    @property
    def rank(self) -> int:
        """The number of axes of a sample."""
        return int(self.shapes.shape[1])

    def __len__(self) -> int:
        return len(self.shapes)

    def __iter__(self) -> Iterator[Array]:
        """A view of each sample."""
        offsets = self.offsets.tolist()
        for start, stop, shape in zip(offsets, offsets[1:], self.shapes.tolist(), strict=False):
            yield self.values[start:stop].reshape(shape)

    def sliced(self, samples: slice) -> RaggedArray:
        """A view of some consecutive samples."""
        start, stop, _ = samples.indices(len(self))
        offsets = self.offsets[start : stop + 1]
        return RaggedArray(self.values[offsets[0] : offsets[-1]], offsets - offsets[0], self.shapes[start:stop])

    def taken(self, samples: Integers) -> RaggedArray:
        """A copy of some samples."""
        taken = RaggedArray.empty(self.shapes[samples], self.dtype)
        copy_runs(self.values, self.offsets[samples], np.diff(taken.offsets), taken.values, taken.offsets[:-1])
        return taken

    def cropped(self, length: int) -> RaggedArray:
        """The samples, each cut to at most `length` along its first axis."""
        if self.shapes[:, 0].max(initial=0) <= length:
            return self
        shapes = self.shapes.copy()
        np.minimum(shapes[:, 0], length, out=shapes[:, 0])
        cropped = RaggedArray.empty(shapes, self.dtype)
        copy_runs(self.values, self.offsets[:-1], np.diff(cropped.offsets), cropped.values, cropped.offsets[:-1])
        return cropped

    def common_shape(self, first_axis: int = 0) -> Shape | None:
        """The shape that all samples have from this axis on, or None if they differ there."""
        shapes = self.shapes[:, first_axis:]
        return tuple(shapes[0].tolist()) if len(shapes) and (shapes == shapes[0]).all() else None

    def as_dense(self) -> Array | None:
        """A view with an axis that runs over the samples, if they all have one shape."""
        shape = self.common_shape()
        return None if shape is None else self.values.reshape(len(self), *shape)

    def pad_into(self, out: Array, fill: Any) -> None:
        """Put each sample at the start of its row of `out`, which must have room, with `fill` or zeros after it."""
        out[...] = np.zeros((), out.dtype) if fill is None else fill
        if self.dtype == out.dtype and self.common_shape(1) == out.shape[2:]:
            starts = np.arange(len(self)) * math.prod(out.shape[1:])
            copy_runs(self.values, self.offsets[:-1], np.diff(self.offsets), out.reshape(-1), starts)
        else:
            for number, sample in enumerate(self):
                out[number][tuple(map(slice, sample.shape))] = sample


#: The values of some samples: an array whose first axis runs over them, an array of objects, or a ragged array.
SampleValues = Array | RaggedArray


def as_indexable(values: SampleValues) -> Array:
    """The values as an array with an entry for each sample. A ragged array gives objects, which are views of it."""
    return np.fromiter(values, object, len(values)) if isinstance(values, RaggedArray) else values


def copy_runs(source: Array, starts: Integers, counts: Integers, target: Array, target_starts: Integers) -> None:
    """Copy runs of elements between two flat arrays of one type."""
    size = source.itemsize
    sources, numbers = {0: source.view(np.uint8).data}, np.zeros(len(starts), np.int64)
    kernels.gather(sources, numbers, starts * size, counts * size, target.view(np.uint8), target_starts * size)
