"""Binding a field that has `row_splits` or `row_ends` to the flat dataset that those cut."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.hdf5.index import ShardIndex
from tensorgen.hdf5.row_offsets import BAD_OFFSET
from tensorgen.samples.split_rows_source import SplitRowsSource
from tensorgen.samples.value_source import Decoder
from tensorgen.util.arrays import Integers


def split_rows_source(
    dataset: ShardedDataset, flat: ShardedDataset, offsets: Integers | None, decoder: Decoder | None
) -> SplitRowsSource:
    """The source of the rows that `dataset`'s offsets cut from `flat`."""
    if flat.shape is None:
        shapes = sorted({each.shape[1:] for each in flat.index.formats if not each.fault})
        raise ConfigError(
            f"The rows of {dataset.key.name()!r} may differ only in length, but after its first axis the files have "
            f"the shapes {', '.join(map(str, shapes[:5]))}."
        )
    return SplitRowsSource(dataset, flat, offsets, decoder)


def warn_of_unused_values(
    index: ShardIndex, dataset: ShardedDataset, flat: ShardedDataset, warn: Callable[[str], None]
) -> None:
    """Warn if the offsets leave out some of a shard's values, as when they are the rows' starts or lengths."""
    shards = np.flatnonzero(~dataset.index.unreadable)
    offsets, bounds = dataset.index.row_offsets, dataset.index.inline_starts // np.dtype(np.int64).itemsize
    firsts, lasts = offsets[bounds[shards]], offsets[bounds[shards + 1] - 1]
    lengths = flat.index.per_shard([geometry.rows for geometry in flat.geometries])[shards]
    short = np.flatnonzero((firsts != BAD_OFFSET) & (lasts != BAD_OFFSET) & (lasts - firsts < lengths))
    if len(short):
        key, first = dataset.key, short.item(0)
        warn(
            f"In {index.where(shards.item(first))}, {key.name()!r} has {lengths[first]:,} values, but "
            f"{key.row_splits or key.row_ends!r} covers only those from {firsts[first]:,} to {lasts[first]:,}. "
            "row_splits needs where each row starts and then where the last one ends, and row_ends where each ends. "
            "If the other values are to be left out, pass decode=False."
        )
