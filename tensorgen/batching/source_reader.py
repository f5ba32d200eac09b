"""Getting stored values in a worker: from shelves of decoded blocks, from the cache, or from the files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorgen.batching.transform_runner import as_array
from tensorgen.batching.user_code import FunctionFailed, RngKeys, call, seed_globals
from tensorgen.errors import READ_ERRORS, ReadError, explain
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


def deadly(sample: int, death: WorkerLoss) -> SampleFailure:
    return SampleFailure(sample, None, None, f"each worker that took it {death.cause}", death)


class ReadState:
    """The samples that one set gives to a batch, while they are being read."""

    __slots__ = ("augment", "dependents", "failures", "keys", "members", "numbers", "rows", "shards", "void")

    def __init__(self, base: SampleSet, members: Integers, numbers: Integers, keys: RngKeys, *, augment: bool) -> None:
        self.members = members
        self.numbers = numbers
        self.shards, self.rows = base.frame.numbering.locate(numbers)
        self.keys = keys
        self.augment = augment
        self.failures: dict[int, SampleFailure] = {}
        #: When predicting, the places and leaves whose values are all missing, as their fields allow.
        self.void: list[tuple[int, int]] | None = None
        #: For each place, what its TensorMaps have made for one another.
        self.dependents: dict[int, dict[Any, Any]] = {}

    def fail(self, place: int, problem: ReadFailure | tuple[None, str | None, str]) -> None:
        self.failures.setdefault(place, SampleFailure(self.keys.samples.item(place), *problem))


class SourceReader:
    """One process's reading of one set of samples."""

    def __init__(self, recipe: JobSpec, base: SampleSet, context: Context, tally: ReadCounters) -> None:
        sharers = sum(len(each.indexes) for each in recipe.samples.bases)
        whole_files = base.frame.numbering.layout == "files"
        self.readers = [ShardReader(index, context, tally, sharers, whole_files=whole_files) for index in base.indexes]
        self._tally = tally
        self._recipe = recipe
        self._origins: Sequence[Any] = base.origins
        self._numbering = base.frame.numbering
        self._context = context
        self._shelves: dict[BlockBufferRef, list[Array]] = {}

    def decode(self, task: DecodeTask) -> None:
        *outs, marks = self._arrays(task.shelf)
        selection = self._recipe.samples.parts[task.shelf.part]
        firsts, counts, places = np.array(task.runs).T
        rows: list[Positions] = []
        if self._numbering.windows is not None:
            shards, lows, counts = selection.hulls(firsts, counts)
            highs = lows + counts
        else:
            (shards, lows), highs = selection.locate(firsts), selection.locate(firsts + counts - 1)[1] + 1
        for first, count, low, high in zip(*(a.tolist() for a in (firsts, counts, lows, highs)), strict=True):
            rows.append(
                range(low, high) if high - low == count else selection.locate(np.arange(first, first + count))[1]
            )
        for number, reader in enumerate(self.readers):
            origins = zip((self._origins[n] for n in task.shelf.origins), outs, strict=True)
            sources = [(origin.source, out) for origin, out in origins if origin.index == number]
            if not sources:
                continue
            stale = reader.vouch(shards)
            reader.begin_runs([source for source, _ in sources], shards, lows, highs)
            for run, (shard, place) in enumerate(zip(shards.tolist(), places.tolist(), strict=True)):
                room = slice(place, place + len(rows[run]))
                if run in stale:
                    marks[room] = np.maximum(marks[room], RowStatus.FAILED)
                    continue
                for source, out in sources:
                    for failed, kills in reader.read_run(
                        source, shard, rows[run], place, out[room], task.part, task.parts
                    ):
                        marks[room][failed] = np.maximum(
                            marks[room][failed], RowStatus.DEADLY if kills else RowStatus.FAILED
                        )
            reader.end_runs()

    def room(self, origin: int, count: int) -> Array:
        """For so many samples of an origin."""
        form = self._origins[origin].form
        if not self._origins[origin].dense:
            return np.empty(count, object)
        return (np.zeros if form.dtype.kind == "U" else np.empty)((count, *form.shape), form.dtype)

    def gather(
        self, lot: ReadState, outs: Mapping[int, Array], draws: Sequence[BufferRows], cache: CacheRequest | None
    ) -> None:
        """Fill the `out` of some origins, and note the places that could not be filled."""
        for reader in self.readers:
            for place, problem in reader.vouch(lot.shards).items():
                lot.fail(place, problem)
        for sample, death in self._context.fatal.items():
            lot.failures.update(
                dict.fromkeys(np.flatnonzero(lot.keys.samples == sample).tolist(), deadly(sample, death))
            )
        left = dict(outs)
        for draw in draws:
            self._draw(lot, draw, outs)
            for number in draw.shelf.origins:
                left.pop(number, None)
        if cache is None:
            self._read(lot, left, None)
            self._call(lot, left, (), None)
            return
        use = np.frombuffer(cache.uses, np.uint8)
        hit = use == CacheUse.READ
        self._read(lot, {n: left[n] for n in cache.shelf.origins}, np.flatnonzero(~hit) if hit.any() else None)
        self._read(lot, {n: out for n, out in left.items() if n not in cache.shelf.origins}, None)
        rows, writes = lot.members - cache.first, use == CacheUse.WRITE
        shelved = list(zip(cache.shelf.origins, self._arrays(cache.shelf), strict=False))
        stage = self._tally.enter(READ)
        for number, array in shelved:
            if hit.all():
                array.take(rows, axis=0, out=outs[number], mode="clip")
            else:
                outs[number][hit] = array[rows[hit]]
        self._call(lot, left, cache.shelf.origins, hit)
        for number, array in shelved if writes.any() else ():
            array[rows[writes]] = outs[number][writes]
        self._tally.enter(stage)

    def absent(self, lot: ReadState, number: int) -> Flags | None:
        """Which samples have no value from an origin, unless an array of objects says so with None."""
        origin = self._origins[number]
        if isinstance(origin, TableSource):
            return origin.absent[origin.find(lot.numbers, lot.shards)]
        lacking = origin.source.lacking if isinstance(origin, Hdf5Source) else None
        return None if lacking is None else lacking[lot.shards]

    def _draw(self, lot: ReadState, draw: BufferRows, outs: Mapping[int, Array]) -> None:
        *arrays, marks = self._arrays(draw.shelf)
        anchors = np.frombuffer(draw.rows, np.int64)
        places = None if draw.places is None else np.frombuffer(draw.places, np.int64)
        wanted = {number: array for number, array in zip(draw.shelf.origins, arrays, strict=True) if number in outs}
        found = marks[anchors] * (self._numbering.windows is None)
        for number, array in wanted.items():
            rows = anchors
            if self._numbering.windows is not None:
                shards, starts = (lot.shards, lot.rows) if places is None else (lot.shards[places], lot.rows[places])
                rows = (self._origins[number].rows(self._numbering, shards, starts).T + (anchors - starts)).T
                found = np.maximum(found, marks[rows].reshape(len(rows), -1).max(axis=1))
            stage = self._tally.enter(READ)
            if places is None:
                array.take(rows, axis=0, out=outs[number], mode="clip")  # "raise" would copy twice.
            else:
                outs[number][places] = array[rows]
            self._tally.enter(stage)
        if found.any():
            places = np.arange(len(anchors)) if places is None else places
            for place in places[found == RowStatus.DEADLY].tolist():
                lot.failures.setdefault(place, deadly(lot.keys.samples.item(place), _DEADLY_BLOCK))
            self._read(lot, {number: outs[number] for number in wanted}, places[found == RowStatus.FAILED])

    def _read(self, lot: ReadState, outs: Mapping[int, Array], places: Integers | None) -> None:
        """Read datasets and tables, at these places or at all, except those that have failed."""
        if lot.failures:
            places = np.setdiff1d(np.arange(len(lot.rows)) if places is None else places, list(lot.failures))
        shards, rows, items = (a if places is None else a[places] for a in (lot.shards, lot.rows, lot.keys.samples))
        takes: list[list[RowRequest]] = [[] for _ in self.readers]
        parts = []
        for number, out in outs.items():
            origin = self._origins[number]
            if isinstance(origin, TableSource):
                out[...] = origin.values[origin.find(lot.numbers, lot.shards)]
            elif isinstance(origin, Hdf5Source):
                into = out if places is None else self.room(number, len(places))
                takes[origin.index].append(RowRequest(origin.source, origin.rows(self._numbering, shards, rows), into))
                parts.append((out, into))
        for reader, some in zip(self.readers, takes, strict=True):
            for place, problem in reader.read_rows(some, shards, items).items() if some else ():
                lot.fail(place if places is None else places.item(place), problem)
        for out, part in parts if places is not None else ():
            out[places] = part

    def _call(self, lot: ReadState, outs: Mapping[int, Array], cached: Sequence[int], hit: Flags | None) -> None:
        """Run the read functions, sample by sample, so that each file is opened once."""
        numbers = [number for number in outs if isinstance(self._origins[number], FunctionSource)]
        for place in range(len(lot.rows)) if numbers else ():
            group = None
            for number in numbers:
                function = self._origins[number].function
                # What another map has just set counts for more than what the cache has.
                is_set = isinstance(function, TensorMapReader) and function.map in lot.dependents.get(place, ())
                if place in lot.failures or (hit is not None and hit[place] and number in cached and not is_set):
                    continue
                self._context.working_on(lot.keys.samples.item(place))
                try:
                    group = group if group else self.readers[0].group(lot.shards.item(place))
                    self._call_one(lot, place, number, group, outs[number])
                except (FunctionFailed, *READ_ERRORS) as error:
                    cause = str(error) if isinstance(error, FunctionFailed) else explain(error)
                    lot.fail(place, (None, self._origins[number].name, cause))
            self._context.working_on()

    def _call_one(self, lot: ReadState, place: int, number: int, group: Any, out: Array) -> None:
        origin: FunctionSource = self._origins[number]
        seed_globals((lot.keys.lasting if origin.dense else lot.keys.of)(RngDomain.READ, place, number))
        name, more = "read", []
        if isinstance(origin.function, TensorMapReader):
            name, more = (
                "its TensorMap",
                [lot.dependents.setdefault(place, {}), lot.augment, bool(self._recipe.settings.cache_size)],
            )
        elif origin.indexed:
            more = [self._numbering.index(lot.shards.item(place), lot.rows.item(place))]
        stage = self._tally.enter(READ)
        value = call(name, origin.function, group, *more)
        self._tally.enter(stage)
        if not origin.dense:
            out[place] = None if value is None else as_array(name, value)
            return
        values, changed = cast(crop(as_array(name, value)[np.newaxis], origin.form.shape), out.dtype)
        if changed is not None:
            raise ReadError(f"{name} returned values that a cast to {out.dtype} would change")
        padded(values, out.shape[1:], origin.pad, out[place : place + 1])

    def _arrays(self, shelf: BlockBufferRef) -> list[Array]:
        if shelf not in self._shelves:
            if len(self._shelves) >= _REMEMBERED_BUFFERS * len(self._recipe.samples.parts):
                self._shelves.clear()
            shelving = self._recipe.shelving(shelf.part, shelf.origins, shelf.capacity, by_row=shelf.by_row)
            arrays = shelving.arrays(self._context.view(shelf.slot))
            if not self._context.lasting:
                return arrays
            self._shelves[shelf] = arrays
        return self._shelves[shelf]
