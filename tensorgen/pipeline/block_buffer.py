"""The parent's view of one shelf of decoded blocks: which are there, and the tasks that bring the rest."""

from __future__ import annotations

from collections import deque
from functools import partial

import numpy as np

from tensorgen.order.blocks import Blocks
from tensorgen.plan.job_spec import JobSpec
from tensorgen.plan.tasks import BlockBufferRef, BufferRows, DecodeTask
from tensorgen.util.arrays import Integers, starts_of
from tensorgen.util.counters import ReadCounters
from tensorgen.util.sizes import MiB
from tensorgen_workers.engine import Engine, Task
from tensorgen_workers.job import Slot

# Blocks are joined or cut into tasks of about this size: enough to be worth a message, and no long wait.
_TASK_BYTES = 1 * MiB
_MOST_RUNS_A_TASK = 64


class BlockPlacement:
    """Where some runs of a selection's members lie on a shelf, in file order."""

    def __init__(self, job_spec: JobSpec, part: int, blocks: Blocks, starts: Integers, sizes: Integers) -> None:
        self.blocks = blocks
        self.selection = selection = job_spec.mixture.components[part]
        self._component = part
        self._starts, self._sizes = starts, sizes
        self._windows = selection.sample_set.sample_index.locator.windows is not None
        # The shelf has a row for each member or, for windows, every row that a run of them takes.
        lows, counts = selection.window_rows(starts, sizes)[1:] if self._windows else (starts, sizes)
        #: The first row of each run, and then the number of rows.
        self.rows = starts_of(counts)
        self._shifts = self.rows[:-1] - lows
        self._one_stretch = bool((self._shifts == self._shifts[0]).all())
        self.packing = job_spec.buffer_packing(part, blocks.source_ids, int(self.rows[-1]), by_row=True)

    def ref(self, slot: Slot) -> BlockBufferRef:
        return BlockBufferRef(slot, self._component, self.blocks.source_ids, int(self.rows[-1]), by_row=True)

    def runs(self, chosen: slice) -> list[tuple[int, int, int]]:
        """For a task that decodes them."""
        return list(zip(*(a[chosen].tolist() for a in (self._starts, self._sizes, self.rows[:-1])), strict=True))

    def rows_of(self, members: Integers) -> Integers:
        runs = 0 if self._one_stretch else self._starts.searchsorted(members, "right") - 1
        rows: Integers = (self.selection.locate(members)[1] if self._windows else members) + self._shifts[runs]
        return rows


class BlockBuffer:
    """A shelf in shared memory. Each run is decoded when it is first asked for."""

    def __init__(self, engine: Engine, placement: BlockPlacement) -> None:
        self._engine = engine
        self._placement = placement
        blocks, rows = placement.blocks, placement.rows
        self.buffer = engine.arena.allocate(placement.packing.size)
        placement.packing.arrays(np.asarray(self.buffer))[-1][:] = 0
        self._ref = placement.ref(self.buffer.slot)
        sources = placement.selection.sample_set.sources
        datasets = [dataset for number in blocks.source_ids for dataset in sources[number].datasets]
        self._bands = max(geometry.bands for dataset in datasets for geometry in dataset.geometries)
        # A unit is the runs that are decoded together.
        group = rows[:-1] * blocks.row_bytes // _TASK_BYTES + np.arange(len(rows) - 1) // _MOST_RUNS_A_TASK
        self._unit_runs = np.append(np.unique(group, return_index=True)[1], len(group))
        self._unit_rows = rows[self._unit_runs]
        self._units = len(self._unit_runs) - 1
        self._tasks: dict[int, list[Task]] = {}
        self._unfinished: deque[Task] = deque()
        self._advanced = 0
        #: The work done for it that no epoch has counted yet.
        self.counters = ReadCounters()
        self._count = partial(_add_result, self.counters)

    def rows_for(self, samples: Integers, batch_rows: Integers | None) -> tuple[BufferRows, list[Task]]:
        """How a worker gets these samples, and the tasks that must finish first."""
        rows = self._placement.rows_of(samples)
        draw = BufferRows(self._ref, rows.tobytes(), None if batch_rows is None else batch_rows.tobytes())
        while self._unfinished and self._unfinished[0].done:
            self._unfinished.popleft()
        if len(self._tasks) == self._units and not self._unfinished:
            return draw, []
        units = sorted(set((self._unit_rows.searchsorted(rows, "right") - 1).tolist()))
        return draw, [task for unit in units for task in self._decode(unit)]

    def advance(self, share: float) -> None:
        """See that this share of the store is decoded, or on its way."""
        while self._advanced < min(share, 1) * self._units:
            self._decode(self._advanced)
            self._advanced += 1

    def progress(self) -> tuple[int, int]:
        """How many of the units that have been asked for are decoded, and how many there are."""
        return sum(tasks[-1].done for tasks in self._tasks.values()), len(self._tasks)

    def abandon(self) -> None:
        self._engine.cancel(self._unfinished)

    def _decode(self, unit: int) -> list[Task]:
        if unit not in self._tasks:
            runs = self._placement.runs(slice(self._unit_runs[unit], self._unit_runs[unit + 1]))
            size = int(self._unit_rows[unit + 1] - self._unit_rows[unit]) * self._placement.blocks.row_bytes
            parts = max(min(size // _TASK_BYTES, self._bands), 1)
            self._tasks[unit] = [
                self._engine.submit(DecodeTask(self._ref, runs, part, parts), [self.buffer], on_done=self._count)
                for part in range(parts)
            ]
            self._unfinished += self._tasks[unit]
        return self._tasks[unit]


def _add_result(counters: ReadCounters, task: Task) -> None:
    if task.result is not None:
        counters.bytes_read += task.result[0]
        counters.chunks_decoded += task.result[1]
