"""The contract between an engine and the job that it runs."""

from __future__ import annotations

import contextlib
import io
import mmap
import pickle
import random
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, Protocol

import cloudpickle
import numpy as np

#: An item is a job's own number for a piece of a task, such as a sample or a file. This one stands for none.
NO_ITEM = -1

# The progress cell is shared memory that a worker writes and its parent watches. These index its 64-bit words:
# a heartbeat count, the running task's key, the item being worked on, and whether the job has been loaded.
BEAT, TASK, ITEM, READY = range(4)
CELL_BYTES = 32

# Reading maps many pages at a time, and those of shared memory come writable.
_MADV_POPULATE_READ = 22

#: Statistics that tasks have reported: a total for each key.
Reports = dict[Hashable, float]


class Slot(NamedTuple):
    """The location of a buffer in the arena, by which a task names it to another process."""

    #: The segment that holds it, by its start in the arena's file.
    segment: int
    segment_size: int
    #: Where it starts in that segment, in bytes.
    offset: int
    size: int


class WorkerLoss(NamedTuple):
    """The reason why a worker was lost: it died, or it stalled."""

    #: A phrase that follows the worker's name, such as "exited with status 1".
    cause: str
    stalled: bool


class Context:
    """A running task's access to its engine: its buffers, the progress cell and the statistics.

    The engine makes one wherever tasks run, and passes it to each `Job.run`.
    """

    def __init__(self, segment: Callable[[Slot], mmap.mmap], cell: memoryview, *, isolated: bool) -> None:
        #: Whether this is a process of its own, whose crash would not take the program with it.
        self.isolated = isolated
        #: Whether buffers outlast their tasks anyway, so that keeping a view of one holds no memory.
        self.buffers_outlive_tasks = True
        #: The items of the running task that have killed a worker every time. The job must avoid them.
        self.fatal_items: Mapping[int, WorkerLoss] = {}
        self.reports: Reports = {}
        self._segment = segment
        self._cell = cell
        self._mapped: set[Slot] = set()

    def view(self, slot: Slot) -> memoryview:
        """The bytes of a buffer that the task was given."""
        return memoryview(self._segment(slot))[slot.offset : slot.offset + slot.size]

    def output(self, slot: Slot) -> memoryview:
        """Like `view`, for a buffer that is about to be filled. Mapping it whole saves a fault for each page."""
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
        """Add to a total on the statistics queue. This never blocks, and has no order with results."""
        self.reports[key] = self.reports.get(key, 0.0) + amount


class Job(Protocol):
    """Work that gives the same result wherever, and however often, each of its tasks is run.

    A job that runs on other machines may have two more members. `unreachable_files(result)` lists the files behind
    a result's failures that this machine does not see as it should. `seeds_globals` says that the job seeds the global
    random generators, so that two threads of one process cannot run it at once.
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
    """The error for a job that cannot be pickled, and so cannot be sent to another process."""


def _global_generators() -> tuple[object, object]:
    return random.random.__self__, np.random.random.__self__  # type: ignore[attr-defined]


def _global_generator(number: int) -> object:
    return _global_generators()[number]


class _JobPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that sends the global generators by name. `from random import random` would otherwise bring a copy."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) in (random.Random, np.random.RandomState):
            for number, generator in enumerate(_global_generators()):
                if value is generator:
                    return _global_generator, (number,)
        return super().reducer_override(value)


def pickle_job(job: Job) -> tuple[bytes, list[memoryview]]:
    """A job's pickle, and its read-only arrays out of band, so that all who load the job can share them."""
    arrays: list[memoryview] = []

    def stays_in_pickle(array: pickle.PickleBuffer) -> bool:
        if array.raw().readonly:
            arrays.append(array.raw())
        return not array.raw().readonly

    try:
        file = io.BytesIO()
        _JobPickler(file, 5, buffer_callback=stays_in_pickle).dump(job)
        return file.getvalue(), arrays
    except Exception as error:
        raise UnpicklableJob(f"{type(error).__name__}: {error}") from error


def unreachable_files(job: Job, result: Any) -> list[str]:
    """Call the job's optional method of this name. See `Job`."""
    return list(job.unreachable_files(result)) if hasattr(job, "unreachable_files") else []
