"""Finding the shape and the type that the shards agree on, and the shards that do not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from tensorgen.errors import Fault, error_for
from tensorgen.hdf5.index import Column, Index, Shape, Storage
from tensorgen.hdf5.source import Source
from tensorgen.samples.layout import SCALAR, axis_lengths, shapes_in, shared

T = TypeVar("T", bound=Hashable)
DType = np.dtype[Any]

_RAGGED_CURE = "Samples of different shapes need a transform that pads or crops them, or batch_size=1"


def unequal_lengths(index: Index) -> list[Fault]:
    """The files whose datasets do not have the same number of rows."""
    lengths, names = axis_lengths(index, 0), list(index.columns)
    faults = []
    for file in np.flatnonzero(~shared(lengths)).tolist():
        scalar = SCALAR in lengths[:, file]
        odd = names[int(np.argmax(lengths[:, file] == SCALAR if scalar else lengths[:, file] != lengths[0, file]))]
        cause = (
            f"the datasets must have the same length, with a row for each sample, but {shapes_in(index, file)}. "
            'If each file is one sample, pass layout="files"'
        )
        faults.append(Fault(index.paths[file], odd, None, cause))
    return faults


def misfits(index: Index, whole_file: bool, ragged: bool) -> list[Fault]:
    """The files whose shapes or types cannot go in one batch with those of most files."""
    faults: dict[int, Fault] = {}
    for name, column in index.columns.items():
        causes = _shape_causes(index, name, whole_file, ragged) | _common_type(index, column)[1]
        for file in np.flatnonzero(np.isin(column.kind, list(causes))).tolist():
            faults.setdefault(file, Fault(index.paths[file], name, None, causes[column.kind.item(file)]))
    return [faults[file] for file in sorted(faults)]


def make_source(index: Index, name: str, whole_file: bool) -> Source:
    """A dataset as samples see it, in files among which there are no misfits."""
    column = index.columns[name]
    shapes = {_sample_shape(storage, whole_file) for storage in column.storages}
    shape = shapes.pop() if len(shapes) == 1 else None
    return Source(name, column, whole_file, _common_type(index, column)[0], shape)


def _sample_shape(storage: Storage, whole_file: bool) -> Shape | None:
    return None if storage.variable else storage.shape if whole_file else storage.shape[1:]


def _by_frequency(column: Column, values: Sequence[T]) -> list[tuple[T, int, int]]:
    """Each value of the storages, with its number of files and the first of them, commonest first."""
    _, firsts, counts = np.unique(column.kind, return_index=True, return_counts=True)
    totals: Counter[T] = Counter()
    first: dict[T, int] = {}
    for kind in np.argsort(firsts).tolist():
        totals[values[kind]] += int(counts[kind])
        first.setdefault(values[kind], int(firsts[kind]))
    return [(value, total, first[value]) for value, total in totals.most_common()]


def _shape_causes(index: Index, name: str, whole_file: bool, ragged: bool) -> dict[int, str]:
    column = index.columns[name]
    causes = {}
    for kind, storage in enumerate(column.storages):
        if storage.variable and len(storage.shape) > (0 if whole_file else 1):
            causes[kind] = "each sample holds several sequences of varying length, which do not make a tensor"
        elif storage.variable and not ragged:
            causes[kind] = f"its rows vary in length. {_RAGGED_CURE}"
    if ragged or causes:
        return causes
    shapes = [_sample_shape(storage, whole_file) for storage in column.storages]
    usual, count, example = _by_frequency(column, shapes)[0]
    causes = {
        kind: f"its samples have shape {shape}, but those of {index.paths[example]} have {usual}. {_RAGGED_CURE}"
        for kind, shape in enumerate(shapes)
        if shape != usual
    }
    if count * 2 < len(index):  # The data is ragged, not faulty, so leaving most of it out would be no cure.
        file = int(np.argmax(np.isin(column.kind, list(causes))))
        raise error_for(Fault(index.paths[file], name, None, causes[column.kind.item(file)]))
    return causes


def _common_type(index: Index, column: Column) -> tuple[DType, dict[int, str]]:
    types = [_native(storage.dtype) for storage in column.storages]
    ranked = _by_frequency(column, types)
    common, _, example = ranked[0]
    held = [common]
    causes: dict[int, str] = {}
    for dtype, _, _ in ranked[1:]:
        wider = promote([*held, dtype])
        if wider is None:
            cause = (
                f"it is {dtype}, but in {index.paths[example]} it is {held[0]}, and no type holds every value of both"
            )
            causes |= {kind: cause for kind, other in enumerate(types) if other == dtype}
        else:
            common = wider
            held.append(dtype)
    return common, causes


def _native(dtype: DType) -> DType:
    """In native byte order and, for records, with no gaps, whose bytes would be arbitrary."""
    if dtype.subdtype is not None:
        return np.dtype((_native(dtype.base), dtype.shape))
    if dtype.names is not None:
        return np.dtype([(name, _native(dtype[name])) for name in dtype.names])
    return np.dtype(dtype.newbyteorder("=").str)


def promote(types: Sequence[DType]) -> DType | None:
    """The type that holds every value of all of these, if there is one."""
    kinds = {dtype.kind for dtype in types}
    if kinds != {"S"} and not kinds <= set("biufc"):
        return None
    wider: DType = np.result_type(*types)
    if wider.kind in "fc":
        # NumPy counts int64 to float64 as safe, though it rounds.
        bits = max((dtype.itemsize * 8 for dtype in types if dtype.kind in "iu"), default=0)
        if bits > np.finfo(wider).nmant + 1:
            return None
    return wider
