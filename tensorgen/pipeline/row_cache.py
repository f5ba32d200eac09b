"""The shared cache of fields that are read a sample at a time.

Every sample is used once an epoch, so no choice of samples to keep is better than another, and evicting could
only lose hits. The cache therefore holds a fixed range of samples. Only the trainer's process knows which
rows are filled, and it gives each row one writer, so workers need no lock.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from tensorgen.plan.job_spec import JobSpec
from tensorgen.plan.tasks import BatchResult, BlockBufferRef, CacheRequest, CacheUse
from tensorgen.util.arrays import Integers
from tensorgen_workers.arena import Arena
from tensorgen_workers.engine import Task


class RowCache:
    """A cache in shared memory for a range of one selection's samples, and the record of which rows are filled.

    It lives in the trainer's process, where a `Prefetcher` asks it what each task should do. Workers copy the values in
    and out.
    """

    def __init__(
        self, arena: Arena, job_spec: JobSpec, component: int, source_ids: tuple[int, ...], samples: range
    ) -> None:
        self.buffer = arena.allocate(job_spec.buffer_packing(component, source_ids, len(samples), by_row=False).size)
        #: How many tasks are writing to it.
        self.writers = 0
        self._ref = BlockBufferRef(self.buffer.slot, component, source_ids, len(samples), by_row=False)
        self._first = samples.start
        # What the next batch with that sample does. The last entry stands for all samples outside the range.
        self._uses = np.full(len(samples) + 1, CacheUse.WRITE, np.uint8)
        self._uses[-1] = CacheUse.NONE

    def use(self, selected: Integers, samples: Integers) -> tuple[CacheRequest, Callable[[Task], None] | None]:
        """Decide what a task does with the cache for these selected indices, and reserve the rows that it will write.

        `samples` has their numbers in the mixture. Returns the request for the worker and, if any rows were reserved, a
        function to call when the task ends.
        """
        rows = selected - self._first
        rows[(rows < 0) | (rows > self._ref.capacity)] = self._ref.capacity
        uses = self._uses[rows]
        reserved = rows[uses == CacheUse.WRITE]
        self._uses[reserved] = CacheUse.NONE
        request = CacheRequest(self._ref, self._first, uses.tobytes())
        if not len(reserved):
            return request, None
        self.writers += 1
        return request, partial(self._finish_writing, reserved, samples[uses == CacheUse.WRITE])

    def _finish_writing(self, reserved: Integers, samples: Integers, task: Task) -> None:
        """Mark the rows that a task wrote as readable, and leave those that it did not for a later task to write."""
        result: BatchResult | None = task.result
        self.writers -= 1
        self._uses[reserved] = CacheUse.WRITE
        if result is not None and not result.failed:
            failed = [failure.sample for failure in result.failures]
            self._uses[np.setdiff1d(reserved, reserved[np.isin(samples, failed)]) if failed else reserved] = (
                CacheUse.READ
            )
