"""Putting a batch's arrays into its slot, with as few copies as may be."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorgen.fields.shapes import stack_to_longest
from tensorgen.ragged import RaggedArray, SampleValues
from tensorgen.util.arrays import Array, DType, Shape
from tensorgen.util.packing import ArrayPacking, pack
from tensorgen.util.tree import LeafPath, Template, build, flatten

#: Copies one sample's value into a row of a batch, and says whether it was fit for that.
_RowWriter = Callable[[int, Any], bool]


class PaddedLeaf(NamedTuple):
    """A ragged array that will be padded to its longest sample once it has somewhere to go."""

    ragged: RaggedArray
    fill: Any

    @property
    def shape(self) -> Shape:
        return (len(self.ragged), *self.ragged.shapes.max(axis=0).tolist())

    @property
    def dtype(self) -> DType:
        return self.ragged.dtype


class BatchMemory:
    """The memory of a batch whose shapes are known only once it is made: its slot if it fits, or else a bytearray."""

    def __init__(self, slot: memoryview) -> None:
        self.packing = ArrayPacking(0, ())
        self.overflow: bytearray | None = None
        self._slot = slot
        self._arrays: list[Array] = []

    def allocate(self, specs: Sequence[tuple[Shape, DType]]) -> list[Array]:
        """Arrays of these shapes and types, which take the place of any earlier ones."""
        self.packing = pack(specs)
        self.overflow = bytearray(self.packing.size) if self.packing.size > len(self._slot) else None
        self._arrays = self.packing.arrays(self.overflow or self._slot)
        return self._arrays

    def store(self, leaves: Sequence[Array | PaddedLeaf]) -> list[Array]:
        """Copy the leaves in, unless they are the arrays that it gave out last."""
        if list(map(id, leaves)) != list(map(id, self._arrays)):
            for out, leaf in zip(self.allocate([(leaf.shape, leaf.dtype) for leaf in leaves]), leaves, strict=True):
                if isinstance(leaf, PaddedLeaf):
                    leaf.ragged.pad_into(out, leaf.fill)
                else:
                    out[...] = leaf
        return self._arrays


def stacked_leaf(values: SampleValues, key: LeafPath, padding: dict[LeafPath, Any]) -> Array | PaddedLeaf | None:
    """One leaf of a batch from its samples' values, or None if they are not alike enough to be stacked."""
    if isinstance(values, RaggedArray):
        return PaddedLeaf(values, padding[key]) if key in padding else values.as_dense()
    if not values.dtype.hasobject:
        return values
    samples, is_padded = values.tolist(), key in padding
    if len({(sample.ndim if is_padded else sample.shape, sample.dtype.kind in "biufc") for sample in samples}) > 1:
        return None
    return stack_to_longest(samples, padding[key]) if is_padded else np.array(samples)


class RowStacker:
    """A batch that a transform's results are copied into as they come, so long as they are just like the first.

    Args:
        first: The first result, as nested tuples and dicts of arrays.
        count: The number of rows.
        memory: Where the batch goes.
    """

    def __init__(self, first: Any, count: int, memory: BatchMemory) -> None:
        leaves: list[Array] = []
        self._template = flatten(first, leaves)
        self._arrays = memory.allocate([((count, *leaf.shape), leaf.dtype) for leaf in leaves])
        #: Copies a result into a row. It is False for one with another structure, shape or type, or with text.
        self.put = _row_writer(self._template, self._arrays)

    @property
    def batch(self) -> Any:
        return build(self._template, self._arrays)

    def sample(self, row: int) -> Any:
        """A view of the result that was put in a row."""
        return build(self._template, [array[row, ...] for array in self._arrays])


def _row_writer(template: Template, arrays: list[Array]) -> _RowWriter:
    if isinstance(template, int):
        return _leaf_writer(arrays[template])
    keys = set(template) if isinstance(template, dict) else None
    children = enumerate(template) if isinstance(template, tuple) else template.items()
    writers: list[tuple[Any, _RowWriter]] = [(key, _row_writer(child, arrays)) for key, child in children]
    kind = type(template)

    def put_children(row: int, value: Any) -> bool:
        if type(value) is not kind or len(value) != len(writers) or (keys is not None and keys != set(value)):
            return False
        for key, put in writers:  # noqa: SIM110  (a generator would double the cost)
            if not put(row, value[key]):
                return False
        return True

    return put_children


def _leaf_writer(out: Array) -> _RowWriter:
    shape, dtype, is_text = out.shape[1:], out.dtype, out.dtype.kind in "SU"

    def put_leaf(row: int, value: Any) -> bool:
        if type(value) is not np.ndarray and not isinstance(value, np.generic):
            if type(value) not in (bool, int, float):
                return False
            value = np.asarray(value)
        if value.shape != shape or value.dtype != dtype or is_text:
            return False
        out[row] = value
        return True

    return put_leaf
