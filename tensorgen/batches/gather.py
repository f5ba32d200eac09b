"""Getting stored rows in a worker: from shelves of decoded blocks, from the cache, or from the files."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorgen.batches.messages import CacheUse, Decode, Draw, Failure, Mark, Shelf
from tensorgen.batches.packing import Array
from tensorgen.batches.recipe import Recipe
from tensorgen.hdf5.index import Integers
from tensorgen.hdf5.reader import Reader
from tensorgen_workers.job import Context, Death

_REMEMBERED_SHELVES = 64
_DEADLY_BLOCK = Death("died or stalled while decoding its block", stalled=False)


def deadly(sample: int, death: Death) -> Failure:
    return Failure(sample, None, f"each worker that took it {death.cause}", death)


class Gatherer:
    def __init__(self, recipe: Recipe, context: Context) -> None:
        self.reader = Reader(recipe.samples.index, context, whole_files=recipe.samples.whole_file)
        self._recipe = recipe
        self._samples = recipe.samples
        self._context = context
        self._shelves: dict[Shelf, list[Array]] = {}

    def decode(self, task: Decode) -> None:
        *outs, marks = self._arrays(task.shelf)
        sources = [self._samples.sources[number] for number in task.shelf.sources]
        firsts, counts, _ = np.array(task.runs).T
        shards, starts = self._samples.locate(firsts)
        stale = self.reader.vouch(shards)
        self.reader.begin_runs(sources, shards, starts, starts + counts)
        for number, (first, count, row) in enumerate(task.runs):
            rows = slice(row, row + count)
            if number in stale:
                marks[rows] = Mark.FAILED
                continue
            for source, out in zip(sources, outs, strict=True):
                where = source, shards.item(number), starts.item(number), first
                for failed, kills in self.reader.read_run(*where, out[rows], task.part, task.parts):
                    marks[rows][failed] = np.maximum(marks[rows][failed], Mark.DEADLY if kills else Mark.FAILED)
        self.reader.end_runs()

    def private_arrays(self, count: int) -> list[Array]:
        """Room for so many rows of each source."""
        return [
            np.empty(count, object) if source.shape is None else np.empty((count, *source.shape), source.dtype)
            for source in self._samples.sources
        ]

    def gather(
        self,
        samples: Integers,
        outs: Sequence[Array],
        draws: Sequence[Draw] = (),
        cache: tuple[Shelf, int, bytes] | None = None,
    ) -> dict[int, Failure]:
        """Fill each source's `out`. The result has the places that could not be filled."""
        batch = _Batch(samples, *self._samples.locate(samples), outs)
        for place, problem in self.reader.vouch(batch.shards).items():
            batch.failures[place] = Failure(samples.item(place), *problem)
        for sample, death in self._context.fatal.items():
            batch.failures.update(dict.fromkeys(np.flatnonzero(samples == sample).tolist(), deadly(sample, death)))
        left = dict.fromkeys(range(len(outs)))
        for draw in draws:
            self._draw(batch, draw)
            for number in draw.shelf.sources:
                left.pop(number, None)
        if cache is not None:
            self._through_cache(batch, *cache)
            for number in cache[0].sources:
                del left[number]
        if left:
            self._read(batch, list(left), None)
        return batch.failures

    def _draw(self, batch: _Batch, draw: Draw) -> None:
        *arrays, marks = self._arrays(draw.shelf)
        rows = np.frombuffer(draw.rows, np.int64)
        places = None if draw.places is None else np.frombuffer(draw.places, np.int64)
        for number, array in zip(draw.shelf.sources, arrays, strict=True):
            if places is None:
                array.take(rows, axis=0, out=batch.outs[number], mode="clip")  # "raise" would copy twice.
            else:
                batch.outs[number][places] = array[rows]
        found = marks[rows]
        if found.any():
            places = np.arange(len(rows)) if places is None else places
            for place in places[found == Mark.DEADLY].tolist():
                batch.failures.setdefault(place, deadly(batch.samples.item(place), _DEADLY_BLOCK))
            self._read(batch, draw.shelf.sources, places[found == Mark.FAILED])

    def _through_cache(self, batch: _Batch, shelf: Shelf, first: int, uses: bytes) -> None:
        use = np.frombuffer(uses, np.uint8)
        hits, writes = np.flatnonzero(use == CacheUse.READ), np.flatnonzero(use == CacheUse.WRITE)
        self._read(batch, shelf.sources, np.flatnonzero(use != CacheUse.READ) if len(hits) else None)
        for number, array in zip(shelf.sources, self._arrays(shelf), strict=False):
            out = batch.outs[number]
            if len(hits) == len(use):
                array.take(batch.samples - first, axis=0, out=out, mode="clip")
            else:
                out[hits] = array[batch.samples[hits] - first]
                array[batch.samples[writes] - first] = out[writes]

    def _read(self, batch: _Batch, numbers: Sequence[int], places: Integers | None) -> None:
        """Read some sources from the files, at these places or at all, except those that have failed."""
        if batch.failures:
            everywhere = np.arange(len(batch.samples)) if places is None else places
            places = np.setdiff1d(everywhere, list(batch.failures))
        sources = [self._samples.sources[number] for number in numbers]
        outs = [batch.outs[number] for number in numbers]
        if places is None:
            problems = self.reader.read_rows(sources, batch.shards, batch.rows, batch.samples, outs)
        else:
            parts = [np.empty((len(places), *out.shape[1:]), out.dtype) for out in outs]
            chosen = batch.shards[places], batch.rows[places], batch.samples[places]
            problems = {places.item(i): p for i, p in self.reader.read_rows(sources, *chosen, parts).items()}
            for out, part in zip(outs, parts, strict=True):
                out[places] = part
        for place, problem in problems.items():
            batch.failures[place] = Failure(batch.samples.item(place), *problem)

    def _arrays(self, shelf: Shelf) -> list[Array]:
        if shelf not in self._shelves:
            if len(self._shelves) >= _REMEMBERED_SHELVES:
                self._shelves.clear()
            shelving = self._recipe.shelving(shelf.sources, shelf.capacity)
            self._shelves[shelf] = shelving.arrays(self._context.view(shelf.slot))
        return self._shelves[shelf]


class _Batch:
    """A batch that is being filled."""

    __slots__ = ("failures", "outs", "rows", "samples", "shards")

    def __init__(self, samples: Integers, shards: Integers, rows: Integers, outs: Sequence[Array]) -> None:
        self.samples = samples
        self.shards = shards
        self.rows = rows
        self.outs = outs
        self.failures: dict[int, Failure] = {}
