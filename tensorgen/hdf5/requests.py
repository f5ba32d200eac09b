"""What a `ShardReader` can be asked to read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.util.arrays import Array, Integers
from tensorgen.util.axis_indices import AxisIndices


class RowRequest(NamedTuple):
    """A request for one dataset's value for each sample of a batch."""

    dataset: ShardedDataset
    #: For each sample its row, the rows of its window, or the corner of its patch.
    rows: Integers
    #: With a row for each sample. Where they differ in shape, it is an array of objects.
    out: Array


class RowRun(NamedTuple):
    """Ascending rows of one shard, which go to consecutive rows of a block buffer."""

    shard: int
    rows: AxisIndices
    buffer_row: int


class RunRequest(NamedTuple):
    """A request to decode runs of one dataset's rows into a block buffer."""

    dataset: ShardedDataset
    runs: Sequence[RowRun]
    out: Array
