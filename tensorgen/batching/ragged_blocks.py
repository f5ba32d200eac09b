"""Filling and reading the blocks of a source whose rows differ in shape. It has those only with a `read_size`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.hdf5.reader import ShardReader
from tensorgen.hdf5.requests import RowRun
from tensorgen.ragged import SampleValues
from tensorgen.ragged_block import RaggedBlock
from tensorgen.util.arrays import Array, Integers
from tensorgen_workers.job import Context


class RowsInBlock(NamedTuple):
    """Where some samples of a batch lie in one block buffer."""

    block: RaggedBlock
    batch_rows: Integers
    #: For each sample its row or, in windows, its rows.
    places: Integers


def fill(memory: Array, dataset: ShardedDataset, runs: Sequence[RowRun], reader: ShardReader, context: Context) -> None:
    """Read runs of rows into a source's array of a block buffer."""
    if not runs:
        return
    shards = np.repeat([run.shard for run in runs], [len(run.rows) for run in runs])
    rows = np.concatenate([np.asarray(run.rows) for run in runs])
    places = np.concatenate([run.buffer_row + np.arange(len(run.rows)) for run in runs])
    block = RaggedBlock(memory, dataset.dtype)
    is_readable = ~np.isin(places, list(context.fatal_items))
    is_readable[list(reader.mark_used(shards))] = False
    if dataset.unreadable is not None:
        is_readable &= ~dataset.unreadable[shards]
    block.put(places[~is_readable], None, [])
    if is_readable.any():
        values, faults = reader.read_ragged(dataset, rows[is_readable], shards[is_readable], places[is_readable])
        block.put(places[is_readable], values, list(faults))


def taken(blocks: Sequence[RowsInBlock], batch_rows: Integers) -> list[tuple[Integers, SampleValues]]:
    """What the blocks have of the rows of these samples, each part with its places among all those rows."""
    parts = []
    for block, its_batch_rows, places in blocks:
        is_wanted = np.isin(its_batch_rows, batch_rows)
        rows_a_sample = places[0].size
        firsts = batch_rows.searchsorted(its_batch_rows[is_wanted]) * rows_a_sample
        found, values = block.get(places[is_wanted].ravel())
        if len(found):
            parts.append(((firsts[:, np.newaxis] + np.arange(rows_a_sample)).ravel()[found], values))
    return parts
