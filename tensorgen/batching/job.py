"""The job that decodes blocks and makes batches, the same in a worker as in the user's own process."""

from __future__ import annotations

import contextlib
import os
import time

import numpy as np

from tensorgen.batching.collate import BatchFailed, Collator
from tensorgen.batching.field_builder import BuiltFields, FieldBuilder
from tensorgen.batching.stopwatch import Stopwatch, WorkKey
from tensorgen.batching.user_code import RngKeys, global_generators_restored
from tensorgen.plan.job_spec import JobSpec
from tensorgen.plan.tasks import BatchContents, BatchResult, BatchTask, DecodeTask
from tensorgen.util.arrays import Array
from tensorgen.util.counters import HANDOVER, OPEN, READ
from tensorgen.util.packing import pack
from tensorgen.util.tree import flatten
from tensorgen_workers.job import Context


class BatchJob:
    def __init__(self, recipe: JobSpec) -> None:
        self._recipe = recipe
        self._maker: FieldBuilder | None = None
        self._stopwatch: Stopwatch | None = None
        self.seeds_globals = not recipe.fixed or any(base.calls_functions for base in recipe.samples.bases)

    @classmethod
    def to_send(cls, recipe: JobSpec) -> BatchJob:
        return cls(JobSpec(recipe.samples.for_workers(), recipe.settings))

    def run(self, task: DecodeTask | BatchTask, context: Context) -> BatchResult | tuple[int, int]:
        maker = self._maker = self._maker or FieldBuilder(self._recipe, context)
        if not self._recipe.settings.timed:
            return self._run(task, maker, context)
        self._stopwatch = self._stopwatch or Stopwatch(context)
        maker.tally.enter, inflation = self._stopwatch.enter, maker.tally.inflation
        with self._stopwatch.running(HANDOVER):
            result = self._run(task, maker, context)
        shelf, count = None, len(task.samples) // 8 if isinstance(task, BatchTask) else 0
        if isinstance(task, DecodeTask):
            shelf, count = (task.shelf.part, task.shelf.origins), sum(run[1] for run in task.runs) * (not task.part)
        context.report(WorkKey(shelf, "bytes"), result[0] + maker.tally.inflation - inflation)
        context.report(WorkKey(shelf, "samples"), count)
        return result

    def confirm(self) -> bool:
        with self._stopwatch.running(OPEN) if self._stopwatch else contextlib.nullcontext():
            verdicts = [reader.confirm() for reader in self._maker.readers] if self._maker is not None else []
        return all(verdicts)

    def unseen(self, result: BatchResult | tuple[int, int]) -> list[str]:
        if not isinstance(result, BatchResult):  # A batch reads again what could not be decoded, and so tells.
            return []
        unlabelled = result.contents.unlabelled if result.contents else ()
        failed = np.array([each.sample for each in (*result.failures, *(f for _, f in unlabelled))], np.int64)
        paths = []
        for index, shard in self._recipe.samples.files_of(failed):
            if changed := index.changed(shard):
                paths.append(changed)
            elif not os.access(index.paths[shard], os.R_OK):
                paths.append(index.paths[shard])
        return paths

    def close(self) -> None:
        maker, self._maker = self._maker, None
        for reader in maker.readers if maker is not None else ():
            reader.close()

    def _run(
        self, task: DecodeTask | BatchTask, maker: FieldBuilder, context: Context
    ) -> BatchResult | tuple[int, int]:
        if isinstance(task, DecodeTask):
            began = time.perf_counter()
            maker.tally.enter(READ)
            maker.gatherer(task.shelf.part).decode(task)
            context.report("read", time.perf_counter() - began)
            return maker.tally.take()
        with global_generators_restored() if self.seeds_globals and not context.isolated else contextlib.nullcontext():
            return self._make(task, maker, context)

    def _make(self, task: BatchTask, maker: FieldBuilder, context: Context) -> BatchResult:
        began, recipe = time.perf_counter(), self._recipe
        samples = np.frombuffer(task.samples, np.int64)
        keys = RngKeys(task.seed, task.epoch, samples, task.turns and np.frombuffer(task.turns, np.int64))  # type: ignore[arg-type]
        outs = recipe.packing(len(samples)).arrays(context.output(task.slot)) if recipe.fixed else None
        tensors = maker.make(keys, task.pieces, task.mode, outs)
        read = time.perf_counter()
        context.report("read", read - began)
        if recipe.fixed and not tensors.failures and not tensors.unlabelled:
            return BatchResult(*maker.tally.take(), tensors.seen.tobytes())
        if task.bundle:
            return BatchResult(*maker.tally.take(), refused=True)
        made = self._assemble(task, keys, tensors, maker, context)
        context.report("transform", time.perf_counter() - read)
        return made

    def _assemble(
        self, task: BatchTask, keys: RngKeys, tensors: BuiltFields, maker: FieldBuilder, context: Context
    ) -> BatchResult:
        assembly = Collator(self._recipe, maker, context, task)
        try:
            batch = assembly.run(keys, tensors)
        except BatchFailed as refusal:
            return BatchResult(*maker.tally.take(), failures=(refusal.failure,), refused=True)
        leaves: list[Array] = []
        template = flatten(batch, leaves)
        packing = pack((leaf.shape, leaf.dtype) for leaf in leaves)
        overflow = bytearray(packing.size) if packing.size > task.slot.size else None
        for out, leaf in zip(packing.arrays(overflow or context.view(task.slot)), leaves, strict=True):
            out[...] = leaf
        delivered = np.array(assembly.samples, np.int64).tobytes()
        unlabelled = tuple((leaf, failure) for (_, leaf), failure in tensors.unlabelled.items())
        contents = BatchContents(
            template, packing, delivered, overflow, assembly.repeated, assembly.transformer.drew, unlabelled
        )
        return BatchResult(*maker.tally.take(), assembly.seen.tobytes(), contents, tuple(assembly.failures))
