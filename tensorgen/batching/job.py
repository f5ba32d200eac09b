"""The job that decodes blocks and makes batches, the same in a worker as in the user's own process."""

from __future__ import annotations

import contextlib
import time

import numpy as np

from tensorgen.batching.collate import BatchFailed, Collator
from tensorgen.batching.field_builder import BuiltFields, FieldBuilder
from tensorgen.batching.seeding import RngKeys
from tensorgen.batching.stacker import BatchMemory
from tensorgen.batching.stopwatch import Stopwatch, WorkKey, report_traffic
from tensorgen.plan.job_spec import JobSpec
from tensorgen.plan.tasks import BatchContents, BatchResult, BatchTask, DecodeTask, Mode
from tensorgen.storage.registry import storage_for
from tensorgen.storage.remote.scope import task_scope
from tensorgen.util.arrays import Array
from tensorgen.util.counters import HANDOVER, OPEN, READ
from tensorgen.util.tree import flatten
from tensorgen.util.user_modules import SourceSnapshot
from tensorgen_workers.job import Context

_SAMPLE_NUMBER_BYTES = np.dtype(np.int64).itemsize


class BatchJob:
    """The job that a loader's engine runs: it carries out each `DecodeTask` and `BatchTask`.

    It is sent to every worker, and opens files there only when tasks need them. With no workers, it runs in the
    trainer's process. Its public methods are those of `tensorgen_workers.job.Job`.
    """

    def __init__(self, job_spec: JobSpec, user_source: SourceSnapshot | None = None) -> None:
        self._user_source = user_source  # It comes first, so that it is unpickled before any of the user's functions.
        self._job_spec = job_spec
        self._builder: FieldBuilder | None = None
        self._stopwatch: Stopwatch | None = None
        #: Whether a task may run the user's code, and so seed the global random generators.
        self.seeds_globals = job_spec.calls_functions

    @classmethod
    def to_send(cls, job_spec: JobSpec, user_source: SourceSnapshot | None = None) -> BatchJob:
        """The job for workers, without the data that only the trainer's process needs."""
        return cls(JobSpec(job_spec.mixture.for_workers(), job_spec.settings), user_source)

    def run(self, task: DecodeTask | BatchTask, context: Context) -> BatchResult | tuple[int, int]:
        """Carry out one task. If the job is being profiled, also report its phases and the amount of work."""
        settings = self._job_spec.settings
        with task_scope(context, settings.timeout, settings.disk_cache) as scope:
            result = self._run_and_time(task, context)
        if settings.timed:
            report_traffic(scope.traffic, context)
        return result

    def _run_and_time(self, task: DecodeTask | BatchTask, context: Context) -> BatchResult | tuple[int, int]:
        builder = self._builder = self._builder or FieldBuilder(self._job_spec, context)
        if not self._job_spec.settings.timed:
            return self._run(task, builder, context)
        self._stopwatch = self._stopwatch or Stopwatch(context)
        builder.counters.enter_phase = self._stopwatch.enter_phase
        gained_before = builder.counters.bytes_gained
        with self._stopwatch.running(HANDOVER):
            result = self._run(task, builder, context)
        if isinstance(task, DecodeTask):
            buffer = task.buffer.component, task.buffer.source_ids
            # All bands of a block are for the same samples, so only the first counts them.
            sample_count = 0 if task.band else sum(count for _, count, _ in task.runs)
        else:
            buffer = None
            sample_count = len(task.samples) // _SAMPLE_NUMBER_BYTES
        bytes_read = result[0]  # Both kinds of result begin with it.
        context.report(WorkKey(buffer, "bytes"), bytes_read + builder.counters.bytes_gained - gained_before)
        context.report(WorkKey(buffer, "samples"), sample_count)
        return result

    def confirm(self) -> bool:
        """Whether the results since the last call stand, because no file that they used has changed unnoticed."""
        with self._stopwatch.running(OPEN) if self._stopwatch else contextlib.nullcontext():
            verdicts = [reader.confirm() for reader in self._builder.readers] if self._builder is not None else []
        return all(verdicts)

    def unreachable_files(self, result: BatchResult | tuple[int, int]) -> list[str]:
        """The files of a result's failed samples that have changed, or that this machine cannot read."""
        if not isinstance(result, BatchResult):  # A batch reads again what could not be decoded, and so tells.
            return []
        unlabelled = result.contents.unlabelled if result.contents else ()
        failures = [*result.failures, *(failure for _, failure in unlabelled)]
        failed = np.array([failure.sample for failure in failures], np.int64)
        paths = []
        for index, shard in self._job_spec.mixture.files_of(failed):
            if changed := index.changed_file(shard):
                paths.append(changed)
            elif not storage_for(index.paths[shard]).is_readable(index.paths[shard]):
                paths.append(index.paths[shard])
        return paths

    def close(self) -> None:
        builder, self._builder = self._builder, None
        if builder is not None:
            for reader in builder.readers:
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
        builder.repeatability.is_due = task.batch == 0 and task.mode == Mode.TRAIN
        with builder.generators.restored() if self.seeds_globals and not context.isolated else contextlib.nullcontext():
            builder.use_chunk_cache(task.chunk_cache)
            result = self._make_batch(task, builder, context)
        to_cache, unrepeatable = builder.take_values_to_cache(), builder.repeatability.take_failed()
        return result._replace(to_cache=to_cache, unrepeatable=unrepeatable) if to_cache or unrepeatable else result

    def _make_batch(self, task: BatchTask, builder: FieldBuilder, context: Context) -> BatchResult:
        """Build a batch's fields, straight in its slot if its shapes are fixed, and collate it only if need be."""
        began = time.perf_counter()
        job_spec = self._job_spec
        samples = np.frombuffer(task.samples, np.int64)
        repeats = None if task.repeats is None else np.frombuffer(task.repeats, np.int64)
        keys = RngKeys(task.seed, task.epoch, builder.generators, samples, repeats)
        outs = job_spec.packing(len(samples)).arrays(context.output(task.slot)) if job_spec.fixed else None
        built = builder.build(keys, task.components, task.mode, outs)
        built_at = time.perf_counter()
        context.report("read", built_at - began)
        if job_spec.fixed and not built.failures and not built.unlabelled:
            return BatchResult(*builder.counters.take(), built.summary_rows.tobytes())
        if task.batches > 1 and (built.failures or built.unlabelled):
            return BatchResult(*builder.counters.take(), failed=True)
        result = self._collate(task, keys, built, builder, context)
        context.report("transform", time.perf_counter() - built_at)
        return result

    def _collate(
        self, task: BatchTask, keys: RngKeys, built: BuiltFields, builder: FieldBuilder, context: Context
    ) -> BatchResult:
        """Collate a batch and copy it into its slot or, if it does not fit there, into the result."""
        collator = Collator(self._job_spec, builder, context, task)
        memory = BatchMemory(context.output(task.slot))
        try:
            batch = (collator.run if task.batches == 1 else collator.run_bundle)(keys, built, memory)
        except BatchFailed as refusal:
            return BatchResult(*builder.counters.take(), failures=(refusal.failure,), failed=True)
        if batch is None:
            return BatchResult(*builder.counters.take(), failed=True)
        leaves: list[Array] = []
        template = flatten(batch, leaves)
        memory.store(leaves)
        delivered = np.array(collator.samples, np.int64).tobytes()
        unlabelled = tuple((leaf, failure) for (_, leaf), failure in built.unlabelled.items())
        contents = BatchContents(
            template,
            memory.packing,
            delivered,
            memory.overflow,
            collator.repeated,
            collator.transform_runner.drew,
            unlabelled,
        )
        return BatchResult(
            *builder.counters.take(), collator.summary_rows.tobytes(), contents, tuple(collator.failures)
        )
