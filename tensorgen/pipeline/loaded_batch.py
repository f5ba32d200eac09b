"""A batch on its way to the trainer, with all that its epoch's statistics need."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorgen.faults import (
    Fault,
    error_for,
)
from tensorgen.order.order import BatchIndices
from tensorgen.plan.job_spec import JobSpec
from tensorgen.plan.tasks import BatchResult
from tensorgen.samples.mixture import Mixture
from tensorgen.util.arrays import Array, Integers
from tensorgen.util.counters import ReadCounters
from tensorgen.util.tree import build

NO_SUMMARY_ROWS = np.empty((0, 0))


class LoadedBatch(NamedTuple):
    batch: Any
    samples: Integers
    result: BatchResult
    #: How many of the samples are there in place of others.
    repeated: int
    #: The work done for the stores that it drew on.
    block_counters: Sequence[ReadCounters] = ()
    #: A row for each sample, for the statistics.
    summary_rows: Array = NO_SUMMARY_ROWS
    #: The rest is what `result` says, in the user's terms. `unlabelled` is by leaf, and `ids` come on request.
    lost: Sequence[Fault] = ()
    unlabelled: Sequence[tuple[int, Fault]] = ()
    random: bool = False
    ids: list[str] | None = None

    def take_work(self) -> tuple[int, int]:
        """The bytes read and the chunks decoded for it, and for its stores since they were last asked."""
        size, chunks = self.result.bytes_read, self.result.chunks_decoded
        for counters in self.block_counters:
            more = counters.take()
            size, chunks = size + more[0], chunks + more[1]
        return size, chunks


def unpack(
    job_spec: JobSpec,
    indices: BatchIndices,
    result: BatchResult,
    block_counters: Sequence[ReadCounters],
    slot: Callable[[int], Any],
) -> LoadedBatch:
    """A task's result as a batch. `slot` gives so many bytes of what the task wrote."""
    samples, contents, repeated = indices.samples, result.contents, int(indices.padding)
    if result.failed:
        return LoadedBatch(None, samples, result, 0)
    if contents is None:
        template, packing = job_spec.mixture.template, job_spec.packing(len(samples))
    else:
        template, packing = contents.template, contents.packing
        samples, repeated = np.frombuffer(contents.samples, np.int64), max(repeated, contents.repeated)
    memory = slot(packing.size) if contents is None or contents.overflow is None else contents.overflow
    summary_rows = (
        np.frombuffer(result.summary_rows).reshape(len(samples), -1) if result.summary_rows else NO_SUMMARY_ROWS
    )
    return LoadedBatch(build(template, packing.arrays(memory)), samples, result, repeated, block_counters, summary_rows)


def with_ids_and_faults(loaded: LoadedBatch, samples: Mixture, *, named: bool = False) -> LoadedBatch:
    """The same, with files and ids for its numbers. Raises if there is no batch."""
    result, contents = loaded.result, loaded.result.contents
    if result.failed:
        raise error_for(result.failures[0].fault(samples))
    if contents is None and not named:
        return loaded
    return loaded._replace(
        lost=[failure.fault(samples) for failure in result.failures],
        unlabelled=[(leaf, failure.fault(samples)) for leaf, failure in (contents.unlabelled if contents else ())],
        random=contents is not None and contents.random,
        ids=samples.ids(loaded.samples) if named else None,
    )
