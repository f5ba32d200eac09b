"""Reading the windows of a series that crosses files, where each row of a window has a shard of its own."""

from __future__ import annotations

import numpy as np

from tensorgen.faults import Cause, Fault, FaultKind
from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.hdf5.reader import ShardReader
from tensorgen.hdf5.requests import RowRequest, RowRun
from tensorgen.ragged import SampleValues, as_indexable
from tensorgen.util.arrays import Integers


def runs_by_shard(runs: list[RowRun], row_starts: Integers) -> list[RowRun]:
    """Cut runs of consecutive rows, which may begin before their shard or end after it, at the shards' ends."""
    pieces = []
    for run in runs:
        first = low = row_starts.item(run.shard) + int(run.rows[0])
        while low < first + len(run.rows):
            shard = int(row_starts.searchsorted(low, "right")) - 1
            origin, high = row_starts.item(shard), min(row_starts.item(shard + 1), first + len(run.rows))
            pieces.append(RowRun(shard, range(low - origin, high - origin), run.buffer_row + low - first))
            low = high
    return pieces


def read_windows(reader: ShardReader, request: RowRequest, shards: Integers, items: Integers) -> dict[int, Fault]:
    """Like `ShardReader.read_rows`, where `shards` has the shape of the request's rows."""
    dataset, rows, out = request
    if rows.ndim == 1:
        return reader.read_rows([request], shards, items)
    is_crossing = (shards != shards[:, :1]).any(axis=1)
    # So that the others are read in place, a window that crosses is first filled with its first row.
    in_one_shard = RowRequest(dataset, np.where(is_crossing[:, np.newaxis], rows[:, :1], rows), out)
    faults = reader.read_rows([in_one_shard], shards[:, 0], items)
    if not is_crossing.any():
        return faults
    crossing, length = np.flatnonzero(is_crossing), rows.shape[1]
    single_rows = np.empty((len(crossing) * length, *out.shape[2:]), out.dtype)
    by_row = RowRequest(dataset, rows[crossing].ravel(), single_rows)
    failed = reader.read_rows([by_row], shards[crossing].ravel(), items[crossing].repeat(length))
    out[crossing] = single_rows.reshape(len(crossing), *out.shape[1:])
    return faults | {crossing.item(row // length): fault for row, fault in failed.items()}


def read_ragged_windows(
    reader: ShardReader, dataset: ShardedDataset, rows: Integers, shards: Integers, items: Integers
) -> tuple[SampleValues, dict[int, Fault]]:
    """Like `ShardReader.read_ragged`, where `shards` has the shape of `rows`."""
    if rows.ndim == 1:
        return reader.read_ragged(dataset, rows, shards, items)
    if (shards == shards[:, :1]).all():
        return reader.read_ragged(dataset, rows, shards[:, 0], items)
    count, length = rows.shape
    values, failed = reader.read_ragged(dataset, rows.ravel(), shards.ravel(), items.repeat(length))
    faults = {row // length: fault for row, fault in failed.items()}
    single_rows, windows = as_indexable(values), np.empty(count, object)
    for window in range(count):
        own = single_rows[window * length : (window + 1) * length]
        if window in faults or any(row is None for row in own):
            continue
        shapes = list(dict.fromkeys(map(np.shape, own)))
        if len(shapes) == 1:
            windows[window] = np.stack(list(own))
        else:
            problem = f"its rows have shape {shapes[0]} in one file of the window, and {shapes[1]} in another"
            faults[window] = Fault(None, dataset.key.name(), None, Cause(FaultKind.SHAPE, problem))
    return windows, faults
