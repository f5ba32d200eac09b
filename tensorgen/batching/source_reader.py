"""Getting stored values in a worker: from buffers of decoded blocks, from the cache, or from their sources."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tensorgen.batching import ragged_blocks, series_reads, varying_values
from tensorgen.batching.read_function_caller import ReadFunctionCaller
from tensorgen.batching.read_state import ReadState
from tensorgen.conventions.registry import recognise
from tensorgen.faults import Cause, Fault, FaultKind
from tensorgen.hdf5.reader import ShardReader
from tensorgen.hdf5.requests import RowRequest, RowRun, RunRequest
from tensorgen.plan.job_spec import JobSpec
from tensorgen.plan.read_size import read_size_of
from tensorgen.plan.tasks import (
    BlockBufferRef,
    BufferRows,
    CacheRequest,
    CacheUse,
    ComponentRows,
    DecodeTask,
    RaggedCacheRequest,
    RowStatus,
    SampleFailure,
    ValuesToCache,
)
from tensorgen.ragged import SampleValues
from tensorgen.ragged_block import RaggedBlock
from tensorgen.samples.sample_set import SampleSet
from tensorgen.util.arrays import Array, Integers
from tensorgen.util.axis_indices import AxisIndices
from tensorgen.util.counters import DECODE, READ, ReadCounters
from tensorgen_workers.job import Context, WorkerLoss

# For each component, the arrays of so many buffers are kept from task to task.
_REMEMBERED_BUFFERS = 64
_FATAL_BLOCK = WorkerLoss("died or stalled while decoding its block", stalled=False)


class SourceReader:
    """A worker's reader of the value sources of one sample set.

    It fills block buffers for decode tasks, and gets `FieldBuilder` the stored values of a batch. The arrays to fill
    are keyed by their source's id.
    """

    def __init__(self, job_spec: JobSpec, sample_set: SampleSet, context: Context, counters: ReadCounters) -> None:
        reader_count = sum(len(other_set.indexes) for other_set in job_spec.mixture.sample_sets)
        self._locator = sample_set.sample_index.locator
        whole_files = self._locator.layout == "files"
        read_size = read_size_of(sample_set, job_spec.settings)
        #: One for each `ShardIndex`.
        self.readers = [
            ShardReader(index, context, counters, reader_count, recognise, whole_files=whole_files, read_size=read_size)
            for index in sample_set.indexes
        ]
        #: The values that ragged caches have asked for, until `FieldBuilder` takes them.
        self.to_cache: list[ValuesToCache] = []
        caching = bool(job_spec.settings.cache_size)
        self._functions = ReadFunctionCaller(sample_set, self.readers[0], context, counters, caching=caching)
        self._counters = counters
        self._job_spec = job_spec
        self._sources = sample_set.sources
        self._context = context
        self._buffers: dict[BlockBufferRef, list[Array]] = {}

    def decode(self, task: DecodeTask) -> None:
        """Fill some runs of a block buffer, and give a status to each row that could not be filled."""
        *outs, statuses = self._arrays(task.buffer)
        runs = self._runs(task)
        requests: list[RunRequest] = []
        for place in sorted(set(self._decoded_at(task.buffer))):
            source = self._sources[task.buffer.source_ids[place]]
            if source.dense:
                requests += source.read_block(runs, outs[place])
            else:
                dataset, own_runs = source.datasets[0], runs[task.band :: task.band_count]
                ragged_blocks.fill(outs[place], dataset, own_runs, self.readers[dataset.index_number], self._context)
        for index_number, reader in enumerate(self.readers):
            reader_requests = [request for request in requests if request.dataset.index_number == index_number]
            for rows, is_fatal in reader.read_runs(reader_requests, task.band, task.band_count):
                statuses[rows] = np.maximum(statuses[rows], RowStatus.FATAL if is_fatal else RowStatus.FAILED)

    def allocate(self, source_id: int, count: int) -> Array:
        """An array that can take a source's values for `count` samples."""
        source = self._sources[source_id]
        shape, dtype = source.spec.whole_shape, source.spec.dtype
        if not source.dense or shape is None or dtype is None:
            return np.empty(count, object)
        return (np.zeros if dtype.kind == "U" else np.empty)((count, *shape), dtype)

    def read(
        self, state: ReadState, outs: Mapping[int, Array], request: ComponentRows, converted_outs: Mapping[int, Array]
    ) -> dict[int, SampleValues]:
        """Give the values of the sources in `outs`, and note in `state` the samples that fail.

        They are those arrays, filled, unless a source's values vary in shape or are converted, which may be done into
        `converted_outs`. What a block buffer or a cache has is not read again.
        """
        batch_rows, shards = None, state.samples.shards
        if self._locator.crosses_shards:
            batch_rows, shards = self._locator.shards_reached(state.samples.numbers)
        for reader in self.readers:
            _fail(state, reader.mark_used(shards), batch_rows)
        for sample, worker_loss in self._context.fatal_items.items():
            failure = SampleFailure(sample, None, None, _cause_of_loss(worker_loss))
            state.failures.update(dict.fromkeys(np.flatnonzero(state.keys.samples == sample).tolist(), failure))
        unread = dict(outs)
        for buffer_rows in request.buffer_rows:
            self._copy_from_blocks(state, buffer_rows, outs)
            for source_id in buffer_rows.buffer.source_ids:
                unread.pop(source_id, None)
        values: dict[int, SampleValues] = dict(outs)
        for source_id, out in outs.items():
            if self._sources[source_id].varies:
                is_unread = unread.pop(source_id, None) is not None
                values[source_id] = self._read_varying(state, source_id, out, request, is_unread=is_unread)
        if request.cache is None:
            self._read_sources(state, unread, None)
            self._functions.fill(state, unread, (), None)
        else:
            self._read_through_cache(state, unread, request.cache)
        for source_id, out in outs.items():
            if not self._sources[source_id].varies:
                values[source_id] = self._converted(state, source_id, out, None, converted_outs.get(source_id))
        return values

    def _converted(
        self, state: ReadState, source_id: int, stored: SampleValues, batch_rows: Integers | None, out: Array | None
    ) -> SampleValues:
        """A source's values for these batch rows, or for all, after its conversion if it has one."""
        source = self._sources[source_id]
        if source.conversion is None:
            return stored
        phase = self._counters.enter_phase(DECODE)
        batch_rows = np.arange(len(stored)) if batch_rows is None else batch_rows
        is_read = ~np.isin(batch_rows, list(state.failures)) if state.failures else np.ones(len(batch_rows), bool)
        shards = source.shards_to_read(state.samples.take(batch_rows))
        if source.decoder is not None:  # Each row of a window is a value of its own.
            is_read, batch_rows = is_read.repeat(shards[0].size), batch_rows.repeat(shards[0].size)
            shards = shards.ravel()
        values, failures = source.conversion.apply(stored, shards, is_read, out)
        for row, cause in failures.items():
            state.fail(batch_rows.item(row), cause, source.name)
        self._counters.enter_phase(phase)
        return values

    def _read_varying(
        self, state: ReadState, source_id: int, out: Array, request: ComponentRows, *, is_unread: bool
    ) -> SampleValues:
        """The values of a source that is ragged or decoded. Unless `is_unread`, `out` has its stored values already."""
        source = self._sources[source_id]
        cache = next((each for each in request.ragged_caches if each.source_id == source_id), None)
        parts: list[tuple[Integers, SampleValues]] = []
        is_wanted = np.ones(len(out), bool)
        is_wanted[list(state.failures)] = False
        if cache is not None:
            hits, cached = varying_values.from_cache(cache, self._context)
            if cached is not None:
                parts.append((hits, cached))
                is_wanted[hits] = False
        batch_rows = np.flatnonzero(is_wanted)
        if len(batch_rows):
            values: SampleValues
            if source.dense:
                if is_unread:
                    self._read_sources(state, {source_id: out}, None if is_wanted.all() else batch_rows)
                values = source.unpadded((out if is_wanted.all() else out[batch_rows]).reshape(-1, *source.row_shape))
            else:
                values = self._read_ragged(state, source_id, batch_rows)
            values = self._converted(state, source_id, values, batch_rows, None)
            if source.decoder is not None:
                phase = self._counters.enter_phase(DECODE)
                values = varying_values.decoded(source, values, state, batch_rows, self._context)
                self._counters.enter_phase(phase)
            parts.append((batch_rows, values))
            if cache is not None and cache.wants_values:
                self._offer_to_cache(state, request.component, cache, batch_rows, values)
        return varying_values.merged(len(out), parts)

    def _read_ragged(self, state: ReadState, source_id: int, batch_rows: Integers) -> SampleValues:
        """Read a source that is not dense. For a decoder, each row of a window is read as a value of its own."""
        source = self._sources[source_id]
        (dataset,) = source.datasets
        samples, reader = state.samples.take(batch_rows), self.readers[dataset.index_number]
        rows, shards = source.rows_to_read(samples), source.shards_to_read(samples)
        parts = ragged_blocks.taken(state.ragged_blocks.get(source_id, ()), batch_rows)
        if source.decoder is not None and source.offsets is not None:
            rows, shards, batch_rows = rows.ravel(), shards.ravel(), batch_rows.repeat(source.offsets.size)
        if parts:
            left = np.setdiff1d(np.arange(len(rows)), np.concatenate([places for places, _ in parts]))
            if len(left):
                items = state.keys.samples[batch_rows[left]]
                values, faults = reader.read_ragged(dataset, rows[left], shards[left], items)
                _fail(state, faults, batch_rows[left])
                parts.append((left, values))
            return varying_values.merged(len(rows), parts)
        if source.offsets is None:
            values, faults = reader.read_ragged(dataset, rows, shards, state.keys.samples[batch_rows])
        else:
            values, faults = series_reads.read_ragged_windows(
                reader, dataset, rows, shards, state.keys.samples[batch_rows]
            )
        _fail(state, faults, batch_rows)
        return values

    def _offer_to_cache(
        self, state: ReadState, component: int, cache: RaggedCacheRequest, batch_rows: Integers, values: SampleValues
    ) -> None:
        was_read = ~np.isin(batch_rows, list(state.failures))
        if (absent := self._sources[cache.source_id].absent(state.samples)) is not None:
            was_read &= ~absent[batch_rows]
        if (kept := varying_values.values_to_cache(values, was_read)) is not None:
            self.to_cache.append(ValuesToCache(component, cache.source_id, state.selected[batch_rows[was_read]], kept))

    def _runs(self, task: DecodeTask) -> list[RowRun]:
        """The stored rows behind a task's runs of selected samples."""
        selection = self._job_spec.mixture.selection(task.buffer.component)
        firsts, counts, buffer_rows = np.array(task.runs).T
        if self._locator.windows is not None:
            shards, lows, counts = selection.window_rows(firsts, counts)
            highs = lows + counts
        else:
            shards, lows = selection.locate(firsts)
            highs = selection.locate(firsts + counts - 1)[1] + 1
        runs = []
        columns = (array.tolist() for array in (firsts, counts, shards, lows, highs, buffer_rows))
        for first, count, shard, low, high, buffer_row in zip(*columns, strict=True):
            rows: AxisIndices = range(low, high)
            if len(rows) != count:  # The selection leaves some of these rows out.
                rows = selection.locate(np.arange(first, first + count))[1]
            runs.append(RowRun(shard, rows, buffer_row))
        return series_reads.runs_by_shard(runs, self._locator.row_starts) if self._locator.crosses_shards else runs

    def _copy_from_blocks(self, state: ReadState, buffer_rows: BufferRows, outs: Mapping[int, Array]) -> None:
        """Copy some samples' rows from a block buffer into `outs`, and deal with those that could not be decoded."""
        *arrays, statuses = self._arrays(buffer_rows.buffer)
        first_rows = np.frombuffer(buffer_rows.rows, np.int64)
        batch_rows = None if buffer_rows.batch_rows is None else np.frombuffer(buffer_rows.batch_rows, np.int64)
        wanted = {n: array for n, array in zip(buffer_rows.buffer.source_ids, arrays, strict=True) if n in outs}
        in_windows = self._locator.windows is not None
        worst_status = np.zeros(len(first_rows), statuses.dtype) if in_windows else statuses[first_rows]
        for source_id, array in list(wanted.items()):
            rows = first_rows
            if in_windows:
                samples = state.samples if batch_rows is None else state.samples.take(batch_rows)
                offsets = self._sources[source_id].offsets
                assert offsets is not None
                rows = (
                    self._locator.window_rows(samples.shards, samples.rows, offsets).T + first_rows - samples.rows
                ).T
                worst_status = np.maximum(worst_status, statuses[rows].reshape(len(rows), -1).max(axis=1))
            if not self._sources[source_id].dense:
                block = RaggedBlock(wanted.pop(source_id), self._sources[source_id].datasets[0].dtype)
                in_block = np.arange(len(rows)) if batch_rows is None else batch_rows
                state.ragged_blocks.setdefault(source_id, []).append(ragged_blocks.RowsInBlock(block, in_block, rows))
                continue
            phase = self._counters.enter_phase(READ)
            if batch_rows is None:
                array.take(rows, axis=0, out=outs[source_id], mode="clip")  # "raise" would copy twice.
            else:
                outs[source_id][batch_rows] = array[rows]
            self._counters.enter_phase(phase)
        if worst_status.any():
            batch_rows = np.arange(len(first_rows)) if batch_rows is None else batch_rows
            for batch_row in batch_rows[worst_status == RowStatus.FATAL].tolist():
                state.fail(batch_row, _cause_of_loss(_FATAL_BLOCK))
            # A row that failed to decode is read again, which meets the error with its sample at hand.
            self._read_sources(state, {n: outs[n] for n in wanted}, batch_rows[worst_status == RowStatus.FAILED])

    def _read_through_cache(self, state: ReadState, outs: Mapping[int, Array], cache: CacheRequest) -> None:
        """Fill `outs` from the row cache where it has a sample, read the rest, and write to it what `cache` asks."""
        cached = dict(zip(cache.buffer.source_ids, self._arrays(cache.buffer), strict=False))
        uses = np.frombuffer(cache.uses, np.uint8)
        cache_rows = state.selected - cache.first
        hits, writes = uses == CacheUse.READ, uses == CacheUse.WRITE
        self._read_sources(state, {n: outs[n] for n in cached}, np.flatnonzero(~hits) if hits.any() else None)
        self._read_sources(state, {n: out for n, out in outs.items() if n not in cached}, None)
        phase = self._counters.enter_phase(READ)
        for source_id, array in cached.items():
            if hits.all():
                array.take(cache_rows, axis=0, out=outs[source_id], mode="clip")
            else:
                outs[source_id][hits] = array[cache_rows[hits]]
        self._functions.fill(state, outs, cache.buffer.source_ids, hits)
        if writes.any():
            for source_id, array in cached.items():
                array[cache_rows[writes]] = outs[source_id][writes]
        self._counters.enter_phase(phase)

    def _read_sources(self, state: ReadState, outs: Mapping[int, Array], batch_rows: Integers | None) -> None:
        """Read all sources but functions, for these batch rows or for all, leaving out the samples that have failed."""
        outs = {source_id: out for source_id, out in outs.items() if self._sources[source_id].function is None}
        if not outs:
            return
        if state.failures:
            wanted = np.arange(len(state.selected)) if batch_rows is None else batch_rows
            batch_rows = np.setdiff1d(wanted, list(state.failures))
        samples, sample_numbers = state.samples, state.keys.samples
        targets = outs
        if batch_rows is not None:
            samples, sample_numbers = samples.take(batch_rows), sample_numbers[batch_rows]
            targets = {source_id: self.allocate(source_id, len(batch_rows)) for source_id in outs}
        requests: dict[int, list[RowRequest]] = {}
        for source_id, target in targets.items():
            source = self._sources[source_id]
            for request in source.read(samples, target):
                if self._locator.crosses_shards and source.offsets is not None:
                    reader, shards = self.readers[request.dataset.index_number], source.shards_to_read(samples)
                    _fail(state, series_reads.read_windows(reader, request, shards, sample_numbers), batch_rows)
                else:
                    requests.setdefault(request.dataset.index_number, []).append(request)
        for index_number in sorted(requests):
            faults = self.readers[index_number].read_rows(requests[index_number], samples.shards, sample_numbers)
            _fail(state, faults, batch_rows)
        if batch_rows is not None:
            for source_id, out in outs.items():
                out[batch_rows] = targets[source_id]

    def _decoded_at(self, buffer: BlockBufferRef) -> list[int]:
        """For each source of a block buffer, the place of the first that has the same rows, as a target its input's."""
        keys = [self._sources[source_id].block_key for source_id in buffer.source_ids]
        return [place if key is None else keys.index(key) for place, key in enumerate(keys)]

    def _arrays(self, buffer: BlockBufferRef) -> list[Array]:
        """A buffer's array for each of its sources, and then its rows' statuses."""
        if buffer not in self._buffers:
            if len(self._buffers) >= _REMEMBERED_BUFFERS * len(self._job_spec.mixture.components):
                self._buffers.clear()
            packing = self._job_spec.buffer_packing(
                buffer.component, buffer.source_ids, buffer.capacity, by_row=buffer.by_row
            )
            arrays = packing.arrays(self._context.view(buffer.slot))
            if buffer.by_row:
                arrays[:-1] = [arrays[place] for place in self._decoded_at(buffer)]
            if not self._context.buffers_outlive_tasks:
                return arrays
            self._buffers[buffer] = arrays
        return self._buffers[buffer]


def _fail(state: ReadState, faults: Mapping[int, Fault], batch_rows: Integers | None) -> None:
    """Note the faults of a read. They are keyed by their place in `batch_rows`, or else by batch row."""
    for row, fault in faults.items():
        state.fail(row if batch_rows is None else batch_rows.item(row), fault.cause, fault.dataset, fault.file)


def _cause_of_loss(worker_loss: WorkerLoss) -> Cause:
    kind = FaultKind.STALLS_WORKER if worker_loss.stalled else FaultKind.KILLS_WORKER
    return Cause(kind, f"each worker that took it {worker_loss.cause}")
