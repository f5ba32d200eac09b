"""A batch on its way to the trainer, with all that its epoch's statistics need."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorgen.errors import DataError, DeadlySample, Fault, StallingSample, error_for
from tensorgen.order.order import BatchIndices
from tensorgen.plan.job_spec import JobSpec
from tensorgen.plan.tasks import BatchResult, SampleFailure
from tensorgen.samples.mixture import Mixture
from tensorgen.util.arrays import Array, Integers
from tensorgen.util.counters import ReadCounters
from tensorgen.util.tree import build

NO_SUMMARY_ROWS = np.empty((0, 0))


class LostSample(NamedTuple):
    """A sample that failed, and the error that it is if it is not passed over."""

    fault: Fault
    kind: type[DataError]


class LoadedBatch(NamedTuple):
    batch: Any
    samples: Integers
    made: BatchResult
    #: How many of the samples are there in place of others.
    repeated: int
    #: The work done for the stores that it drew on.
    tallies: Sequence[ReadCounters] = ()
    #: A row for each sample, for the statistics.
    seen: Array = NO_SUMMARY_ROWS
    #: The rest is what `made` says, in the user's terms. `unlabelled` is by leaf, and `ids` come on request.
    lost: Sequence[LostSample] = ()
    unlabelled: Sequence[tuple[int, Fault]] = ()
    random: bool = False
    ids: list[str] | None = None

    def take_work(self) -> tuple[int, int]:
        """The bytes read and the chunks decoded for it, and for its stores since they were last asked."""
        size, chunks = self.made.bytes_read, self.made.chunks_decoded
        for tally in self.tallies:
            more = tally.take()
            size, chunks = size + more[0], chunks + more[1]
        return size, chunks


def unpack(
    recipe: JobSpec,
    planned: BatchIndices,
    made: BatchResult,
    tallies: Sequence[ReadCounters],
    slot: Callable[[int], Any],
) -> LoadedBatch:
    """A task's result as a batch. `slot` gives so many bytes of what the task wrote."""
    samples, contents, repeated = planned.samples, made.contents, int(planned.padding)
    if made.refused:
        return LoadedBatch(None, samples, made, 0)
    if contents is None:
        template, packing = recipe.samples.template, recipe.packing(len(samples))
    else:
        template, packing = contents.template, contents.packing
        samples, repeated = np.frombuffer(contents.samples, np.int64), max(repeated, contents.repeated)
    memory = slot(packing.size) if contents is None or contents.overflow is None else contents.overflow
    seen = np.frombuffer(made.seen).reshape(len(samples), -1) if made.seen else NO_SUMMARY_ROWS
    return LoadedBatch(build(template, packing.arrays(memory)), samples, made, repeated, tallies, seen)


def with_ids_and_faults(delivery: LoadedBatch, samples: Mixture, *, named: bool = False) -> LoadedBatch:
    """The same, with files and ids for its numbers. Raises if there is no batch."""
    made, contents = delivery.made, delivery.made.contents
    if made.refused:
        raise error_for(*_lost(made.failures[0], samples))
    if contents is None and not named:
        return delivery
    return delivery._replace(
        lost=[_lost(failure, samples) for failure in made.failures],
        unlabelled=[(leaf, failure.fault(samples)) for leaf, failure in (contents.unlabelled if contents else ())],
        random=contents is not None and contents.random,
        ids=samples.ids(delivery.samples) if named else None,
    )


def _lost(failure: SampleFailure, samples: Mixture) -> LostSample:
    death = failure.death
    return LostSample(
        failure.fault(samples), DataError if death is None else StallingSample if death.stalled else DeadlySample
    )
