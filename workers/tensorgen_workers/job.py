"""The contract between an engine and the job that it runs."""

from __future__ import annotations

import contextlib
import mmap
import pickle
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, Protocol

import cloudpickle

NO_ITEM = -1

# The 64-bit words of a worker's progress cell.
BEAT, TASK, ITEM, READY = range(4)
CELL_BYTES = 32

# Reading maps many pages at a time, and those of shared memory come writable.
_MADV_POPULATE_READ = 22

Reports = dict[Hashable, float]


class Slot(NamedTuple):
    """Where a buffer lies: the arena's segment that holds it, and its place in that segment."""

    segment: int
    segment_size: int
    offset: int
    size: int


class WorkerLoss(NamedTuple):
    """Why a worker was lost."""

    cause: str
    stalled: bool


class Context:
    """What a running task has of its engine."""

    def __init__(self, segment: Callable[[Slot], mmap.mmap], cell: memoryview, *, isolated: bool) -> None:
        #: Whether this is a process of its own, whose crash would not take the program with it.
        self.isolated = isolated
        #: Whether buffers outlast their tasks anyway, so that keeping a view of one holds no memory.
        self.lasting = True
        #: The items of the running task that have killed a worker every time. The job must avoid them.
        self.fatal: Mapping[int, WorkerLoss] = {}
        self.reports: Reports = {}
        self._segment = segment
        self._cell = cell
        self._mapped: set[Slot] = set()

    def view(self, slot: Slot) -> memoryview:
        """The bytes of a buffer that the task was given."""
        return memoryview(self._segment(slot))[slot.offset : slot.offset + slot.size]

    def output(self, slot: Slot) -> memoryview:
        """The same, for a buffer that is about to be filled. Mapping it whole saves a fault for each page."""
        if self.isolated and sys.platform == "linux" and slot not in self._mapped:
            self._mapped.add(slot)
            with contextlib.suppress(OSError):  # Before Linux 5.14.
                self._segment(slot).madvise(_MADV_POPULATE_READ, slot.offset, slot.size)
        return self.view(slot)

    def working_on(self, item: int = NO_ITEM) -> None:
        """Publish progress, and the item to blame should the process now die or stall."""
        cell = self._cell
        cell[ITEM] = item
        cell[BEAT] += 1

    def beat(self) -> None:
        """Publish progress on the same item."""
        self._cell[BEAT] += 1

    def report(self, key: Hashable, amount: float) -> None:
        """Add to a figure on the statistics queue. This never blocks, and has no order with results."""
        self.reports[key] = self.reports.get(key, 0.0) + amount


class Job(Protocol):
    """Work that gives the same result wherever, and however often, each of its tasks is run.

    A job for other machines may also have `unreachable_files(result)`, the files behind a result's failures that
    are not here as they should be, and `seeds_globals`, which says that two threads of one process cannot run it at
    once.
    """

    def run(self, payload: Any, context: Context) -> Any:
        """Do one task. Large output goes to the buffers named in `payload`, and a small result is returned."""

    def confirm(self) -> bool:
        """Whether the results since the last call stand. If not, those tasks are run again.

        It is asked before results leave, so one check of the inputs can cover several quick tasks.
        """

    def close(self) -> None:
        """Release what the tasks left open."""


class UnpicklableJob(Exception):
    """The job cannot be sent to another process."""


def pickle_job(job: Job) -> tuple[bytes, list[memoryview]]:
    """Its pickle, and beside that its read-only arrays, which all that load it can then share."""
    arrays: list[memoryview] = []

    def stays_in_pickle(array: pickle.PickleBuffer) -> bool:
        if array.raw().readonly:
            arrays.append(array.raw())
        return not array.raw().readonly

    try:
        return cloudpickle.dumps(job, 5, buffer_callback=stays_in_pickle), arrays
    except Exception as error:
        raise UnpicklableJob(f"{type(error).__name__}: {error}") from error


def unreachable_files(job: Job, result: Any) -> list[str]:
    return list(job.unreachable_files(result)) if hasattr(job, "unreachable_files") else []
