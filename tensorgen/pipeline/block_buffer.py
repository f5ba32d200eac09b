"""Block buffers as the trainer's process sees them: where each block lies, and the tasks that decode it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from functools import partial
from itertools import islice

import numpy as np

from tensorgen.order.blocks import Blocks
from tensorgen.plan.job_spec import JobSpec
from tensorgen.plan.tasks import BlockBufferRef, BufferRows, DecodeTask, RowStatus
from tensorgen.util.arrays import Integers, starts_of
from tensorgen.util.counters import ReadCounters
from tensorgen.util.sizes import MiB
from tensorgen_workers.engine import Engine, Task
from tensorgen_workers.job import Slot

# Blocks are joined or cut into tasks of about this size: enough to be worth a message, and no long wait.
_TASK_BYTES = 1 * MiB
_MOST_RUNS_A_TASK = 64
# With a `read_size`, a task's reads are in flight together, so it takes as many units as make up about this size.
_JOINED_TASK_BYTES, _MOST_JOINED_UNITS = 16 * MiB, 32


class BlockPlacement:
    """The map of one block buffer: the rows at which some runs of a selection's samples lie, in file order.

    It owns no memory, so it serves both `BlockBuffer` and the buffers on a Dask cluster. `starts` has each run's first
    selected index, and `sizes` its number of samples.
    """

    def __init__(self, job_spec: JobSpec, component: int, blocks: Blocks, starts: Integers, sizes: Integers) -> None:
        self.blocks = blocks
        self.has_read_size = bool(job_spec.read_size)
        self.selection = selection = job_spec.mixture.selection(component)
        self._component = component
        self._starts, self._sizes = starts, sizes
        self._has_windows = selection.sample_set.sample_index.locator.windows is not None
        # The buffer has a row for each sample or, for windows, every row that a run of them takes.
        if self._has_windows:
            _, lows, counts = selection.window_rows(starts, sizes)
        else:
            lows, counts = starts, sizes
        #: The first row of each run, and then the number of rows.
        self.rows = starts_of(counts)
        #: For each run, what to add to a selected index (for windows, to a row of the shard) to get a buffer row.
        self._shifts = self.rows[:-1] - lows
        self._same_shift = bool((self._shifts == self._shifts[0]).all())
        self.packing = job_spec.buffer_packing(component, blocks.source_ids, int(self.rows[-1]), by_row=True)

    def ref(self, slot: Slot) -> BlockBufferRef:
        return BlockBufferRef(slot, self._component, self.blocks.source_ids, int(self.rows[-1]), by_row=True)

    def runs(self, chosen: slice) -> list[tuple[int, int, int]]:
        """The `chosen` runs, as `DecodeTask.runs` has them."""
        columns = self._starts, self._sizes, self.rows[:-1]
        return list(zip(*(column[chosen].tolist() for column in columns), strict=True))

    def rows_of(self, selected: Integers) -> Integers:
        """The buffer row of each of these selected indices or, for windows, the row at which each starts."""
        runs = 0 if self._same_shift else self._starts.searchsorted(selected, "right") - 1
        rows: Integers = (self.selection.locate(selected)[1] if self._has_windows else selected) + self._shifts[runs]
        return rows


class BlockBuffer:
    """Shared memory that holds decoded blocks, and the record of the tasks that fill it.

    It lives in the trainer's process, under a `ShuffleBuffer` or `SharedCaches`: workers decode into it, and copy their
    batches' rows out of it. Its runs are decoded in units, each when it is first asked for.
    """

    def __init__(self, engine: Engine, placement: BlockPlacement) -> None:
        self._engine = engine
        self._placement = placement
        blocks, rows = placement.blocks, placement.rows
        self.buffer = engine.arena.allocate(placement.packing.size)
        *_, statuses = placement.packing.arrays(np.asarray(self.buffer))
        statuses[:] = RowStatus.OK
        self._ref = placement.ref(self.buffer.slot)
        sources = placement.selection.sample_set.sources
        datasets = [dataset for source_id in blocks.source_ids for dataset in sources[source_id].datasets]
        self._most_bands = max(geometry.bands for dataset in datasets for geometry in dataset.geometries)
        # A unit is the runs that are decoded together: by one task, or by one for each band.
        unit_of_run = rows[:-1] * blocks.row_bytes // _TASK_BYTES + np.arange(len(rows) - 1) // _MOST_RUNS_A_TASK
        #: The first run and the first row of each unit, and then the number of runs and of rows.
        self._unit_runs = np.append(np.unique(unit_of_run, return_index=True)[1], len(unit_of_run))
        self._unit_rows = rows[self._unit_runs]
        self._unit_count = len(self._unit_runs) - 1
        mean_unit_bytes = max(int(rows[-1]) * blocks.row_bytes // self._unit_count, 1)
        joined_units = min(max(_JOINED_TASK_BYTES // mean_unit_bytes, 1), _MOST_JOINED_UNITS)
        self._units_a_task = joined_units if placement.has_read_size else 1
        #: The tasks of each unit that has been asked for.
        self._tasks: dict[int, list[Task]] = {}
        self._unfinished: deque[Task] = deque()
        #: How many units, from the first on, `advance` has asked for.
        self._advanced = 0
        #: The work done for it that no epoch has counted yet.
        self.counters = ReadCounters()
        self._count_work = partial(_add_result, self.counters)

    def rows_for(
        self, selected: Integers, batch_rows: Integers | None, *, read_ahead: bool
    ) -> tuple[BufferRows, list[Task]]:
        """Start decoding these selected indices. Returns their rows, and the tasks that must finish first.

        With `read_ahead`, a task that has room for more units also takes those that follow.
        """
        rows = self._placement.rows_of(selected)
        buffer_rows = BufferRows(self._ref, rows.tobytes(), None if batch_rows is None else batch_rows.tobytes())
        while self._unfinished and self._unfinished[0].done:
            self._unfinished.popleft()
        if len(self._tasks) == self._unit_count and not self._unfinished:
            return buffer_rows, []
        units = sorted(set((self._unit_rows.searchsorted(rows, "right") - 1).tolist()))
        new = [unit for unit in units if unit not in self._tasks]
        if read_ahead and (room := -len(new) % self._units_a_task):
            following = (unit for unit in range(units[-1] + 1, self._unit_count) if unit not in self._tasks)
            new += islice(following, room)
        self._decode(new)
        return buffer_rows, list(dict.fromkeys(task for unit in units for task in self._tasks[unit]))

    def advance(self, share: float) -> None:
        """Start decoding the first `share` of the buffer, a fraction, as far as that has not been done."""
        while self._advanced < min(share, 1) * self._unit_count:
            stop = min(self._advanced + self._units_a_task, self._unit_count)
            self._decode(range(self._advanced, stop))
            self._advanced = stop

    def progress(self) -> tuple[int, int]:
        """How many units are decoded, and how many have been asked for."""
        return sum(tasks[-1].done for tasks in self._tasks.values()), len(self._tasks)

    def abandon(self) -> None:
        """Cancel the decode tasks that have not begun."""
        self._engine.cancel(self._unfinished)

    def _decode(self, units: Iterable[int]) -> None:
        """Submit the tasks that decode those of these units that have not been asked for before."""
        new = [unit for unit in units if unit not in self._tasks]
        for low in range(0, len(new), self._units_a_task):
            joined = new[low : low + self._units_a_task]
            runs = [run for unit in joined for run in self._placement.runs(slice(*self._unit_runs[unit : unit + 2]))]
            size = int(self._unit_rows[joined[0] + 1] - self._unit_rows[joined[0]]) * self._placement.blocks.row_bytes
            band_count = max(min(size // _TASK_BYTES, self._most_bands), 1) if self._units_a_task == 1 else 1
            tasks = [
                self._engine.submit(
                    DecodeTask(self._ref, runs, band, band_count), [self.buffer], on_done=self._count_work
                )
                for band in range(band_count)
            ]
            self._tasks |= dict.fromkeys(joined, tasks)
            self._unfinished += tasks


def _add_result(counters: ReadCounters, task: Task) -> None:
    if task.result is not None:
        bytes_read, chunks_decoded = task.result
        counters.bytes_read += bytes_read
        counters.chunks_decoded += chunks_decoded
