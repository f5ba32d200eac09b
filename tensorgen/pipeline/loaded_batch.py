"""A finished batch in the trainer's process, and how it is unpacked from a worker's result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorgen.faults import Fault, error_for
from tensorgen.order.order import BatchIndices
from tensorgen.plan.job_spec import JobSpec
from tensorgen.plan.tasks import BatchResult
from tensorgen.samples.mixture import Mixture
from tensorgen.util.arrays import Array, Integers
from tensorgen.util.counters import ReadCounters
from tensorgen.util.tree import build, keyed_leaves, mapped

NO_SUMMARY_ROWS = np.empty((0, 0))


class LoadedBatch(NamedTuple):
    """A batch on its way to the trainer, with all that its epoch's statistics need.

    A prefetcher makes it from a worker's result, and a client from a server's reply. Users see only `batch` and `ids`.
    """

    #: The nested arrays, or None if the task failed.
    batch: Any
    #: The numbers of the samples in it.
    samples: Integers
    result: BatchResult
    #: How many of the samples are there in place of others.
    repeated: int
    #: The work done for the block buffers that it drew on.
    block_counters: Sequence[ReadCounters] = ()
    #: A row for each sample, for the statistics.
    summary_rows: Array = NO_SUMMARY_ROWS
    #: The faults of the samples that failed. `with_ids_and_faults` fills in this and the rest, from `result`.
    faults: Sequence[Fault] = ()
    #: When predicting, the leaf and the fault of each output that could not be built.
    unlabelled: Sequence[tuple[int, Fault]] = ()
    #: Whether a transform drew from its generator. This is not checked in training.
    drew_randomly: bool = False
    #: The samples' ids, if they were asked for.
    ids: list[str] | None = None
    #: With the ids, each sample's place in the order that the user selected, unless that is file order.
    places: Integers | None = None

    def take_work(self) -> tuple[int, int]:
        """The bytes read and the chunks decoded for this batch, and for its block buffers since last asked."""
        bytes_read, chunks_decoded = self.result.bytes_read, self.result.chunks_decoded
        for counters in self.block_counters:
            block_bytes, block_chunks = counters.take()
            bytes_read += block_bytes
            chunks_decoded += block_chunks
        return bytes_read, chunks_decoded


def unpack(
    job_spec: JobSpec,
    indices: BatchIndices,
    result: BatchResult,
    block_counters: Sequence[ReadCounters],
    slot: Array,
) -> LoadedBatch:
    """Turn a task's result into a batch, without copying. `slot` is the memory that the task wrote to."""
    samples = indices.samples
    contents = result.contents
    repeated = int(indices.padding)
    if result.failed:
        return LoadedBatch(None, samples, result, 0)
    if contents is None:
        template, packing = job_spec.mixture.template, job_spec.packing(len(samples))
    else:
        template, packing = contents.template, contents.packing
        samples = np.frombuffer(contents.samples, np.int64)
        repeated = max(repeated, contents.repeated)
    memory = slot if contents is None or contents.overflow is None else contents.overflow
    summary_rows = (
        np.frombuffer(result.summary_rows).reshape(len(samples), -1) if result.summary_rows else NO_SUMMARY_ROWS
    )
    return LoadedBatch(build(template, packing.arrays(memory)), samples, result, repeated, block_counters, summary_rows)


def with_each_leaf(loaded: LoadedBatch, change: Callable[[Array], Array]) -> LoadedBatch:
    return loaded if loaded.batch is None else loaded._replace(batch=mapped(change, loaded.batch))


def with_separate_leaves(loaded: LoadedBatch) -> LoadedBatch:
    """A batch whose arrays lie in one private buffer, with those copied that would keep over twice their own size."""
    total = sum(leaf.nbytes for _, leaf in keyed_leaves(loaded.batch)) if loaded.batch is not None else 0
    return with_each_leaf(loaded, lambda leaf: leaf if 2 * leaf.nbytes > total else leaf.copy())


def with_ids_and_faults(loaded: LoadedBatch, mixture: Mixture, *, with_ids: bool = False) -> LoadedBatch:
    """Add a batch's faults, which name files and ids, and its samples' ids if asked. Raises if its task failed."""
    result, contents = loaded.result, loaded.result.contents
    if result.failed:
        raise error_for(result.failures[0].fault(mixture))
    if contents is None and not with_ids:
        return loaded
    unlabelled = contents.unlabelled if contents else ()
    return loaded._replace(
        faults=[failure.fault(mixture) for failure in result.failures],
        unlabelled=[(leaf, failure.fault(mixture)) for leaf, failure in unlabelled],
        drew_randomly=contents is not None and contents.drew_randomly,
        ids=mixture.ids(loaded.samples) if with_ids else None,
        places=mixture.places(loaded.samples) if with_ids else None,
    )
