"""Getting stored values in a worker: from shelves of decoded blocks, from the cache, or from the files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorgen.batching.transform_runner import as_array
from tensorgen.batching.user_code import RngKeys, call, seed_globals
from tensorgen.faults import (
    READ_ERRORS,
    Cause,
    FaultKind,
    ReadError,
    cause_of,
)
from tensorgen.fields.casting import cast
from tensorgen.fields.shapes import crop, padded
from tensorgen.fields.tensor_maps import TensorMapReader
from tensorgen.hdf5.reader import ReadFailure, RowRequest, ShardReader
from tensorgen.order.seeds import RngDomain
from tensorgen.plan.job_spec import JobSpec
from tensorgen.plan.tasks import (
    BlockBufferRef,
    BufferRows,
    CacheRequest,
    CacheUse,
    DecodeTask,
    RowStatus,
    SampleFailure,
)
from tensorgen.samples.sample_set import SampleSet
from tensorgen.samples.value_sources import FunctionSource, Hdf5Source, TableSource
from tensorgen.util.arrays import Array, Flags, Integers
from tensorgen.util.counters import READ, ReadCounters
from tensorgen.util.positions import Positions
from tensorgen_workers.job import Context, WorkerLoss

_REMEMBERED_BUFFERS = 64
_DEADLY_BLOCK = WorkerLoss("died or stalled while decoding its block", stalled=False)


def deadly(sample: int, worker_loss: WorkerLoss) -> SampleFailure:
    kind = FaultKind.STALLS_WORKER if worker_loss.stalled else FaultKind.KILLS_WORKER
    return SampleFailure(sample, None, None, Cause(kind, f"each worker that took it {worker_loss.cause}"))


class ReadState:
    """The samples that one set gives to a batch, while they are being read."""

    __slots__ = ("allowed_missing", "augment", "dependents", "failures", "keys", "members", "numbers", "rows", "shards")

    def __init__(
        self, sample_set: SampleSet, members: Integers, numbers: Integers, keys: RngKeys, *, augment: bool
    ) -> None:
        self.members = members
        self.numbers = numbers
        self.shards, self.rows = sample_set.sample_index.locator.locate(numbers)
        self.keys = keys
        self.augment = augment
        self.failures: dict[int, SampleFailure] = {}
        #: When predicting, the places and leaves whose values are all missing, as their fields allow.
        self.allowed_missing: list[tuple[int, int]] | None = None
        #: For each place, what its TensorMaps have made for one another.
        self.dependents: dict[int, dict[Any, Any]] = {}

    def fail(self, batch_row: int, problem: ReadFailure | tuple[None, str | None, Cause]) -> None:
        self.failures.setdefault(batch_row, SampleFailure(self.keys.samples.item(batch_row), *problem))


class SourceReader:
    """One process's reading of one set of samples."""

    def __init__(self, job_spec: JobSpec, sample_set: SampleSet, context: Context, counters: ReadCounters) -> None:
        sharers = sum(len(each.indexes) for each in job_spec.mixture.sample_sets)
        whole_files = sample_set.sample_index.locator.layout == "files"
        self.readers = [
            ShardReader(index, context, counters, sharers, whole_files=whole_files) for index in sample_set.indexes
        ]
        self._counters = counters
        self._job_spec = job_spec
        self._sources: Sequence[Any] = sample_set.sources
        self._locator = sample_set.sample_index.locator
        self._context = context
        self._shelves: dict[BlockBufferRef, list[Array]] = {}

    def decode(self, task: DecodeTask) -> None:
        *outs, marks = self._arrays(task.buffer)
        selection = self._job_spec.mixture.components[task.buffer.component]
        firsts, counts, batch_rows = np.array(task.runs).T
        rows: list[Positions] = []
        if self._locator.windows is not None:
            shards, lows, counts = selection.window_rows(firsts, counts)
            highs = lows + counts
        else:
            (shards, lows), highs = selection.locate(firsts), selection.locate(firsts + counts - 1)[1] + 1
        for first, count, low, high in zip(*(a.tolist() for a in (firsts, counts, lows, highs)), strict=True):
            rows.append(
                range(low, high) if high - low == count else selection.locate(np.arange(first, first + count))[1]
            )
        for number, reader in enumerate(self.readers):
            sources = zip((self._sources[n] for n in task.buffer.source_ids), outs, strict=True)
            datasets = [(source.dataset, out) for source, out in sources if source.index_number == number]
            if not datasets:
                continue
            stale = reader.mark_used(shards)
            reader.begin_runs([dataset for dataset, _ in datasets], shards, lows, highs)
            for run, (shard, batch_row) in enumerate(zip(shards.tolist(), batch_rows.tolist(), strict=True)):
                room = slice(batch_row, batch_row + len(rows[run]))
                if run in stale:
                    marks[room] = np.maximum(marks[room], RowStatus.FAILED)
                    continue
                for dataset, out in datasets:
                    for failed, kills in reader.read_run(
                        dataset, shard, rows[run], batch_row, out[room], task.band, task.band_count
                    ):
                        marks[room][failed] = np.maximum(
                            marks[room][failed], RowStatus.FATAL if kills else RowStatus.FAILED
                        )
            reader.end_runs()

    def allocate(self, source: int, count: int) -> Array:
        """For so many samples of an origin."""
        spec = self._sources[source].spec
        if not self._sources[source].dense:
            return np.empty(count, object)
        return (np.zeros if spec.dtype.kind == "U" else np.empty)((count, *spec.shape), spec.dtype)

    def read(
        self, state: ReadState, outs: Mapping[int, Array], draws: Sequence[BufferRows], cache: CacheRequest | None
    ) -> None:
        """Fill the `out` of some origins, and note the places that could not be filled."""
        for reader in self.readers:
            for batch_row, problem in reader.mark_used(state.shards).items():
                state.fail(batch_row, problem)
        for sample, worker_loss in self._context.fatal.items():
            state.failures.update(
                dict.fromkeys(np.flatnonzero(state.keys.samples == sample).tolist(), deadly(sample, worker_loss))
            )
        left = dict(outs)
        for draw in draws:
            self._draw(state, draw, outs)
            for number in draw.buffer.source_ids:
                left.pop(number, None)
        if cache is None:
            self._read(state, left, None)
            self._call(state, left, (), None)
            return
        use = np.frombuffer(cache.uses, np.uint8)
        hit = use == CacheUse.READ
        self._read(state, {n: left[n] for n in cache.buffer.source_ids}, np.flatnonzero(~hit) if hit.any() else None)
        self._read(state, {n: out for n, out in left.items() if n not in cache.buffer.source_ids}, None)
        rows, writes = state.members - cache.first, use == CacheUse.WRITE
        shelved = list(zip(cache.buffer.source_ids, self._arrays(cache.buffer), strict=False))
        phase = self._counters.enter_phase(READ)
        for number, array in shelved:
            if hit.all():
                array.take(rows, axis=0, out=outs[number], mode="clip")
            else:
                outs[number][hit] = array[rows[hit]]
        self._call(state, left, cache.buffer.source_ids, hit)
        for number, array in shelved if writes.any() else ():
            array[rows[writes]] = outs[number][writes]
        self._counters.enter_phase(phase)

    def absent(self, state: ReadState, number: int) -> Flags | None:
        """Which samples have no value from an origin, unless an array of objects says so with None."""
        source = self._sources[number]
        if isinstance(source, TableSource):
            return source.absent[source.find(state.numbers, state.shards)]
        lacking = source.dataset.unreadable if isinstance(source, Hdf5Source) else None
        return None if lacking is None else lacking[state.shards]

    def _draw(self, state: ReadState, draw: BufferRows, outs: Mapping[int, Array]) -> None:
        *arrays, marks = self._arrays(draw.buffer)
        anchors = np.frombuffer(draw.rows, np.int64)
        batch_rows = None if draw.batch_rows is None else np.frombuffer(draw.batch_rows, np.int64)
        wanted = {number: array for number, array in zip(draw.buffer.source_ids, arrays, strict=True) if number in outs}
        found = marks[anchors] * (self._locator.windows is None)
        for number, array in wanted.items():
            rows = anchors
            if self._locator.windows is not None:
                shards, starts = (
                    (state.shards, state.rows)
                    if batch_rows is None
                    else (state.shards[batch_rows], state.rows[batch_rows])
                )
                rows = (self._sources[number].rows(self._locator, shards, starts).T + (anchors - starts)).T
                found = np.maximum(found, marks[rows].reshape(len(rows), -1).max(axis=1))
            phase = self._counters.enter_phase(READ)
            if batch_rows is None:
                array.take(rows, axis=0, out=outs[number], mode="clip")  # "raise" would copy twice.
            else:
                outs[number][batch_rows] = array[rows]
            self._counters.enter_phase(phase)
        if found.any():
            batch_rows = np.arange(len(anchors)) if batch_rows is None else batch_rows
            for batch_row in batch_rows[found == RowStatus.FATAL].tolist():
                state.failures.setdefault(batch_row, deadly(state.keys.samples.item(batch_row), _DEADLY_BLOCK))
            self._read(state, {number: outs[number] for number in wanted}, batch_rows[found == RowStatus.FAILED])

    def _read(self, state: ReadState, outs: Mapping[int, Array], batch_rows: Integers | None) -> None:
        """Read datasets and tables, at these places or at all, except those that have failed."""
        if state.failures:
            batch_rows = np.setdiff1d(
                np.arange(len(state.rows)) if batch_rows is None else batch_rows, list(state.failures)
            )
        shards, rows, items = (
            a if batch_rows is None else a[batch_rows] for a in (state.shards, state.rows, state.keys.samples)
        )
        takes: list[list[RowRequest]] = [[] for _ in self.readers]
        parts = []
        for number, out in outs.items():
            source = self._sources[number]
            if isinstance(source, TableSource):
                out[...] = source.values[source.find(state.numbers, state.shards)]
            elif isinstance(source, Hdf5Source):
                into = out if batch_rows is None else self.allocate(number, len(batch_rows))
                takes[source.index_number].append(
                    RowRequest(source.dataset, source.rows(self._locator, shards, rows), into)
                )
                parts.append((out, into))
        for reader, some in zip(self.readers, takes, strict=True):
            for batch_row, problem in reader.read_rows(some, shards, items).items() if some else ():
                state.fail(batch_row if batch_rows is None else batch_rows.item(batch_row), problem)
        for out, part in parts if batch_rows is not None else ():
            out[batch_rows] = part

    def _call(self, state: ReadState, outs: Mapping[int, Array], cached: Sequence[int], hit: Flags | None) -> None:
        """Run the read functions, sample by sample, so that each file is opened once."""
        numbers = [number for number in outs if isinstance(self._sources[number], FunctionSource)]
        for batch_row in range(len(state.rows)) if numbers else ():
            group = None
            for number in numbers:
                function = self._sources[number].function
                # What another map has just set counts for more than what the cache has.
                is_set = isinstance(function, TensorMapReader) and function.map in state.dependents.get(batch_row, ())
                if batch_row in state.failures or (
                    hit is not None and hit[batch_row] and number in cached and not is_set
                ):
                    continue
                self._context.working_on(state.keys.samples.item(batch_row))
                try:
                    group = group if group else self.readers[0].group(state.shards.item(batch_row))
                    self._call_one(state, batch_row, number, group, outs[number])
                except READ_ERRORS as error:
                    state.fail(batch_row, (None, self._sources[number].name, cause_of(error)))
            self._context.working_on()

    def _call_one(self, state: ReadState, batch_row: int, number: int, group: Any, out: Array) -> None:
        source: FunctionSource = self._sources[number]
        seed_globals((state.keys.lasting if source.dense else state.keys.of)(RngDomain.READ, batch_row, number))
        name, more = "read", []
        if isinstance(source.function, TensorMapReader):
            name, more = (
                "its TensorMap",
                [state.dependents.setdefault(batch_row, {}), state.augment, bool(self._job_spec.settings.cache_size)],
            )
        elif source.indexed:
            more = [self._locator.h5py_index(state.shards.item(batch_row), state.rows.item(batch_row))]
        phase = self._counters.enter_phase(READ)
        value = call(name, source.function, group, *more)
        self._counters.enter_phase(phase)
        if not source.dense:
            out[batch_row] = None if value is None else as_array(name, value)
            return
        values, changed = cast(crop(as_array(name, value)[np.newaxis], source.spec.shape), out.dtype)
        if changed is not None:
            raise ReadError(
                Cause(FaultKind.USER_CODE, f"{name} returned values that a cast to {out.dtype} would change")
            )
        padded(values, out.shape[1:], source.pad, out[batch_row : batch_row + 1])

    def _arrays(self, shelf: BlockBufferRef) -> list[Array]:
        if shelf not in self._shelves:
            if len(self._shelves) >= _REMEMBERED_BUFFERS * len(self._job_spec.mixture.components):
                self._shelves.clear()
            shelving = self._job_spec.buffer_packing(
                shelf.component, shelf.source_ids, shelf.capacity, by_row=shelf.by_row
            )
            arrays = shelving.arrays(self._context.view(shelf.slot))
            if not self._context.lasting:
                return arrays
            self._shelves[shelf] = arrays
        return self._shelves[shelf]
