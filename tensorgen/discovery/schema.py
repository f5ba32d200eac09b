"""Finding the shape and the type that the shards agree on, and the shards that do not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from tensorgen.faults import Cause, FaultKind, ReadError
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
    """The shape and the type that one dataset's samples have across the shards, and the shards that differ.

    `Discovery` asks it which shards to leave out, and `bind` for the dataset to read. Causes are keyed by the id of the
    dataset format that they apply to.
    """

    def __init__(self, index: ShardIndex, dataset_key: DatasetKey, sample_slice: SampleSlice) -> None:
        self._index = index
        self._dataset_key = dataset_key
        self._dataset_index = dataset_index = index.datasets[dataset_key]
        self._causes: dict[int, Cause] = {}
        self._shapes: dict[int, PartialShape] = {}
        if sample_slice.part and _is_better_read_whole(dataset_index, sample_slice):
            sample_slice = replace(sample_slice, part=())
        self.sample_slice = sample_slice
        for format_id, dataset_format in enumerate(dataset_index.formats):
            try:
                shape = ChunkGeometry(dataset_format, self.sample_slice).row_shape
            except ReadError as error:
                self._causes[format_id] = error.cause
                continue
            if dataset_format.variable_length and shape:
                self._causes[format_id] = Cause(
                    FaultKind.UNREADABLE,
                    "each sample holds several sequences of varying length, which do not make a tensor",
                )
            elif not dataset_format.fault:
                self._shapes[format_id] = (None,) if dataset_format.variable_length else shape

    def misfits(self, *, any_type: bool = False) -> dict[int, Cause]:
        """The causes for the formats that cannot be delivered or, unless `any_type`, not in one type with most."""
        if any_type:
            return dict(self._causes)
        _, type_causes = self._common_type()
        return type_causes | self._causes

    def odd_shapes(self) -> tuple[dict[int, Cause], bool]:
        """The causes for the formats whose shape is not the commonest, and whether at least half the shards have it."""
        varying = [format_id for format_id, partial_shape in self._shapes.items() if None in partial_shape]
        if varying:
            return dict.fromkeys(varying, Cause(FaultKind.SHAPE, "its rows vary in length", RAGGED_CURE)), False
        ranked = self._by_frequency(self._shapes)
        if not ranked:
            return {}, True
        usual, count, example = ranked[0]
        where = self._index.where(example)
        causes = {
            format_id: Cause(
                FaultKind.SHAPE, f"its samples have shape {shape}, but those of {where} have {usual}", RAGGED_CURE
            )
            for format_id, shape in self._shapes.items()
            if shape != usual
        }
        return causes, count * 2 >= sum(total for _, total, _ in ranked)

    def dataset(self, fallback: PartialShape) -> tuple[ShardedDataset, PartialShape | None]:
        """The dataset and the shape of a row, once there are no misfits. `fallback` is for one that no shard has."""
        partial_shape = common_shape(set(self._shapes.values()) or {fallback})
        dtype, _ = self._common_type()
        dense = partial_shape is not None and None not in partial_shape and dtype != TEXT and bool(self._shapes)
        shape: Any = partial_shape if dense else None
        return ShardedDataset(self._dataset_key, self._dataset_index, self.sample_slice, dtype, shape), partial_shape

    def _by_frequency(self, values: Mapping[int, T]) -> list[tuple[T, int, int]]:
        """Rank the formats' values, commonest first, each with its number of shards and the first of those."""
        format_ids, firsts, counts = np.unique(self._dataset_index.format_ids, return_index=True, return_counts=True)
        totals: Counter[T] = Counter()
        first: dict[T, int] = {}
        for shard, format_id, count in sorted(zip(firsts.tolist(), format_ids.tolist(), counts.tolist(), strict=True)):
            if format_id in values:
                totals[values[format_id]] += count
                first.setdefault(values[format_id], shard)
        return [(value, total, first[value]) for value, total in totals.most_common()]

    def _common_type(self) -> tuple[DType, dict[int, Cause]]:
        """The type that holds the commonest and as many others as it can, and the causes for the rest."""
        formats = self._dataset_index.formats
        types = {
            format_id: TEXT if formats[format_id].is_text else _native(formats[format_id].dtype)
            for format_id in self._shapes
        }
        ranked = self._by_frequency(types)
        if not ranked:
            return np.dtype(np.float32), {}
        common, _, example = ranked[0]
        accepted = [common]
        causes: dict[int, Cause] = {}
        for dtype, _, _ in ranked[1:]:
            wider = promote([*accepted, dtype])
            if wider is None:
                cause = Cause(FaultKind.TYPE, _type_difference(dtype, accepted[0], self._index.where(example)))
                causes |= {format_id: cause for format_id, other in types.items() if other == dtype}
            else:
                common = wider
                accepted.append(dtype)
        return common, causes


def _type_difference(own: DType, usual: DType, where: str) -> str:
    """Why a type does not go with the usual one, which `where` has. For records, it names the member."""
    subject = "it"
    if own.names and usual.names:
        if unshared := sorted(set(own.names) ^ set(usual.names)):
            return f"its records have other members than those of {where}: only one has {unshared[0]!r}"
        if own.names != usual.names:
            return f"its records have their members in another order than those of {where}"
        for name in own.names:
            if promote([own[[name]], usual[[name]]]) is None:
                subject, own, usual = f"its member {name!r}", own[name], usual[name]
                break
    return f"{subject} is {own}, but in {where} it is {usual}, and no type holds every value of both"


def _is_better_read_whole(dataset_index: DatasetIndex, sample_slice: SampleSlice) -> bool:
    """Whether `part` should be cut after reading: rows vary in length, or are small, plain and alike."""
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
    """The type in native byte order and, for records, with no gaps, whose bytes would be arbitrary."""
    if dtype.subdtype is not None:
        return np.dtype((_native(dtype.base), dtype.shape))
    if dtype.names is not None:
        return np.dtype([(name, _native(dtype[name])) for name in dtype.names])
    return np.dtype(dtype.newbyteorder("=").str)
