"""The shared cache of fields that are read a sample at a time.

Every sample is used once an epoch, so no choice of samples to keep is better than another, and evicting could
only lose hits. The cache therefore holds a fixed range of samples. The parent alone knows which rows are
filled, and gives each row one writer, so workers need no lock.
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
    """It holds a range of one selection's members."""

    def __init__(
        self, arena: Arena, job_spec: JobSpec, component: int, source_ids: tuple[int, ...], samples: range
    ) -> None:
        self.buffer = arena.allocate(job_spec.buffer_packing(component, source_ids, len(samples), by_row=False).size)
        #: How many tasks are writing to it.
        self.writers = 0
        self._ref = BlockBufferRef(self.buffer.slot, component, source_ids, len(samples), by_row=False)
        self._offset = job_spec.mixture.starts.item(component)
        self._first = samples.start
        # What the next batch with that sample does. The last entry stands for all samples outside the range.
        self._uses = np.full(len(samples) + 1, CacheUse.WRITE, np.uint8)
        self._uses[-1] = CacheUse.NONE

    def use(self, samples: Integers) -> tuple[CacheRequest, Callable[[Task], None] | None]:
        """What a batch's task is told of the cache, and what must be called when that task ends."""
        rows = samples - self._first
        rows[(rows < 0) | (rows > self._ref.capacity)] = self._ref.capacity
        uses = self._uses[rows]
        claimed = rows[uses == CacheUse.WRITE]
        self._uses[claimed] = CacheUse.NONE
        self.writers += bool(len(claimed))
        return CacheRequest(self._ref, self._first, uses.tobytes()), partial(self._settle, claimed) if len(
            claimed
        ) else None

    def _settle(self, claimed: Integers, task: Task) -> None:
        result: BatchResult | None = task.result
        self.writers -= 1
        self._uses[claimed] = CacheUse.WRITE
        if result is not None and not result.failed:
            failed = [failure.sample - self._offset - self._first for failure in result.failures]
            self._uses[np.setdiff1d(claimed, failed) if failed else claimed] = CacheUse.READ
