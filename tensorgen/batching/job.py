"""The job that decodes blocks and makes batches, the same in a worker as in the user's own process."""

from __future__ import annotations

import contextlib
import time

import numpy as np

from tensorgen.batching.collate import BatchFailed, Collator
from tensorgen.batching.field_builder import BuiltFields, FieldBuilder
from tensorgen.batching.stopwatch import Stopwatch, WorkKey
from tensorgen.batching.user_code import RngKeys, global_generators_restored
from tensorgen.plan.job_spec import JobSpec
from tensorgen.plan.tasks import BatchContents, BatchResult, BatchTask, DecodeTask
from tensorgen.storage.registry import storage_for
from tensorgen.util.arrays import Array
from tensorgen.util.counters import HANDOVER, OPEN, READ
from tensorgen.util.packing import pack
from tensorgen.util.tree import flatten
from tensorgen_workers.job import Context


class BatchJob:
    def __init__(self, job_spec: JobSpec) -> None:
        self._job_spec = job_spec
        self._builder: FieldBuilder | None = None
        self._stopwatch: Stopwatch | None = None
        self.seeds_globals = not job_spec.fixed or any(
            sample_set.calls_functions for sample_set in job_spec.mixture.sample_sets
        )

    @classmethod
    def to_send(cls, job_spec: JobSpec) -> BatchJob:
        return cls(JobSpec(job_spec.mixture.for_workers(), job_spec.settings))

    def run(self, task: DecodeTask | BatchTask, context: Context) -> BatchResult | tuple[int, int]:
        builder = self._builder = self._builder or FieldBuilder(self._job_spec, context)
        if not self._job_spec.settings.timed:
            return self._run(task, builder, context)
        self._stopwatch = self._stopwatch or Stopwatch(context)
        builder.counters.enter_phase, inflation = self._stopwatch.enter_phase, builder.counters.inflation
        with self._stopwatch.running(HANDOVER):
            result = self._run(task, builder, context)
        shelf, count = None, len(task.samples) // 8 if isinstance(task, BatchTask) else 0
        if isinstance(task, DecodeTask):
            shelf, count = (
                (task.buffer.component, task.buffer.source_ids),
                sum(run[1] for run in task.runs) * (not task.band),
            )
        context.report(WorkKey(shelf, "bytes"), result[0] + builder.counters.inflation - inflation)
        context.report(WorkKey(shelf, "samples"), count)
        return result

    def confirm(self) -> bool:
        with self._stopwatch.running(OPEN) if self._stopwatch else contextlib.nullcontext():
            verdicts = [reader.confirm() for reader in self._builder.readers] if self._builder is not None else []
        return all(verdicts)

    def unreachable_files(self, result: BatchResult | tuple[int, int]) -> list[str]:
        if not isinstance(result, BatchResult):  # A batch reads again what could not be decoded, and so tells.
            return []
        unlabelled = result.contents.unlabelled if result.contents else ()
        failed = np.array([each.sample for each in (*result.failures, *(f for _, f in unlabelled))], np.int64)
        paths = []
        for index, shard in self._job_spec.mixture.files_of(failed):
            if changed := index.changed_file(shard):
                paths.append(changed)
            elif not storage_for(index.paths[shard]).is_readable(index.paths[shard]):
                paths.append(index.paths[shard])
        return paths

    def close(self) -> None:
        builder, self._builder = self._builder, None
        for reader in builder.readers if builder is not None else ():
            reader.close()

    def _run(
        self, task: DecodeTask | BatchTask, builder: FieldBuilder, context: Context
    ) -> BatchResult | tuple[int, int]:
        if isinstance(task, DecodeTask):
            began = time.perf_counter()
            builder.counters.enter_phase(READ)
            builder.source_reader(task.buffer.component).decode(task)
            context.report("read", time.perf_counter() - began)
            return builder.counters.take()
        with global_generators_restored() if self.seeds_globals and not context.isolated else contextlib.nullcontext():
            return self._make(task, builder, context)

    def _make(self, task: BatchTask, builder: FieldBuilder, context: Context) -> BatchResult:
        began, job_spec = time.perf_counter(), self._job_spec
        samples = np.frombuffer(task.samples, np.int64)
        keys = RngKeys(task.seed, task.epoch, samples, task.repeats and np.frombuffer(task.repeats, np.int64))  # type: ignore[arg-type]
        outs = job_spec.packing(len(samples)).arrays(context.output(task.slot)) if job_spec.fixed else None
        built = builder.build(keys, task.components, task.mode, outs)
        read = time.perf_counter()
        context.report("read", read - began)
        if job_spec.fixed and not built.failures and not built.unlabelled:
            return BatchResult(*builder.counters.take(), built.summary_rows.tobytes())
        if task.bundle:
            return BatchResult(*builder.counters.take(), failed=True)
        result = self._assemble(task, keys, built, builder, context)
        context.report("transform", time.perf_counter() - read)
        return result

    def _assemble(
        self, task: BatchTask, keys: RngKeys, built: BuiltFields, builder: FieldBuilder, context: Context
    ) -> BatchResult:
        collator = Collator(self._job_spec, builder, context, task)
        try:
            batch = collator.run(keys, built)
        except BatchFailed as refusal:
            return BatchResult(*builder.counters.take(), failures=(refusal.failure,), failed=True)
        leaves: list[Array] = []
        template = flatten(batch, leaves)
        packing = pack((leaf.shape, leaf.dtype) for leaf in leaves)
        overflow = bytearray(packing.size) if packing.size > task.slot.size else None
        for out, leaf in zip(packing.arrays(overflow or context.view(task.slot)), leaves, strict=True):
            out[...] = leaf
        delivered = np.array(collator.samples, np.int64).tobytes()
        unlabelled = tuple((leaf, failure) for (_, leaf), failure in built.unlabelled.items())
        contents = BatchContents(
            template, packing, delivered, overflow, collator.repeated, collator.transform_runner.drew, unlabelled
        )
        return BatchResult(
            *builder.counters.take(), collator.summary_rows.tobytes(), contents, tuple(collator.failures)
        )
