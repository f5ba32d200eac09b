"""A batch on its way to the trainer, with all that its epoch's statistics need."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorgen.errors import DataError, DeadlySample, Fault, StallingSample, error_for
from tensorgen.order.order import Planned
from tensorgen.plan.job_spec import Recipe
from tensorgen.plan.tasks import Failure, Made
from tensorgen.samples.mixture import Blend
from tensorgen.util.arrays import Array, Integers
from tensorgen.util.counters import Tally
from tensorgen.util.tree import build

NOTHING_SEEN = np.empty((0, 0))


class Lost(NamedTuple):
    """A sample that failed, and the error that it is if it is not passed over."""

    fault: Fault
    kind: type[DataError]


class Delivery(NamedTuple):
    batch: Any
    samples: Integers
    made: Made
    #: How many of the samples are there in place of others.
    repeated: int
    #: The work done for the stores that it drew on.
    tallies: Sequence[Tally] = ()
    #: A row for each sample, for the statistics.
    seen: Array = NOTHING_SEEN
    #: The rest is what `made` says, in the user's terms. `unlabelled` is by leaf, and `ids` come on request.
    lost: Sequence[Lost] = ()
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
    recipe: Recipe, planned: Planned, made: Made, tallies: Sequence[Tally], slot: Callable[[int], Any]
) -> Delivery:
    """A task's result as a batch. `slot` gives so many bytes of what the task wrote."""
    samples, contents, repeated = planned.samples, made.contents, int(planned.padding)
    if made.refused:
        return Delivery(None, samples, made, 0)
    if contents is None:
        template, packing = recipe.samples.template, recipe.packing(len(samples))
    else:
        template, packing = contents.template, contents.packing
        samples, repeated = np.frombuffer(contents.samples, np.int64), max(repeated, contents.repeated)
    memory = slot(packing.size) if contents is None or contents.overflow is None else contents.overflow
    seen = np.frombuffer(made.seen).reshape(len(samples), -1) if made.seen else NOTHING_SEEN
    return Delivery(build(template, packing.arrays(memory)), samples, made, repeated, tallies, seen)


def explained(delivery: Delivery, samples: Blend, *, named: bool = False) -> Delivery:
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


def _lost(failure: Failure, samples: Blend) -> Lost:
    death = failure.death
    return Lost(
        failure.fault(samples), DataError if death is None else StallingSample if death.stalled else DeadlySample
    )
