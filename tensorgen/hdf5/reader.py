"""Carrying out requests for rows, by read plans or through h5py, and confirming that the files are unchanged."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from tensorgen.faults import READ_ERRORS, Cause, Fault, ReadError, cause_of
from tensorgen.hdf5.chunk_cache import ChunkCache
from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.hdf5.execute import execute
from tensorgen.hdf5.h5py_reader import H5pyReader
from tensorgen.hdf5.heap import GlobalHeap
from tensorgen.hdf5.index import ShardIndex
from tensorgen.hdf5.meaning import Recogniser
from tensorgen.hdf5.metadata_prefetch import with_prefetch
from tensorgen.hdf5.planner import DatasetPlanner
from tensorgen.hdf5.ragged_reads import read_from_heap
from tensorgen.hdf5.read_plan import GatherPlan, ReadPlan
from tensorgen.hdf5.regions import BatchRegions, Region, block_regions
from tensorgen.hdf5.requests import RowRequest, RowRun, RunRequest
from tensorgen.hdf5.rescan import matches_index
from tensorgen.hdf5.split_dataset import SplitDataset
from tensorgen.hdf5.split_reads import FATAL_CHUNK, SplitRowReader
from tensorgen.ragged import RaggedArray, SampleValues
from tensorgen.storage.base import ByteRanges, FileList, FileVersion, ReadOptions
from tensorgen.util.arrays import Array, Flags, Integers
from tensorgen.util.axis_indices import pick
from tensorgen.util.counters import OPEN, READ, ReadCounters
from tensorgen_workers.job import Context


class _DatasetReads(NamedTuple):
    """All that is to be read of one dataset for one task."""

    dataset: ShardedDataset
    plans: list[ReadPlan | GatherPlan]
    #: The regions that no plan covers: those that h5py reads, and those whose values the index holds.
    unplanned: list[Region]


class ShardReader:
    """One process's reader of the shards of an index. `reader_count` readers divide the open files among them.

    Offsets from the scan give garbage in a file that has changed since. So each file that is used is noted,
    and nothing that was read may leave before `confirm` has found those files unchanged.
    """

    def __init__(
        self,
        index: ShardIndex,
        context: Context,
        counters: ReadCounters,
        reader_count: int,
        recognise: Recogniser,
        *,
        whole_files: bool,
        read_size: int = 0,
    ) -> None:
        #: For each dataset whose decoded chunks are kept, where they are.
        self.chunk_caches: dict[ShardedDataset, ChunkCache] = {}
        self._index = index
        self._context = context
        self._recognise = recognise
        self._counters = counters
        self._read_size = read_size
        # With a file for each sample, all but the reading and decoding itself is the cost of having so many files.
        self._phase = OPEN if whole_files else READ
        self._files = index.range_reader(ReadOptions(context.isolated, reader_count, whole_files, read_size), counters)
        self._h5py = H5pyReader(index, self._files.capacity, counters, isolated=context.isolated)
        self._planners: dict[ShardedDataset, DatasetPlanner] = {}
        self._used: set[int] = set()
        self._changed: set[int] = set()
        # For each file that was opened again for a new version with the same checksum: that, and its linked files'.
        self._reopened: dict[int, list[FileVersion | None]] = {}

    def mark_used(self, shards: Integers) -> dict[int, Fault]:
        """Note that these shards are in use. The result has the positions of those whose files have changed."""
        files = shards if len(self._index.files) == len(self._index) else self._index.file_of_shard[shards]
        self._used.update(files.tolist())
        faults: dict[int, Fault] = {}
        for file in self._changed.intersection(self._used):
            try:
                self._index.require_unchanged(file)
                self._changed.discard(file)  # The file system was away for a moment.
            except ReadError as error:
                fault = Fault(self._index.paths[file], None, None, error.cause)
                faults.update(dict.fromkeys(np.flatnonzero(files == file).tolist(), fault))
        return faults

    def confirm(self) -> bool:
        """Whether every file used since the last call is as it was scanned, or was known not to be."""
        changed = [file for file in self._used - self._changed if not self._is_as_scanned(file)]
        self._used.clear()
        self._files.release()
        for file in changed:
            self._changed.add(file)
            self._files.forget(file)
            self._h5py.forget(file)
        for cache in self.chunk_caches.values():
            cache.publish(is_confirmed=not changed)
        if not self._context.isolated:
            self._h5py.close()  # An open h5py file would get in the way of the program's own.
        return not changed

    def shards_with_prefetch(self, shards: Integers, is_cached: Flags | None) -> Iterator[tuple[int, int]]:
        """Enumerate shards for which `group` will be called unless `is_cached`, and fetch the next remote files."""
        listed = shards.tolist()
        paths: list[str | None] = [self._index.paths[shard] for shard in listed]
        if is_cached is not None:
            paths = [None if cached else path for path, cached in zip(paths, is_cached.tolist(), strict=True)]
        return ((number, listed[number]) for number in with_prefetch(paths, self._read_size))

    def group(self, shard: int) -> Any:
        """The shard, open in h5py."""
        return self._h5py.group(shard)

    def read_rows(self, requests: Sequence[RowRequest], shards: Integers, items: Integers) -> dict[int, Fault]:
        """Fill each request's `out`, and give the first fault of each row that failed.

        The caller has marked `shards` as used. `items` is the numbers by which the engine blames these samples.
        """
        faults: dict[int, Fault] = {}
        phase = self._counters.enter_phase(self._phase)
        # In steps, so that a file stays open from its first dataset to its last.
        step = self._files.capacity if len(self._index.files) > self._files.capacity else max(len(shards), 1)
        for low in range(0, len(shards), step):
            in_step = slice(low, low + step)
            step_requests = requests
            if step < len(shards):
                step_requests = [RowRequest(dataset, rows[in_step], out[in_step]) for dataset, rows, out in requests]
            for dataset, row, cause in self._read_step(step_requests, shards[in_step], items[in_step]):
                faults.setdefault(low + row, self._fault(dataset, shards.item(low + row), cause))
        self._counters.enter_phase(phase)
        return faults

    def read_ragged(
        self, dataset: ShardedDataset, rows: Integers, shards: Integers, items: Integers
    ) -> tuple[SampleValues, dict[int, Fault]]:
        """Like `read_rows`, for one dataset whose rows differ in shape, and so have no array to fill beforehand.

        Numbers come as a ragged array if they can. Anything else is an array of objects.
        """
        run = partial(self._run_alone, dataset, items)
        values: SampleValues
        if isinstance(dataset, SplitDataset):
            phase = self._counters.enter_phase(self._phase)
            split_rows = self._split_rows(dataset, shards, rows, items)
            values, faults, failures = split_rows.ragged(), {}, split_rows.failures
        elif (stored := dataset.heap_references) is not None:
            references = np.empty((*rows.shape, *(stored.shape or ())), stored.dtype)
            faults = self.read_rows([RowRequest(stored, rows, references)], shards, items)
            references[list(faults)] = np.zeros((), stored.dtype)
            phase = self._counters.enter_phase(self._phase)
            values, failures = read_from_heap(dataset, references, self._index.file_of_shard[shards], self._heap, run)
        elif planned := self._planner(dataset).plan_ragged(shards, rows):
            plan, values = planned
            phase = self._counters.enter_phase(self._phase)
            faults, failures = {}, run(plan)
        else:
            objects = np.empty(len(rows), object)
            faults = self.read_rows([RowRequest(dataset, rows, objects)], shards, items)
            return RaggedArray.of(objects) or objects, faults
        self._counters.enter_phase(phase)
        return values, {row: self._fault(dataset, shards.item(row), cause) for row, cause in failures.items()} | faults

    def read_runs(self, requests: Sequence[RunRequest], band: int, band_count: int) -> list[tuple[slice, bool]]:
        """Fill one of `band_count` shares of each request's runs. The engine blames a slab by its first buffer row.

        The result is the buffer rows that were not filled, each with whether they kill whoever decodes them.
        """
        failed: list[tuple[slice, bool]] = []
        planned: list[tuple[_DatasetReads, dict[int, slice]]] = []
        for request in requests:
            stale = self.mark_used(np.array([run.shard for run in request.runs]))
            runs = [run for number, run in enumerate(request.runs) if number not in stale]
            for run in (request.runs[number] for number in stale):
                failed.append((slice(run.buffer_row, run.buffer_row + len(run.rows)), False))
            if isinstance(request.dataset, SplitDataset):
                failed += self._read_split_runs(request.dataset, runs[band::band_count], request.out)
                continue
            regions = list(block_regions(request._replace(runs=runs), band, band_count))
            rows_of = {region.sample: slice(region.sample, region.sample + len(region.rows)) for region in regions}
            failed += [(rows, True) for first, rows in rows_of.items() if first in self._context.fatal_items]
            safe = [region for region in regions if region.sample not in self._context.fatal_items]
            planned.append((self._plan(request.dataset, [], safe), rows_of))
        with self._files.prefetch(self._ranges_needed(reads for reads, _ in planned)):
            for reads, rows_of in planned:
                failed += [(rows_of[first], False) for first in self._run(reads, None)]
        return failed

    def close(self) -> None:
        self._h5py.close()
        self._files.close()

    def _is_as_scanned(self, file: int) -> bool:
        """Whether a file is unchanged. A checksum of only stretches of it is not trusted with the offsets."""
        index = self._index
        if index.changed_file(file):
            return False
        if not index.watch.accepted:
            return True
        path = index.paths[file]
        paths = [path, *(other for other, _ in index.linked_files.get(path, ()))]
        versions = [index.watch.accepted.get(each) for each in paths]
        if not any(versions) or versions == self._reopened.get(file):
            return True
        self._files.forget(file)
        self._h5py.forget(file)
        if not all(version is None or version.is_checksum_whole for version in versions):
            vars(self).pop("_heap", None)
            if not matches_index(index, file, self._recognise, self._context):
                index.watch.refuse(path)
                return False
        self._reopened[file] = versions
        return True

    @cached_property
    def _heap(self) -> GlobalHeap:
        return GlobalHeap(self._files, FileList(self._index.paths, self._index.versions, self._index.files).sizes)

    def _fault(self, dataset: ShardedDataset, shard: int, cause: Cause) -> Fault:
        return Fault(self._index.paths[shard], dataset.key.name(self._index.groups[shard]), None, cause)

    def _run_alone(self, dataset: ShardedDataset, items: Integers, plan: GatherPlan) -> dict[int, Cause]:
        return self._read(dataset, [plan], (), items)

    def _read(
        self, dataset: ShardedDataset, plans: list[ReadPlan | GatherPlan], regions: Iterable[Region], items: Integers
    ) -> dict[int, Cause]:
        reads = self._plan(dataset, plans, regions)
        with self._files.prefetch(self._ranges_needed([reads])):
            return self._run(reads, items)

    def _split_rows(self, dataset: SplitDataset, shards: Integers, rows: Integers, items: Integers) -> SplitRowReader:
        return SplitRowReader(dataset, shards, rows, items, self._context.fatal_items, self._planner, self._read)

    def _read_split_runs(self, dataset: SplitDataset, runs: Sequence[RowRun], out: Array) -> list[tuple[slice, bool]]:
        if not runs:
            return []
        shards = np.repeat([run.shard for run in runs], [len(run.rows) for run in runs])
        rows = np.concatenate([np.asarray(run.rows) for run in runs])
        places = np.concatenate([run.buffer_row + np.arange(len(run.rows)) for run in runs])
        split_rows = self._split_rows(dataset, shards, rows, places)
        split_rows.fill(out, places)
        failed = ((places.item(row), cause) for row, cause in split_rows.failures.items())
        return [(slice(place, place + 1), cause.kind is FATAL_CHUNK.kind) for place, cause in failed]

    def _read_split_rows(
        self, dataset: SplitDataset, request: RowRequest, shards: Integers, items: Integers
    ) -> list[tuple[ShardedDataset, int, Cause]]:
        _, rows, out = request
        per_sample = rows.size // max(len(rows), 1)
        split_rows = self._split_rows(dataset, shards.repeat(per_sample), rows.ravel(), items.repeat(per_sample))
        split_rows.fill(out.reshape(-1), np.arange(rows.size))
        return [(dataset, row // per_sample, cause) for row, cause in split_rows.failures.items()]

    def _read_step(
        self, requests: Sequence[RowRequest], shards: Integers, items: Integers
    ) -> list[tuple[ShardedDataset, int, Cause]]:
        planned: list[tuple[_DatasetReads, BatchRegions | None]] = []
        failed = []
        for request in requests:
            dataset, rows, out = request
            if isinstance(dataset, SplitDataset):
                failed += self._read_split_rows(dataset, request, shards, items)
                continue
            if dataset.shape is not None and not dataset.row_bytes:
                continue
            if rows.ndim == 1 and dataset.inline_rows is not None:
                out[...] = dataset.inline_rows[shards]
                continue
            plans, left = self._planner(dataset).plan_batch(shards, rows, out)
            regions = BatchRegions(request, shards, left) if left else None
            planned.append((self._plan(dataset, plans, regions.regions if regions else ()), regions))

        with self._files.prefetch(self._ranges_needed(reads for reads, _ in planned)):
            for reads, regions in planned:
                failures = self._run(reads, items)
                if regions is not None:
                    regions.finish(failures)
                failed += [(reads.dataset, row, cause) for row, cause in failures.items()]
        return failed

    def _ranges_needed(self, all_reads: Iterable[_DatasetReads]) -> Iterator[ByteRanges]:
        """What is worth reading ahead for some plans, in the order of its use. A cached chunk is not."""
        for reads in all_reads:
            cache = self.chunk_caches.get(reads.dataset)
            for plan in reads.plans:
                if cache is not None and isinstance(plan, ReadPlan):
                    yield plan.ranges_to_prefetch(cached=cache.has(plan.line))
                else:
                    yield plan.ranges_to_prefetch()

    def _planner(self, dataset: ShardedDataset) -> DatasetPlanner:
        if dataset not in self._planners:
            self._planners[dataset] = DatasetPlanner(dataset, self._index.file_of_shard, self._files.maps)
        return self._planners[dataset]

    def _plan(
        self, dataset: ShardedDataset, plans: list[ReadPlan | GatherPlan], regions: Iterable[Region]
    ) -> _DatasetReads:
        """Add to `plans` one for the regions that are read directly."""
        direct: list[Region] = []
        unplanned: list[Region] = []
        for region in regions:
            (direct if region.geometry.has_table else unplanned).extend(region.as_boxes())
        plan = self._planner(dataset).plan_regions(direct) if direct else None
        return _DatasetReads(dataset, plans if plan is None else [*plans, plan], unplanned)

    def _run(self, reads: _DatasetReads, items: Integers | None) -> dict[int, Cause]:
        failures: dict[int, Cause] = {}
        cache = self.chunk_caches.get(reads.dataset)
        for plan in reads.plans:
            failures |= execute(plan, self._files, self._counters, self._context, items, cache)
        for region in reads.unplanned:
            self._context.working_on(region.sample if items is None else items.item(region.sample))
            try:
                self._read_unplanned(reads.dataset, region)
            except READ_ERRORS as error:
                failures[region.sample] = cause_of(error)
        self._context.working_on()
        return failures

    def _read_unplanned(self, dataset: ShardedDataset, region: Region) -> None:
        if region.box is None:
            self._h5py.read_rows(dataset, region)
        elif region.out.size:
            box, out = region.in_dataset_axes()
            if region.geometry.format.inline:
                out[...] = pick(dataset.index.inline_values(region.shard), box)
            else:
                out[...] = self._h5py.read_box(dataset, region.shard, box)
