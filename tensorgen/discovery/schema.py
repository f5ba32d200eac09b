"""Finding the shape and the type that the shards agree on, and the shards that do not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from tensorgen.faults import (
    Cause,
    FaultKind,
    ReadError,
)
from tensorgen.fields.array_spec import PartialShape, common_shape
from tensorgen.fields.casting import TEXT, promote
from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.hdf5.geometry import ChunkGeometry
from tensorgen.hdf5.index import DatasetIndex, DatasetKey, ShardIndex
from tensorgen.hdf5.sample_slice import SampleSlice
from tensorgen.util.arrays import DType
from tensorgen.util.sizes import KiB

T = TypeVar("T", bound=Hashable)

RAGGED_CURE = (
    "Samples of different shapes need Field(..., shape=...) to pad or crop them, with None for an axis that is "
    "padded to the batch's longest; or a transform; or batch_size=1"
)
# Reading less of a plain row than this saves nothing, and whole rows are gathered many at a time.
_SMALLEST_CUT_ROW = 4 * KiB


class DatasetSchema:
    """One dataset, seen through a view. Causes are keyed by the number of the storage that they apply to."""

    def __init__(self, index: ShardIndex, dataset_key: DatasetKey, sample_slice: SampleSlice) -> None:
        self._index = index
        self._dataset_key = dataset_key
        self._dataset_index = dataset_index = index.datasets[dataset_key]
        self._causes: dict[int, Cause] = {}
        self._shapes: dict[int, PartialShape] = {}
        self.sample_slice = (
            replace(sample_slice, part=())
            if sample_slice.part and _is_better_read_whole(dataset_index, sample_slice)
            else sample_slice
        )
        for kind, dataset_format in enumerate(dataset_index.formats):
            try:
                shape = ChunkGeometry(dataset_format, self.sample_slice).row_shape
            except ReadError as error:
                self._causes[kind] = error.cause
                continue
            if dataset_format.variable_length and shape:
                self._causes[kind] = Cause(
                    FaultKind.UNREADABLE,
                    "each sample holds several sequences of varying length, which do not make a tensor",
                )
            elif not dataset_format.fault:
                self._shapes[kind] = (None,) if dataset_format.variable_length else shape

    def misfits(self) -> dict[int, Cause]:
        """What cannot be delivered, or not in one type with most shards."""
        return self._common_type()[1] | self._causes

    def odd_shapes(self) -> tuple[dict[int, Cause], bool]:
        """The shapes that differ from the commonest, and whether most shards have that one."""
        if varying := [kind for kind, partial_shape in self._shapes.items() if None in partial_shape]:
            return dict.fromkeys(varying, Cause(FaultKind.SHAPE, "its rows vary in length", RAGGED_CURE)), False
        ranked = self._by_frequency(self._shapes)
        if not ranked:
            return {}, True
        usual, count, example = ranked[0]
        where = self._index.where(example)
        causes = {
            kind: Cause(
                FaultKind.SHAPE, f"its samples have shape {shape}, but those of {where} have {usual}", RAGGED_CURE
            )
            for kind, shape in self._shapes.items()
            if shape != usual
        }
        return causes, count * 2 >= sum(total for _, total, _ in ranked)

    def dataset(self, fallback: PartialShape) -> tuple[ShardedDataset, PartialShape | None]:
        """The dataset and the shape of a row, once there are no misfits. `fallback` is for one that no shard has."""
        partial_shape = common_shape(set(self._shapes.values()) or {fallback})
        dtype = self._common_type()[0]
        dense = partial_shape is not None and None not in partial_shape and dtype != TEXT and bool(self._shapes)
        shape: Any = partial_shape if dense else None
        return ShardedDataset(self._dataset_key, self._dataset_index, self.sample_slice, dtype, shape), partial_shape

    def _by_frequency(self, values: Mapping[int, T]) -> list[tuple[T, int, int]]:
        """Each value of the storages, with its number of shards and the first of them, commonest first."""
        kinds, firsts, counts = np.unique(self._dataset_index.format_ids, return_index=True, return_counts=True)
        totals: Counter[T] = Counter()
        first: dict[T, int] = {}
        for shard, kind, count in sorted(zip(firsts.tolist(), kinds.tolist(), counts.tolist(), strict=True)):
            if kind in values:
                totals[values[kind]] += count
                first.setdefault(values[kind], shard)
        return [(value, total, first[value]) for value, total in totals.most_common()]

    def _common_type(self) -> tuple[DType, dict[int, Cause]]:
        formats = self._dataset_index.formats
        types = {kind: TEXT if formats[kind].is_text else _native(formats[kind].dtype) for kind in self._shapes}
        ranked = self._by_frequency(types)
        if not ranked:
            return np.dtype(np.float32), {}
        common, _, example = ranked[0]
        held = [common]
        causes: dict[int, Cause] = {}
        for dtype, _, _ in ranked[1:]:
            wider = promote([*held, dtype])
            if wider is None:
                where = self._index.where(example)
                cause = Cause(
                    FaultKind.TYPE,
                    f"it is {dtype}, but in {where} it is {held[0]}, and no type holds every value of both",
                )
                causes |= {kind: cause for kind, other in types.items() if other == dtype}
            else:
                common = wider
                held.append(dtype)
        return common, causes


def _is_better_read_whole(dataset_index: DatasetIndex, sample_slice: SampleSlice) -> bool:
    if any(dataset_format.variable_length for dataset_format in dataset_index.formats):
        return True
    try:
        geometries = [
            ChunkGeometry(dataset_format, replace(sample_slice, part=()))
            for dataset_format in dataset_index.formats
            if not dataset_format.fault
        ]
    except ReadError:
        return False
    small = all(geometry.plain and geometry.row_bytes <= _SMALLEST_CUT_ROW for geometry in geometries)
    return small and len({geometry.row_shape for geometry in geometries}) == 1


def _native(dtype: DType) -> DType:
    """In native byte order and, for records, with no gaps, whose bytes would be arbitrary."""
    if dtype.subdtype is not None:
        return np.dtype((_native(dtype.base), dtype.shape))
    if dtype.names is not None:
        return np.dtype([(name, _native(dtype[name])) for name in dtype.names])
    return np.dtype(dtype.newbyteorder("=").str)
