"""The job that decodes blocks and makes batches, the same in a worker as in the user's own process."""

from __future__ import annotations

import contextlib
import time

import numpy as np

from tensorgen.batches.assembly import Assembly, Refused
from tensorgen.batches.gather import Gatherer
from tensorgen.batches.messages import Contents, Decode, Failure, Made, MakeBatch
from tensorgen.batches.packing import Array, pack
from tensorgen.batches.recipe import Recipe
from tensorgen.batches.transforms import global_generators_restored
from tensorgen.hdf5.index import Integers
from tensorgen.samples.structure import flatten
from tensorgen_workers.job import Context


class BatchJob:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._gatherer: Gatherer | None = None
        leaves = recipe.samples.request.leaves
        self._first_leaves = [leaves.index(source) for source in range(len(recipe.samples.sources))]
        self._copies = [(leaf, leaves.index(s)) for leaf, s in enumerate(leaves) if leaves.index(s) != leaf]

    def run(self, task: Decode | MakeBatch, context: Context) -> Made | tuple[int, int]:
        gatherer = self._gatherer = self._gatherer or Gatherer(self._recipe, context)
        began = time.perf_counter()
        if isinstance(task, Decode):
            gatherer.decode(task)
            context.report("read", time.perf_counter() - began)
            return gatherer.reader.tally.take()
        samples = np.frombuffer(task.samples, np.int64)
        if self._recipe.as_stored:
            leaves = self._recipe.packing(len(samples)).arrays(context.output(task.slot))
            stored = [leaves[leaf] for leaf in self._first_leaves]
        else:
            stored = gatherer.private_arrays(len(samples))
        failures = gatherer.gather(samples, stored, task.draws, task.cache)
        read = time.perf_counter()
        context.report("read", read - began)
        if self._recipe.as_stored and not failures:
            for leaf, original in self._copies:
                leaves[leaf][...] = leaves[original]
            return Made(*gatherer.reader.tally.take())
        if task.bundle:
            return Made(*gatherer.reader.tally.take(), refused=True)
        made = self._assemble(task, samples, stored, failures, gatherer, context)
        context.report("transform", time.perf_counter() - read)
        return made

    def confirm(self) -> bool:
        return self._gatherer is None or self._gatherer.reader.confirm()

    def close(self) -> None:
        gatherer, self._gatherer = self._gatherer, None
        if gatherer is not None:
            gatherer.reader.close()

    def _assemble(
        self,
        task: MakeBatch,
        samples: Integers,
        stored: list[Array],
        failures: dict[int, Failure],
        gatherer: Gatherer,
        context: Context,
    ) -> Made:
        assembly = Assembly(self._recipe, gatherer, context, task)
        try:
            with contextlib.nullcontext() if context.isolated else global_generators_restored():
                batch = assembly.run(samples, stored, failures)
        except Refused as refusal:
            return Made(*gatherer.reader.tally.take(), failures=(refusal.failure,), refused=True)
        leaves: list[Array] = []
        template = flatten(batch, leaves)
        packing = pack((leaf.shape, leaf.dtype) for leaf in leaves)
        overflow = bytearray(packing.size) if packing.size > task.slot.size else None
        for out, leaf in zip(packing.arrays(overflow or context.view(task.slot)), leaves, strict=True):
            out[...] = leaf
        delivered = np.array(assembly.samples, np.int64).tobytes()
        contents = Contents(template, packing, delivered, overflow, assembly.repeated, assembly.caller.drew)
        return Made(*gatherer.reader.tally.take(), contents, tuple(assembly.failures))
