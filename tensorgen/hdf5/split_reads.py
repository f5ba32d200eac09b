"""Reading split rows: ranges of flat datasets, with each chunk that they share decoded once."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable

import numpy as np

from tensorgen.faults import Cause, FaultKind
from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.hdf5.planner import DatasetPlanner
from tensorgen.hdf5.read_plan import GatherPlan, ReadPlan
from tensorgen.hdf5.regions import Region, block_regions
from tensorgen.hdf5.requests import RowRun, RunRequest
from tensorgen.hdf5.row_offsets import BAD_OFFSET
from tensorgen.hdf5.split_dataset import LENGTH, FlatDataset, SplitDataset, pad_entries
from tensorgen.ragged import RaggedArray, copy_runs
from tensorgen.util.arrays import Array, Integers, starts_of

#: Carries out plans and regions of a dataset, given the engine's number for each of their samples.
Read = Callable[[ShardedDataset, list[ReadPlan | GatherPlan], Iterable[Region], Integers], dict[int, Cause]]

_BAD_OFFSETS = Cause(FaultKind.DAMAGED, "the offsets of its row run backwards, or lie outside the values")
#: The cause for the rows of a chunk that is not read again, since it has killed or stalled workers.
FATAL_CHUNK = Cause(FaultKind.KILLS_WORKER, "workers died or stalled while decoding one of its chunks")


class SplitRowReader:
    """The part of a `ShardReader` that reads some rows of a `SplitDataset`. One is made for each request.

    Args:
        dataset: The split rows.
        shards: The shard of each row that is wanted.
        rows: The number of each in its shard.
        items: The number by which the engine blames each.
        fatal_items: The items that must not be read again.
        planner: Gives the planner of a flat dataset.
        read: Carries out the reads.
    """

    def __init__(
        self,
        dataset: SplitDataset,
        shards: Integers,
        rows: Integers,
        items: Integers,
        fatal_items: Container[int],
        planner: Callable[[ShardedDataset], DatasetPlanner],
        read: Read,
    ) -> None:
        self._dataset, self._shards, self._items, self._fatal_items = dataset, shards, items, fatal_items
        self._planner, self._read = planner, read
        starts, stops = dataset.bounds(shards, rows)
        is_bad = (starts == BAD_OFFSET) | (stops == BAD_OFFSET)
        self._starts, self._lengths = np.where(is_bad, 0, starts), np.where(is_bad, 0, stops - starts)
        #: The cause for each row that has failed, by its position among those that are wanted.
        self.failures: dict[int, Cause] = dict.fromkeys(np.flatnonzero(is_bad).tolist(), _BAD_OFFSETS)

    def ragged(self) -> RaggedArray:
        """The rows of its one flat dataset."""
        (flat,) = self._dataset.flats
        return ragged_rows(self._entries(flat), self._lengths)

    def fill(self, records: Array, places: Integers) -> None:
        """Put the rows into these of the padded `records`. A row that has failed is left empty."""
        for flat in self._dataset.flats:
            pad_entries(self._entries(flat), records, flat.name, places, self._lengths)
        records[LENGTH][places] = self._lengths
        records[LENGTH][places[list(self.failures)]] = 0

    def _entries(self, flat: FlatDataset) -> Array:
        """The entries of all the rows, end to end."""
        dataset = flat.dataset
        entries = np.empty((int(self._lengths.sum()), *flat.entry_shape), dataset.dtype)
        if not entries.size:
            return entries.astype(flat.dtype)
        if plan := self._planner(dataset).plan_ranges(self._shards, self._starts, self._lengths, entries):
            self.failures = self._read(dataset, [plan], (), self._items) | self.failures
        else:
            entries = self._read_by_chunk(dataset, entries)
        if flat.column_counts is not None:
            self._check_columns(entries, flat.column_counts[self._shards])
        return entries.astype(flat.dtype, copy=False)

    def _read_by_chunk(self, dataset: ShardedDataset, entries: Array) -> Array:
        """Read rows that share a chunk as one run, with all that lies between them, and then cut them out of it."""
        wanted = np.flatnonzero(self._lengths)
        wanted = wanted[np.lexsort((self._starts[wanted], self._shards[wanted]))]
        shards, starts, lengths = self._shards[wanted], self._starts[wanted], self._lengths[wanted]
        stops, chunk = starts + lengths, dataset.rows_decoded_together[shards]
        begins_run = np.ones(len(wanted), bool)
        is_apart = (starts[1:] > stops[:-1]) & (starts[1:] // chunk[1:] > (stops[:-1] - 1) // chunk[1:])
        begins_run[1:] = (shards[1:] != shards[:-1]) | is_apart
        firsts, run_of_row = np.flatnonzero(begins_run), begins_run.cumsum() - 1
        lows, highs = starts[firsts], np.maximum.reduceat(stops, firsts)
        run_starts = starts_of(highs - lows)
        places = starts - lows[run_of_row] + run_starts[run_of_row]
        targets = starts_of(self._lengths)[wanted]
        is_in_place = run_starts[-1] == len(entries) and np.array_equal(places, targets)
        decoded = entries if is_in_place else np.empty((run_starts.item(-1), *entries.shape[1:]), entries.dtype)
        columns = (column.tolist() for column in (shards[firsts], lows, highs, run_starts[:-1]))
        runs = [RowRun(shard, range(low, high), start) for shard, low, high, start in zip(*columns, strict=True)]
        self._read_runs(RunRequest(dataset, runs, decoded), wanted, places, places + lengths)
        if not is_in_place:
            size = math.prod(entries.shape[1:])
            copy_runs(decoded.reshape(-1), places * size, lengths * size, entries.reshape(-1), targets * size)
        return entries

    def _read_runs(self, request: RunRequest, wanted: Integers, starts: Integers, stops: Integers) -> None:
        """Carry out a request, in whose `out` the `wanted` rows have these bounds. A chunk fails just its own rows."""
        regions = list(block_regions(request, 0, 1))
        lows = np.array([region.sample for region in regions])
        highs = lows + [len(region.rows) for region in regions]
        first_rows, stop_rows = stops.searchsorted(lows, "right"), starts.searchsorted(highs)
        items = self._items[wanted[first_rows]]
        causes = {number: FATAL_CHUNK for number, item in enumerate(items.tolist()) if item in self._fatal_items}
        safe = (region._replace(sample=number) for number, region in enumerate(regions) if number not in causes)
        for number, cause in (self._read(request.dataset, [], safe, items) | causes).items():
            for row in wanted[first_rows[number] : stop_rows[number]].tolist():
                self.failures.setdefault(row, cause)

    def _check_columns(self, columns: Array, column_counts: Integers) -> None:
        if columns.min() >= 0 and columns.max() < column_counts.min():
            return
        rows = np.arange(len(self._lengths)).repeat(self._lengths)
        outside = np.flatnonzero((columns < 0) | (columns >= column_counts[rows]))
        for row, first in zip(*(each.tolist() for each in np.unique(rows[outside], return_index=True)), strict=True):
            problem = f"it has a value in column {columns[outside[first]]}, but there are {column_counts[row]} columns"
            self.failures.setdefault(row, Cause(FaultKind.DAMAGED, problem))


def ragged_rows(entries: Array, lengths: Integers) -> RaggedArray:
    """A view of entries as rows of these lengths."""
    shapes = np.empty((len(lengths), entries.ndim), np.int64)
    shapes[:, 0], shapes[:, 1:] = lengths, entries.shape[1:]
    return RaggedArray(entries.reshape(-1), starts_of(shapes.prod(axis=1)), shapes)
